"""The reader's end of a lease: fills a sequence's blocks from another worker."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.config import Timeouts
from splitserve.engine.engine import Engine
from splitserve.engine.sequence import Sequence
from splitserve.kvcache.blocks import BlockTable
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer.endpoint import BlockMemory, TransferStats
from splitserve.kvtransfer.protocol import ANNOUNCEMENT_FIELDS, source_from_message
from splitserve.kvtransfer.quarantine import WriteGuard
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.multiplex.frames import Metadata
from splitserve.v1.common_pb2 import HitSources
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from splitserve.v1.worker_pb2_grpc import WorkerStub

_LeaseCall = grpc.aio.StreamStreamCall[HandoffRequest, HandoffReply]


@dataclass(frozen=True)
class Receipt:
    """What a finished hand-off reports. Times are by `time.monotonic`."""

    # Prefill had this many tokens without computing them.
    cached_tokens: int
    hits: HitSources
    transferred_tokens: int
    transport: str
    accepted_at: float
    computed_at: float


class _Lease:
    """One call to a lender. Its blocks are pinned for as long as the call is open."""

    def __init__(self, call: _LeaseCall, lender: str, silence: float) -> None:
        """`lender` names the other end in errors, and it has `silence` seconds for each message."""
        self.call = call
        self.lender = lender
        self.accepted = HandoffReply.Accepted()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._silence = silence
        call.add_done_callback(lambda _: self.ended.set_result(None))

    async def open(self, opening: HandoffRequest.Open, connect_seconds: float) -> None:
        # gRPC limits each attempt to connect, but may first spend 12 s on looking up a name.
        try:
            async with asyncio.timeout(connect_seconds):
                await self.call.wait_for_connection()
        except TimeoutError:
            message = f"{self.lender} could not be reached in {connect_seconds:g} s"
            raise TransferError(message) from None
        await self.call.write(HandoffRequest(open=opening))
        self.accepted = await self.expect("accepted")

    async def expect(self, field: str) -> Any:
        """Reads the lender's next message, which must have this field, and returns its value."""
        try:
            async with asyncio.timeout(self._silence):
                reply = await self.call.read()
        except TimeoutError:
            raise TransferError(f"{self.lender} sent nothing for {self._silence:g} s") from None
        if not isinstance(reply, HandoffReply) or reply.WhichOneof("step") != field:
            raise TransferError(f"{self.lender} did not send {field!r} when it was due")
        return getattr(reply, field)


class Reader:
    """Its calls take a sequence in the RECEIVING state, and raise TransferError if they fail.

    Without the lender's confirmation at the end, not even the blocks that did arrive are trusted.
    """

    def __init__(
        self,
        engine: Engine,
        memory: BlockMemory,
        block_size: int,
        stats: TransferStats,
        channels: ChannelPool,
        timeouts: Timeouts,
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._block_size = block_size
        self._stats = stats
        self._channels = channels
        self._timeouts = timeouts
        self._guard = WriteGuard(engine, timeouts)

    async def hand_off(
        self, sequence: Sequence, address: str, opening: HandoffRequest.Open, metadata: Metadata
    ) -> Receipt:
        """Fetches the entries of `opening.tokens`, which a prefill worker computes if it must."""
        silence = self._timeouts.lease_silence
        leasing = self._lease(_handoff_method, address, opening, "prefill", silence, metadata)
        try:
            async with leasing as lease:
                accepted_at = time.monotonic()
                computed_at = await self._read_all(lease, sequence, len(opening.tokens))
        except TransferError:
            self._stats.failed_handoffs += 1
            raise
        self._stats.handoffs += 1
        return Receipt(
            cached_tokens=lease.accepted.cached_tokens,
            hits=lease.accepted.hits,
            transferred_tokens=len(opening.tokens) - opening.first_token,
            transport=self._stats.transport,
            accepted_at=accepted_at,
            computed_at=computed_at,
        )

    async def pull(self, sequence: Sequence, address: str, opening: HandoffRequest.Open) -> int:
        """Fetches what a worker has of `opening.block_hashes`. Returns the tokens that it had."""
        silence = self._timeouts.loan_silence
        try:
            async with self._lease(_lend_method, address, opening, "the lender", silence) as lease:
                tokens = lease.accepted.cached_tokens
                if tokens <= opening.first_token:
                    return 0
                if tokens % self._block_size or tokens > sequence.reusable_tokens:
                    raise TransferError("the lender offered other blocks than those asked for")
                await self._read_all(lease, sequence, tokens)
        except TransferError:
            self._stats.failed_pulls += 1
            raise
        self._stats.pulls += 1
        return tokens

    @asynccontextmanager
    async def _lease(
        self,
        method_of: Callable[[grpc.aio.Channel], Any],
        address: str,
        opening: HandoffRequest.Open,
        lender: str,
        silence: float,
        metadata: Metadata = (),
    ) -> AsyncIterator[_Lease]:
        with self._channels.use(address) as channel:
            call: _LeaseCall = method_of(channel)(metadata=(*self._channels.metadata, *metadata))
            try:
                lease = _Lease(call, lender, silence)
                await lease.open(opening, self._timeouts.lease_connect)
                yield lease
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                raise TransferError(await call.details() or "the call ended early") from None
            finally:
                call.cancel()

    async def _read_all(self, lease: _Lease, sequence: Sequence, tokens: int) -> float:
        """Returns the time at which the full group's last blocks were announced."""
        announced_at = {
            group: await self._read_group(lease, group, table)
            for group, table in self._engine.begin_fill(sequence, tokens).items()
        }
        done = HandoffRequest.Done(transport=self._stats.transport)
        await lease.call.write(HandoffRequest(done=done))
        await lease.expect("released")
        return announced_at[FULL]

    async def _read_group(self, lease: _Lease, group: str, ours: BlockTable) -> float:
        announced_at = time.monotonic()
        while ours.blocks:
            theirs: HandoffReply.Blocks = await lease.expect(ANNOUNCEMENT_FIELDS[group])
            announced_at = time.monotonic()
            count = len(theirs.block_ids)
            is_next = theirs.first_token == ours.first * self._block_size
            if not is_next or not 0 < count <= len(ours.blocks):
                raise TransferError(f"{lease.lender} announced other blocks than those asked for")
            await self._read_blocks(lease, group, theirs, ours.blocks[:count])
            if group == FULL:
                self._stats.speed.note(count * self._block_size, time.monotonic() - announced_at)
            ours = ours.since(ours.first + count)
        return announced_at

    async def _read_blocks(
        self, lease: _Lease, group: str, theirs: HandoffReply.Blocks, ours: list[int]
    ) -> None:
        sources = [source_from_message(source) for source in lease.accepted.sources]
        read = self._memory.read(group, sources, list(theirs.block_ids), ours)
        result = await self._guard.finish(group, ours, read, lease.ended)
        self._stats.note_read(result.transport)
        if any(checksums != list(theirs.checksums) for checksums in result.checksums):
            self._stats.checksum_failures += 1
            raise TransferError("a block's checksum does not match")
        self._stats.transferred_bytes += result.nbytes


def _handoff_method(channel: grpc.aio.Channel) -> Any:
    return PrefillStub(channel).Handoff


def _lend_method(channel: grpc.aio.Channel) -> Any:
    return WorkerStub(channel).Lend
