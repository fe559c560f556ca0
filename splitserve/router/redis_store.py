"""Shares a router's memory with other routers through Redis, in the background.

These keys are under the prefix `splitserve:v1:NAMESPACE:`, and all have an expiry:

  members, routers   sets of the names below
  member:NAME        a replica's description, its owner, and its index's epoch
  index:NAME         a list of block reports: a snapshot, then changes numbered by their place
  router:NAME        the load that one router has booked on each replica
  hits               prompt and hit tokens, and the hits by source

A replica's owner is the one router that publishes it. Each sync first writes what this router owns
and has booked, and then reads the rest. Whatever is missing or out of step is written or read
again from a snapshot, so Redis can be stopped or emptied at any moment.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import redis.asyncio as redis
from google.protobuf.message import DecodeError
from redis.exceptions import RedisError

from splitserve.config import Timeouts
from splitserve.errors import UserError
from splitserve.kvcache.places import MEMORY, UnsentChanges, parts_of, snapshot_report
from splitserve.router import hits
from splitserve.router.redis_batch import Batch, Result
from splitserve.router.store import Booking, Member, MemoryStore, ReplicaId
from splitserve.rpc.lifecycle import is_this_task_cancelled
from splitserve.v1.registry_pb2 import JoinRequest, ReplicaInfo, ReplicaLoad

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# An owner renews a member's keys this many times within their expiry.
_RENEWALS_PER_EXPIRY = 4
# A failed sync is followed by a pause of this many intervals.
_INTERVALS_AFTER_FAILURE = 5
_HITS_EXPIRY_MS = 30 * 24 * 3600 * 1000
# An index is replaced by a snapshot when its changes outweigh both its last snapshot and this.
_MIN_CHANGE_BYTES = 1 << 16

# This script appends a report if this router still owns the member and the list is as long as the
# router believes. Position 0 starts a new epoch with a snapshot. The script returns the list's new
# length, or 0 if it refused.
_PUBLISH_SCRIPT = """
local member, index, members = KEYS[1], KEYS[2], KEYS[3]
local name, router, epoch, position, info, report, lease = unpack(ARGV)
local owner = redis.call('HGET', member, 'owner')
if owner and owner ~= router then return 0 end
if position == '0' then
  redis.call('DEL', index)
  redis.call('HSET', member, 'owner', router, 'epoch', epoch, 'info', info)
elseif redis.call('HGET', member, 'epoch') ~= epoch
    or redis.call('LLEN', index) ~= tonumber(position) then
  return 0
end
if position == '0' or report ~= '' then redis.call('RPUSH', index, report) end
redis.call('SADD', members, name)
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, lease) end
return redis.call('LLEN', index)
"""


@dataclass
class _IndexCursor:
    """How far this router has written, or read, one member's index."""

    epoch: bytes = b""
    # This counts the reports so far. At 0, the next must be a snapshot.
    position: int = 0
    # The fields below are only for writing.
    unsent: UnsentChanges = field(default_factory=UnsentChanges)
    bytes_until_snapshot: int = 0
    renewed_at: float = 0


class _MemberRecord(NamedTuple):
    """The fields of `member:NAME`. All are None if it has expired."""

    owner: bytes
    epoch: bytes
    # This is fetched only for a replica that this router does not know yet.
    info: bytes = b""


class _Directory(NamedTuple):
    """The names in `members` and `routers`. The keys that they stand for may have expired."""

    members: list[str]
    routers: list[str]


def _name(replica: ReplicaId) -> str:
    return f"{replica.worker}/{replica.replica}"


class RedisStore(MemoryStore):
    def __init__(self, url: str, namespace: str, timeouts: Timeouts) -> None:
        super().__init__()
        # Each sync calls this for every replica that is in Redis and is not a member here.
        self.on_remote_member: Callable[[ReplicaInfo], None] = lambda info: None
        try:
            self._redis = redis.Redis.from_url(url)
        except ValueError as error:
            raise UserError(f"--redis is not a URL such as redis://host:6379: {error}") from None
        self._timeouts = timeouts
        self._expiry_ms = round(1000 * timeouts.redis_expiry)
        self._prefix = f"splitserve:v{FORMAT_VERSION}:{namespace}:"
        self._router_id = secrets.token_hex(8)
        self._cursors: dict[Member, _IndexCursor] = {}
        # This has the owner of each member's name, as last read.
        self._owners: dict[str, bytes] = {}
        # This router owned these names, and has yet to delete their keys.
        self._departed: set[str] = set()
        self._unsent_hits: Counter[str] = Counter()

    def join(self, member: Member) -> None:
        replaced = self.members.get(member.id)
        if replaced:
            del self._cursors[replaced]
        super().join(member)
        self._cursors[member] = _IndexCursor()

    def leave(self, member: Member) -> None:
        super().leave(member)
        was_member = self._cursors.pop(member, None) is not None
        name = _name(member.id)
        if was_member and self._owners.get(name) == self._router_id.encode():
            self._departed.add(name)

    def report(
        self,
        member: Member,
        load: ReplicaLoad,
        stored: Iterable[bytes],
        evicted: Iterable[bytes],
        place: str = MEMORY,
    ) -> None:
        stored = list(stored)
        evicted = list(evicted)
        super().report(member, load, stored, evicted, place)
        cursor = self._cursors.get(member)
        if cursor and cursor.position:
            cursor.unsent.add(place, dict.fromkeys(stored, True) | dict.fromkeys(evicted, False))

    def count_hits(self, counts: Mapping[str, int]) -> None:
        super().count_hits(counts)
        self._unsent_hits.update(counts)

    def is_vouched_for(self, member: Member) -> bool:
        return member.is_direct or _name(member.id) in self._owners

    async def run(self) -> None:
        """Syncs until it is cancelled, whatever happens to Redis."""
        interval = self._timeouts.redis_sync_interval
        was_reachable = True
        # The client writes under `asyncio.wait_for`, which in Python 3.11 drops a cancellation
        # that comes just as the write ends.
        while not is_this_task_cancelled():
            try:
                async with asyncio.timeout(self._timeouts.redis_sync):
                    # A ping comes first, so as not to make snapshots that nobody would get.
                    if not was_reachable:
                        await self._redis.ping()
                    await self.sync()
            except (RedisError, OSError, ValueError, TypeError, DecodeError) as error:
                if was_reachable:
                    reason = str(error) or "it is too slow"
                    log.warning("Redis is not usable (%s). Routing goes on from memory.", reason)
                was_reachable = False
                self._forget_shared_state()
                await self._disconnect()
                await asyncio.sleep(_INTERVALS_AFTER_FAILURE * interval)
            else:
                if not was_reachable:
                    log.info("Redis is usable again.")
                was_reachable = True
                await asyncio.sleep(interval)
        raise asyncio.CancelledError

    async def sync(self) -> None:
        directory = await self._write()
        await self._read(directory)

    async def close(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            await self._redis.aclose()

    async def _disconnect(self) -> None:
        """A primary that becomes a replica keeps its connections, while its address moves on."""
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(self._timeouts.redis_sync):
                await self._redis.connection_pool.disconnect()

    def _key(self, *parts: str) -> str:
        return self._prefix + ":".join(parts)

    def _forget_shared_state(self) -> None:
        for member in self._cursors:
            member.booked_elsewhere = Booking()
            # A report may have been lost, and changes should not pile up during an outage.
            if member.is_direct:
                self._cursors[member] = _IndexCursor()

    async def _write(self) -> _Directory:
        batch = Batch(self._redis, is_transaction=False)
        index_lengths = self._publish_members(batch)
        self._delete_departed(batch)
        self._publish_bookings(batch)
        sent_hits = self._unsent_hits.copy()
        hits_key = self._key("hits")
        totals = {
            name: batch.add("HINCRBY", hits_key, name, sent_hits[name]) for name in hits.FIELDS
        }
        batch.add("PEXPIRE", hits_key, _HITS_EXPIRY_MS)
        member_names = batch.add("SMEMBERS", self._key("members"))
        router_names = batch.add("SMEMBERS", self._key("routers"))
        await batch.execute()

        for cursor, length in index_lengths:
            cursor.position = length.value
        # More hits may have been counted while the batch was under way.
        self._unsent_hits -= sent_hits
        self.hit_counts = Counter({name: total.value for name, total in totals.items()})
        self.hit_counts.update(self._unsent_hits)
        return _Directory(
            members=[name.decode() for name in member_names.value],
            routers=[name.decode() for name in router_names.value],
        )

    def _publish_members(self, batch: Batch) -> list[tuple[_IndexCursor, Result]]:
        """Returns the cursor of each index that is written to, with that index's new length."""
        index_lengths = []
        renewal_interval = self._timeouts.redis_expiry / _RENEWALS_PER_EXPIRY
        for member, cursor in self._cursors.items():
            if not member.is_direct:
                continue
            owner = self._owners.get(_name(member.id))
            if owner not in (None, self._router_id.encode()):
                # If this router ever takes the member over, it starts with a snapshot.
                cursor.position = 0
                cursor.unsent = UnsentChanges()
                continue
            is_renewal_due = time.monotonic() - cursor.renewed_at >= renewal_interval
            if not cursor.position or cursor.unsent or is_renewal_due:
                index_lengths.append((cursor, self._publish_report(batch, member, cursor)))
        return index_lengths

    def _publish_report(self, batch: Batch, member: Member, cursor: _IndexCursor) -> Result:
        if cursor.position and cursor.bytes_until_snapshot > 0:
            position = cursor.position
            info = b""
            report = cursor.unsent.take_report().SerializeToString()
            cursor.bytes_until_snapshot -= len(report)
        else:
            position = 0
            info = member.info.SerializeToString()
            report = snapshot_report(member.index.reported).SerializeToString()
            cursor.epoch = secrets.token_hex(8).encode()
            cursor.bytes_until_snapshot = max(len(report), _MIN_CHANGE_BYTES)
            # From here on, changes are kept for the next report.
            cursor.position = 1
        cursor.unsent = UnsentChanges()
        cursor.renewed_at = time.monotonic()
        name = _name(member.id)
        keys = [self._key("member", name), self._key("index", name), self._key("members")]
        arguments = (name, self._router_id, cursor.epoch, position, info, report, self._expiry_ms)
        return batch.add("EVAL", _PUBLISH_SCRIPT, len(keys), *keys, *arguments)

    def _delete_departed(self, batch: Batch) -> None:
        for name in self._departed:
            batch.add("DEL", self._key("member", name), self._key("index", name))
        self._departed.clear()

    def _publish_bookings(self, batch: Batch) -> None:
        bookings = {
            _name(member.id): member.booked_here
            for member in self.members.values()
            if member.booked_here != Booking()
        }
        router_key = self._key("router", self._router_id)
        batch.add("SET", router_key, json.dumps(bookings), "PX", self._expiry_ms)
        batch.add("SADD", self._key("routers"), self._router_id)
        batch.add("PEXPIRE", self._key("routers"), self._expiry_ms)

    async def _read(self, directory: _Directory) -> None:
        known = {_name(member.id): member for member in self.members.values()}
        # In a transaction, an epoch and the reports that are read with it belong together.
        batch = Batch(self._redis, is_transaction=True)
        member_fields = {}
        new_reports = {}
        for name in directory.members:
            fields = ["owner", "epoch"] if name in known else ["owner", "epoch", "info"]
            member_fields[name] = batch.add("HMGET", self._key("member", name), *fields)
            if name in known and not known[name].is_direct:
                position = self._cursors[known[name]].position
                new_reports[name] = batch.add("LRANGE", self._key("index", name), position, -1)
        booking_texts = {
            router: batch.add("GET", self._key("router", router)) for router in directory.routers
        }
        await batch.execute()

        listed = {name: _MemberRecord(*fields.value) for name, fields in member_fields.items()}
        records = {name: record for name, record in listed.items() if record.owner}
        self._owners = {name: record.owner for name, record in records.items()}
        for name, reports in new_reports.items():
            # The member may have left while the batch was under way.
            if name in records and known[name] in self._cursors:
                self._follow_index(known[name], records[name].epoch, reports.value)
        bookings = {
            router: json.loads(text.value) for router, text in booking_texts.items() if text.value
        }
        self._note_bookings_elsewhere(known, bookings)
        for name in records.keys() - known.keys():
            self.on_remote_member(ReplicaInfo.FromString(records[name].info))
        await self._unlist("members", set(directory.members) - records.keys())
        await self._unlist("routers", set(directory.routers) - bookings.keys())

    def _follow_index(self, member: Member, epoch: bytes, reports: Sequence[bytes]) -> None:
        cursor = self._cursors[member]
        if cursor.position and epoch != cursor.epoch:
            # The old hashes serve until the next sync brings the new epoch's snapshot.
            cursor.position = 0
            return
        if not cursor.position:
            member.index.forget_reports()
        for report in map(JoinRequest.FromString, reports):
            for part in parts_of(report):
                member.index.update(*part)
        cursor.epoch = epoch
        cursor.position += len(reports)

    def _note_bookings_elsewhere(
        self, members: dict[str, Member], bookings_by_router: dict[str, dict[str, list[int]]]
    ) -> None:
        for name, member in members.items():
            total = Booking()
            for router, bookings in bookings_by_router.items():
                if router != self._router_id and name in bookings:
                    total = total.plus(Booking(*bookings[name]))
            member.booked_elsewhere = total

    async def _unlist(self, set_name: str, expired_names: set[str]) -> None:
        if expired_names:
            await self._redis.srem(self._key(set_name), *expired_names)
