"""The reader's side of a hand-off: fills a sequence's blocks from a prefill worker."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.engine.sequence import Sequence, Window
from splitserve.executor.rank import Source
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvtransfer.transport import Peer, TransferError
from splitserve.rpc.server import ChannelPool
from splitserve.v1.decode_pb2 import DecodeRequest
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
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
            next_token=sequence.tokens[-1],
        )
        await call.write(HandoffRequest(open=opening))
        accepted = (await _expect(call, "accepted")).accepted
        accepted_at = computed_at = time.monotonic()
        sources = [
            Source(
                Peer(s.name, s.endpoint),
                range(s.first_layer, s.first_layer + s.layer_count),
                s.window_offset,
            )
            for s in accepted.sources
        ]
        ended = asyncio.get_running_loop().create_future()
        call.add_done_callback(lambda _: ended.set_result(None))
        first, end = sequence.computed // size, blocks_for(len(wanted), size)
        due = {"blocks": Window(first, sequence.blocks[first:])}
        if sequence.window:
            due["window"] = sequence.window.since(first)
        for step, ours in due.items():
            while ours.first < end:
                news = getattr(await _expect(call, step), step)
                computed_at = time.monotonic() if step == "blocks" else computed_at
                count = len(news.block_ids)
                if news.first_token != ours.first * size or not 0 < count <= end - ours.first:
                    raise TransferError("prefill announced other blocks than those asked for")
                await self._fetch(sources, news, ours.blocks[:count], step == "window", ended)
                ours = ours.since(ours.first + count)
        await call.write(
            HandoffRequest(done=HandoffRequest.Done(transport=self._replica.transport))
        )
        await _expect(call, "released")
        return Receipt(accepted.cached_tokens, accepted_at, computed_at)

    async def _fetch(
        self,
        sources: list[Source],
        news: HandoffReply.Blocks,
        ours: list[int],
        is_window: bool,
        ended: asyncio.Future[Any],
    ) -> None:
        replica, scheduler = self._replica, self._replica.engine.scheduler
        pool = scheduler.windows.pool if scheduler.windows and is_window else scheduler.pool
        reading: asyncio.Future[Any] = asyncio.ensure_future(
            replica.executor.read(sources, list(news.block_ids), ours, is_window)
        )
        try:
            await asyncio.wait(
                [reading, ended], timeout=READ_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            if not reading.done():
                pool.quarantine(ours)
                task = asyncio.create_task(self._outlast(reading, pool, ours))
                self._quarantines.add(task)
                task.add_done_callback(self._quarantines.discard)
            else:
                reading.exception()  # counts as seen, even if this request was cancelled just now
        if not reading.done():
            raise TransferError("the prefill worker stopped answering in the middle of a read")
        copies, replica.transport = reading.result()
        if any(checksums != list(news.checksums) for checksums in copies):
            replica.counters.checksum_failures += 1
            raise TransferError("a block's checksum does not match")
        replica.counters.transferred_bytes += len(ours) * replica.block_bytes[is_window]

    async def _outlast(
        self, reading: asyncio.Future[Any], pool: BlockPool, blocks: list[int]
    ) -> None:
        """Lifts a quarantine when its read ends. Nobody is left waiting for a long one."""
        engine = self._replica.engine
        await asyncio.wait([reading], timeout=STUCK_SECONDS)
        stuck = len(blocks) if not reading.done() and pool is engine.scheduler.pool else 0
        engine.scheduler.stuck_blocks += stuck
        engine.wake()
        with contextlib.suppress(TransferError):
            await reading
        engine.scheduler.stuck_blocks -= stuck
        pool.lift_quarantine(blocks)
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
