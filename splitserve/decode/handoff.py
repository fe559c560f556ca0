"""The reader's side of a hand-off: fills a sequence's blocks from a prefill worker."""

import asyncio
import time
from dataclasses import dataclass

import grpc

from splitserve.blocks import blocks_for
from splitserve.engine.sequence import Sequence
from splitserve.kvtransfer.transport import Peer, TransferError
from splitserve.rpc import ChannelPool
from splitserve.v1.decode_pb2 import DecodeRequest
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from splitserve.worker.replica import Replica

READ_SECONDS = 30

Call = grpc.aio.StreamStreamCall[HandoffRequest, HandoffReply]


@dataclass(frozen=True)
class Receipt:
    cached_tokens: int  # on the prefill side
    accepted_at: float
    computed_at: float


class HandoffReader:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._channels = ChannelPool()

    async def fill(self, sequence: Sequence, request: DecodeRequest) -> Receipt:
        """Fetches the entries of all the prompt's tokens but the last, or raises TransferError."""
        with self._channels.use(request.prefill.address) as channel:
            call: Call = PrefillStub(channel).Handoff()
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
        peer = Peer(accepted.sources[0].name, accepted.sources[0].endpoint)
        filled, end = sequence.computed // size, blocks_for(len(wanted), size)
        while filled < end:
            news = (await _expect(call, "blocks")).blocks
            computed_at = time.monotonic()
            if news.first_token != filled * size or not 0 < len(news.block_ids) <= end - filled:
                raise TransferError("prefill announced other blocks than those asked for")
            ours = sequence.blocks[filled : filled + len(news.block_ids)]
            await self._read(peer, list(news.block_ids), ours)
            if await self._replica.rank.checksums(ours) != list(news.checksums):
                self._replica.counters.checksum_failures += 1
                raise TransferError("a block's checksum does not match")
            filled += len(ours)
        self._replica.transport = self._replica.rank.transport.name
        await call.write(
            HandoffRequest(done=HandoffRequest.Done(transport=self._replica.transport))
        )
        await _expect(call, "released")
        return Receipt(accepted.cached_tokens, accepted_at, computed_at)

    async def _read(self, peer: Peer, theirs: list[int], ours: list[int]) -> None:
        engine = self._replica.engine
        reading = asyncio.wrap_future(self._replica.rank.read(peer, theirs, ours))

        def lift_quarantine(_: object) -> None:
            reading.exception()  # nobody is left to care how it ended
            engine.scheduler.pool.lift_quarantine(ours)
            engine.wake()

        try:
            await asyncio.wait([reading], timeout=READ_SECONDS)
        finally:
            if not reading.done():
                engine.scheduler.pool.quarantine(ours)
                reading.add_done_callback(lift_quarantine)
        if not reading.done():
            raise TransferError(f"a read from {peer.name} took over {READ_SECONDS} s")
        reading.result()


async def _expect(call: Call, step: str) -> HandoffReply:
    reply = await call.read()
    if not isinstance(reply, HandoffReply) or reply.WhichOneof("step") != step:
        raise TransferError(f"prefill did not send {step!r} when it was due")
    return reply
