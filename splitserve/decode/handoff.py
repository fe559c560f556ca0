"""The reader's side of a hand-off: fills a sequence's blocks from a prefill worker."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.blocks import blocks_for
from splitserve.engine.sequence import Sequence
from splitserve.kvtransfer.transport import Peer, TransferError
from splitserve.rpc import ChannelPool
from splitserve.v1.decode_pb2 import DecodeRequest
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from splitserve.worker.rank import Source
from splitserve.worker.replica import Replica

SILENCE_SECONDS = 240  # within the router's --stall-timeout, so that recomputing has its turn
READ_SECONDS = 30
STUCK_SECONDS = 3

Call = grpc.aio.StreamStreamCall[HandoffRequest, HandoffReply]


@dataclass(frozen=True)
class Receipt:
    cached_tokens: int  # on the prefill side
    accepted_at: float
    computed_at: float


class HandoffReader:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._channels = ChannelPool(replica.security)
        self._quarantines: set[asyncio.Task[None]] = set()

    async def fill(self, sequence: Sequence, request: DecodeRequest) -> Receipt:
        """Fetches the entries of all the prompt's tokens but the last, or raises TransferError."""
        with self._channels.use(request.prefill.address) as channel:
            call: Call = PrefillStub(channel).Handoff(metadata=self._channels.metadata)
            try:
                return await self._converse(call, sequence, request)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                reason = await call.details() or "the call ended early"
                raise TransferError(reason) from None
            finally:
                call.cancel()

    async def _converse(self, call: Call, sequence: Sequence, request: DecodeRequest) -> Receipt:
        size, wanted = self._replica.info.block_size, sequence.tokens[:-1]
        opening = HandoffRequest.Open(
            request_id=request.request_id,
            worker_id=request.prefill.worker_id,
            signature=self._replica.info.signature,
            tokens=wanted,
            cache_salt=request.cache_salt,
            first_token=sequence.computed,
        )
        await call.write(HandoffRequest(open=opening))
        accepted = (await _expect(call, "accepted")).accepted
        accepted_at = computed_at = time.monotonic()
        sources = [
            Source(Peer(s.name, s.endpoint), range(s.first_layer, s.first_layer + s.layer_count))
            for s in accepted.sources
        ]
        ended = asyncio.get_running_loop().create_future()
        call.add_done_callback(lambda _: ended.set_result(None))
        filled, end = sequence.computed // size, blocks_for(len(wanted), size)
        while filled < end:
            news = (await _expect(call, "blocks")).blocks
            computed_at = time.monotonic()
            if news.first_token != filled * size or not 0 < len(news.block_ids) <= end - filled:
                raise TransferError("prefill announced other blocks than those asked for")
            ours = sequence.blocks[filled : filled + len(news.block_ids)]
            copies, self._replica.transport = await self._read(
                sources, list(news.block_ids), ours, ended
            )
            if any(checksums != list(news.checksums) for checksums in copies):
                self._replica.counters.checksum_failures += 1
                raise TransferError("a block's checksum does not match")
            filled += len(ours)
            self._replica.counters.transferred_bytes += len(ours) * self._replica.block_bytes
        await call.write(
            HandoffRequest(done=HandoffRequest.Done(transport=self._replica.transport))
        )
        await _expect(call, "released")
        return Receipt(accepted.cached_tokens, accepted_at, computed_at)

    async def _read(
        self, sources: list[Source], theirs: list[int], ours: list[int], ended: asyncio.Future[Any]
    ) -> tuple[list[list[int]], str]:
        reading: asyncio.Future[Any] = asyncio.ensure_future(
            self._replica.team.read(sources, theirs, ours)
        )
        try:
            await asyncio.wait(
                [reading, ended], timeout=READ_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            if not reading.done():
                self._replica.engine.scheduler.pool.quarantine(ours)
                task = asyncio.create_task(self._outlast(reading, ours))
                self._quarantines.add(task)
                task.add_done_callback(self._quarantines.discard)
            else:
                reading.exception()  # counts as seen, even if this request was cancelled just now
        if not reading.done():
            raise TransferError("the prefill worker stopped answering in the middle of a read")
        copies, transport = reading.result()
        return copies, transport

    async def _outlast(self, reading: asyncio.Future[Any], blocks: list[int]) -> None:
        """Lifts a quarantine when its read ends. Nobody is left waiting for a long one."""
        engine = self._replica.engine
        await asyncio.wait([reading], timeout=STUCK_SECONDS)
        stuck = 0 if reading.done() else len(blocks)
        engine.scheduler.stuck_blocks += stuck
        engine.wake()
        with contextlib.suppress(TransferError):
            await reading
        engine.scheduler.stuck_blocks -= stuck
        engine.scheduler.pool.lift_quarantine(blocks)
        engine.wake()


async def _expect(call: Call, step: str) -> HandoffReply:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            reply = await call.read()
    except TimeoutError:
        raise TransferError(f"prefill sent nothing for {SILENCE_SECONDS} s") from None
    if not isinstance(reply, HandoffReply) or reply.WhichOneof("step") != step:
        raise TransferError(f"prefill did not send {step!r} when it was due")
    return reply
