"""The reader's end of a lease: fills a sequence's blocks from another worker."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.config import Timeouts
from splitserve.engine.engine import Engine
from splitserve.engine.sequence import Sequence
from splitserve.kvcache.blocks import BlockTable, blocks_for
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer.endpoint import BlockMemory, Source, TransferStats
from splitserve.kvtransfer.protocol import ANNOUNCEMENT_FIELDS, source_from_message
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import run_until_first
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub

_LeaseCall = grpc.aio.StreamStreamCall[HandoffRequest, HandoffReply]


@dataclass(frozen=True)
class Receipt:
    """What a finished lease reports. Times are by `time.monotonic`."""

    # The lender found this many tokens in its own prefix cache.
    cached_tokens: int
    accepted_at: float
    computed_at: float


@dataclass(frozen=True)
class _Lease:
    call: _LeaseCall
    sources: list[Source]
    # This is done once the call has ended, and with it the lender's pin.
    ended: asyncio.Future[Any]


class Reader:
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

    @property
    def transport(self) -> str:
        return self._stats.transport

    async def fill(
        self, sequence: Sequence, address: str, opening: HandoffRequest.Open
    ) -> Receipt | None:
        """Fetches the entries of `opening.tokens` for a sequence in the RECEIVING state.

        If that fails it raises TransferError, and the engine computes what is missing. It returns
        None if the sequence had to give its blocks to another.
        """
        receipt = None

        async def lease() -> None:
            nonlocal receipt
            receipt = await self._lease(sequence, address, opening)

        must_yield = self._engine.until(sequence, lambda: sequence.must_yield)
        try:
            await run_until_first(lease(), must_yield)
        except TransferError:
            self._stats.failed_handoffs += 1
            # Without the lender's confirmation, not even the blocks that did arrive are trusted.
            self._engine.end_fill(sequence, valid_tokens=0)
            raise
        if receipt is None:
            self._engine.end_fill(sequence, valid_tokens=0)
            return None
        self._stats.handoffs += 1
        self._engine.end_fill(sequence, valid_tokens=len(opening.tokens))
        return receipt

    async def _lease(
        self, sequence: Sequence, address: str, opening: HandoffRequest.Open
    ) -> Receipt:
        with self._channels.use(address) as channel:
            call: _LeaseCall = PrefillStub(channel).Handoff(metadata=self._channels.metadata)
            try:
                return await self._converse(call, sequence, opening)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                raise TransferError(await call.details() or "the call ended early") from None
            finally:
                call.cancel()

    async def _converse(
        self, call: _LeaseCall, sequence: Sequence, opening: HandoffRequest.Open
    ) -> Receipt:
        await self._connect(call)
        await call.write(HandoffRequest(open=opening))
        accepted: HandoffReply.Accepted = await self._expect(call, "accepted")
        accepted_at = time.monotonic()
        ended = asyncio.get_running_loop().create_future()
        call.add_done_callback(lambda _: ended.set_result(None))
        lease = _Lease(call, [source_from_message(source) for source in accepted.sources], ended)

        assert sequence.allocation
        first = opening.first_token // self._block_size
        end = blocks_for(len(opening.tokens), self._block_size)
        announced_at = {
            group: await self._read_group(lease, group, table.since(first), end)
            for group, table in sequence.allocation.tables().items()
        }

        await call.write(HandoffRequest(done=HandoffRequest.Done(transport=self.transport)))
        await self._expect(call, "released")
        return Receipt(accepted.cached_tokens, accepted_at, computed_at=announced_at[FULL])

    async def _connect(self, call: _LeaseCall) -> None:
        """gRPC limits each attempt to connect, but may first spend 12 s on looking up a name."""
        seconds = self._timeouts.lease_connect
        try:
            async with asyncio.timeout(seconds):
                await call.wait_for_connection()
        except TimeoutError:
            raise TransferError(f"prefill could not be reached in {seconds:g} s") from None

    async def _read_group(self, lease: _Lease, group: str, ours: BlockTable, end: int) -> float:
        """Reads a group's blocks up to number `end`. Returns when the last were announced."""
        announced_at = time.monotonic()
        while ours.first < end:
            theirs: HandoffReply.Blocks = await self._expect(lease.call, ANNOUNCEMENT_FIELDS[group])
            announced_at = time.monotonic()
            count = len(theirs.block_ids)
            is_next = theirs.first_token == ours.first * self._block_size
            if not is_next or not 0 < count <= end - ours.first:
                raise TransferError("prefill announced other blocks than those asked for")
            await self._read_blocks(lease, group, theirs, ours.blocks[:count])
            ours = ours.since(ours.first + count)
        return announced_at

    async def _read_blocks(
        self, lease: _Lease, group: str, theirs: HandoffReply.Blocks, ours: list[int]
    ) -> None:
        read = asyncio.create_task(
            self._memory.read(group, lease.sources, list(theirs.block_ids), ours)
        )
        read.add_done_callback(_ignore_failure)
        try:
            await asyncio.wait(
                [read, lease.ended],
                timeout=self._timeouts.block_read,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            # A read cannot be cancelled. If this request leaves, it still writes to the blocks.
            if not read.done():
                self._engine.quarantine(group, ours, read, self._timeouts.stuck_read)
        if not read.done():
            raise TransferError("the prefill worker stopped answering in the middle of a read")
        result = read.result()
        self._stats.transport = result.transport
        if any(checksums != list(theirs.checksums) for checksums in result.checksums):
            self._stats.checksum_failures += 1
            raise TransferError("a block's checksum does not match")
        self._stats.transferred_bytes += result.nbytes

    async def _expect(self, call: _LeaseCall, field: str) -> Any:
        """Reads the lender's next message, which must have this field, and returns its value."""
        seconds = self._timeouts.lease_silence
        try:
            async with asyncio.timeout(seconds):
                reply = await call.read()
        except TimeoutError:
            raise TransferError(f"prefill sent nothing for {seconds:g} s") from None
        if not isinstance(reply, HandoffReply) or reply.WhichOneof("step") != field:
            raise TransferError(f"prefill did not send {field!r} when it was due")
        return getattr(reply, field)


def _ignore_failure(read: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging the failure of a read that its request has abandoned."""
    if not read.cancelled():
        read.exception()
