"""Shares a router's memory with other routers through Redis, in the background.

Under the prefix `splitserve:v1:NAMESPACE:`, and all with an expiry:

  members, routers   sets of the names below
  member:NAME        a replica's description, the router that publishes it, and its index's epoch
  index:NAME         a list of block reports: a snapshot, then changes numbered by their place
  router:NAME        the load that one router has booked on each replica
  hits               prompt and hit tokens

Whatever is missing or out of step is written or read again from a snapshot, so Redis can be
stopped or emptied at any moment.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import redis.asyncio as redis
from google.protobuf.message import DecodeError
from redis.exceptions import RedisError

from splitserve.config import Timeouts
from splitserve.errors import UserError
from splitserve.router.store import Booking, Member, MemoryStore, ReplicaId
from splitserve.v1.registry_pb2 import JoinRequest, ReplicaInfo, ReplicaLoad

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_HITS_MS = 30 * 24 * 3600 * 1000
_LEAST_COMPACTED_BYTES = 1 << 16

# Appends a report if this router still owns the member and the list is as long as it believes.
# Position 0 starts a new epoch with a snapshot.
_PUBLISH = """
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
class _Log:
    """How far this router has written, or read, one member's index."""

    epoch: bytes = b""
    position: int = 0  # 0 calls for a snapshot
    unsent: dict[bytes, bool] = field(default_factory=dict)
    bytes_left: int = 0  # until the changes outweigh a new snapshot
    renewed_at: float = 0


def _name(replica: ReplicaId) -> str:
    return f"{replica.worker}/{replica.replica}"


class RedisStore(MemoryStore):
    def __init__(self, url: str, namespace: str, timeouts: Timeouts) -> None:
        super().__init__()
        self._timeouts = timeouts
        self._expiry_ms = round(1000 * timeouts.redis_expiry)
        self.on_remote_member: Callable[[ReplicaInfo], None] = lambda info: None
        try:
            self._redis = redis.Redis.from_url(url)
        except ValueError as error:
            raise UserError(f"--redis is not a URL such as redis://host:6379: {error}") from None
        self._prefix = f"splitserve:v{FORMAT_VERSION}:{namespace}:"
        self._id = secrets.token_hex(8)
        self._logs: dict[Member, _Log] = {}
        self._owners: dict[str, bytes] = {}  # as last read
        self._departed: set[str] = set()
        self._unsent_hits = [0, 0]

    def join(self, member: Member) -> None:
        if old := self.members.get(member.id):
            del self._logs[old]
        super().join(member)
        self._logs[member] = _Log()

    def leave(self, member: Member) -> None:
        super().leave(member)
        if self._logs.pop(member, None) and self._owners.get(_name(member.id)) == self._id.encode():
            self._departed.add(_name(member.id))

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None:
        stored, evicted = list(stored), list(evicted)
        super().report(member, load, stored, evicted)
        if (log := self._logs.get(member)) and log.position:
            log.unsent |= dict.fromkeys(stored, True) | dict.fromkeys(evicted, False)

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None:
        super().count_hits(prompt_tokens, hit_tokens)
        self._unsent_hits[0] += prompt_tokens
        self._unsent_hits[1] += hit_tokens

    def is_vouched_for(self, member: Member) -> bool:
        return member.is_direct or _name(member.id) in self._owners

    async def run(self) -> None:
        was_reachable = True
        while True:
            try:
                async with asyncio.timeout(self._timeouts.redis_sync):
                    if not was_reachable:  # before making snapshots that nobody would get
                        await self._redis.ping()
                    await self.sync()
            except (RedisError, OSError, ValueError, TypeError, DecodeError) as error:
                if was_reachable:
                    reason = str(error) or "it is too slow"
                    log.warning("Redis is not usable (%s). Routing goes on from memory.", reason)
                was_reachable = False
                self._forget_the_shared_state()
                await asyncio.sleep(5 * self._timeouts.redis_sync_interval)
            else:
                if not was_reachable:
                    log.info("Redis is usable again.")
                was_reachable = True
                await asyncio.sleep(self._timeouts.redis_sync_interval)

    async def sync(self) -> None:
        await self._read(*await self._write())

    async def close(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            await self._redis.aclose()

    def _forget_the_shared_state(self) -> None:
        for member in self._logs:
            member.booked_elsewhere = Booking()
            if member.is_direct:  # a report may have been lost, and none should pile up
                self._logs[member] = _Log()

    async def _write(self) -> tuple[list[str], list[str]]:
        """Returns the names of all members and routers."""
        key = self._prefix
        batch: Any = self._redis.pipeline(transaction=False)  # typed as if it could not chain
        published = [
            log for member, log in self._logs.items() if self._queue_report(batch, member, log)
        ]
        departed, self._departed = self._departed, set()
        for name in departed:
            batch.delete(f"{key}member:{name}", f"{key}index:{name}")
        booked = {_name(m.id): m.booked_here for m in self.members.values() if any(m.booked_here)}
        batch.set(f"{key}router:{self._id}", json.dumps(booked), px=self._expiry_ms)
        batch.sadd(f"{key}routers", self._id).pexpire(f"{key}routers", self._expiry_ms)
        sent = list(self._unsent_hits)
        batch.hincrby(f"{key}hits", "prompt_tokens", sent[0])
        batch.hincrby(f"{key}hits", "hit_tokens", sent[1]).pexpire(f"{key}hits", _HITS_MS)
        batch.smembers(f"{key}members").smembers(f"{key}routers")
        *results, prompt_tokens, hit_tokens, _, members, routers = await batch.execute()

        for log, length in zip(published, results, strict=False):
            log.position = length
        self._unsent_hits = [now - then for now, then in zip(self._unsent_hits, sent, strict=True)]
        self.prompt_tokens = prompt_tokens + self._unsent_hits[0]
        self.hit_tokens = hit_tokens + self._unsent_hits[1]
        return [name.decode() for name in members], [name.decode() for name in routers]

    def _queue_report(self, batch: Any, member: Member, log: _Log) -> bool:
        name, now = _name(member.id), time.monotonic()
        if not member.is_direct or self._owners.get(name) not in (None, self._id.encode()):
            if member.is_direct:
                log.position, log.unsent = 0, {}
            return False
        if (
            log.position
            and not log.unsent
            and now - log.renewed_at < self._timeouts.redis_expiry / 4
        ):
            return False
        position, info = log.position if log.bytes_left > 0 else 0, b""
        if position:
            report = JoinRequest(
                stored=[block for block, is_stored in log.unsent.items() if is_stored],
                evicted=[block for block, is_stored in log.unsent.items() if not is_stored],
            ).SerializeToString()
            log.bytes_left -= len(report)
        else:
            report = JoinRequest(stored=member.blocks).SerializeToString()
            log.epoch, info = secrets.token_hex(8).encode(), member.info.SerializeToString()
            log.bytes_left = max(len(report), _LEAST_COMPACTED_BYTES)
        # From here on, changes are kept for the next report.
        log.position, log.unsent, log.renewed_at = position or 1, {}, now
        keys = [f"{self._prefix}{kind}" for kind in (f"member:{name}", f"index:{name}", "members")]
        batch.eval(
            _PUBLISH, 3, *keys, name, self._id, log.epoch, position, info, report, self._expiry_ms
        )
        return True

    async def _read(self, names: list[str], routers: list[str]) -> None:
        key, batch = self._prefix, self._redis.pipeline(transaction=True)
        known = {_name(member.id): member for member in self.members.values()}
        followed = {n: known[n] for n in names if n in known and not known[n].is_direct}
        for name in names:
            batch.hmget(f"{key}member:{name}", ["owner", "epoch", *["info"] * (name not in known)])
        for name, member in followed.items():
            batch.lrange(f"{key}index:{name}", self._logs[member].position, -1)
        for router in routers:
            batch.get(f"{key}router:{router}")
        results = iter(await batch.execute())

        records = {name: record for name in names if (record := next(results))[0]}
        self._owners = {name: record[0] for name, record in records.items()}
        for name, member in followed.items():
            reports = next(results)
            if name in records and member in self._logs:
                self._follow(member, records[name][1], reports)
        bookings = {router: json.loads(data) for router in routers if (data := next(results))}
        others = [booked for router, booked in bookings.items() if router != self._id]
        for name, member in known.items():
            rows = [booked[name] for booked in others if name in booked]
            member.booked_elsewhere = Booking(*map(sum, zip(*rows, strict=True)))
        for name in records.keys() - known.keys():
            self.on_remote_member(ReplicaInfo.FromString(records[name][2]))
        for kind, listed, alive in [("members", names, records), ("routers", routers, bookings)]:
            if expired := set(listed) - alive.keys():
                await self._redis.srem(f"{key}{kind}", *expired)

    def _follow(self, member: Member, epoch: bytes, reports: Sequence[bytes]) -> None:
        log = self._logs[member]
        if log.position and epoch != log.epoch:
            log.position = 0  # the old blocks serve until the next round brings the snapshot
            return
        if not log.position:
            member.blocks.clear()
        for report in map(JoinRequest.FromString, reports):
            super().report(member, member.load, report.stored, report.evicted)
        log.epoch, log.position = epoch, log.position + len(reports)
