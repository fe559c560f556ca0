"""Computes prompts for decode workers to read.

A call's tokens wait for blocks, are computed in chunks, and stay pinned until the call ends.
Each chunk's finished blocks are announced while the next is computed. See prefill.proto.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from splitserve.engine.sequence import Sequence, State
from splitserve.errors import InvalidRequestError
from splitserve.rpc.server import CallerGoneError, Server, send
from splitserve.rpc.signature import first_difference
from splitserve.rpc.validation import check_token_ids
from splitserve.telemetry.logs import log_request
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest, Source
from splitserve.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from splitserve.worker.replica import Replica

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[HandoffRequest, HandoffReply]


def add_prefill_service(replica: Replica, server: Server) -> None:
    add_PrefillServicer_to_server(PrefillService(replica), server.grpc)


class PrefillService(PrefillServicer):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._engine = replica.engine
        self._block_size = replica.info.block_size
        self._sources = [
            Source(
                name=source.peer.name,
                endpoint=source.peer.endpoint,
                first_layer=source.layers.start,
                layer_count=len(source.layers),
                window_offset=source.window_offset,
            )
            for source in replica.executor.sources
        ]

    async def Handoff(  # type: ignore[override]
        self, request_iterator: AsyncIterator[HandoffRequest], context: Context
    ) -> None:
        request = (await anext(request_iterator, HandoffRequest())).open
        await self._check(request, context)
        tokens = list(request.tokens)
        hashes = self._replica.hashes(request.cache_salt)
        hashes.of(tokens + [request.next_token] * self._replica.info.hash_lookahead)
        sequence = Sequence(tokens, hashes, None, len(tokens), successor=request.next_token)
        with suppress(CallerGoneError), self._engine.running(sequence):
            await self._engine.until(sequence, lambda: sequence.blocks)
            accepted = HandoffReply.Accepted(
                cached_tokens=sequence.cached_tokens or 0,
                sources=self._sources,
            )
            await send(context, HandoffReply(accepted=accepted))
            await self._announce(sequence, request.first_token // self._block_size, context)
            done = await anext(request_iterator, None)
            if done is None:
                return
            self._replica.transport = done.done.transport
            self._replica.counters.handoffs += 1
            await send(context, HandoffReply(released=HandoffReply.Released()))
            log_request(
                log,
                request.request_id,
                event="handoff",
                worker=self._replica.info.worker_id,
                tokens=len(tokens),
                cached_tokens=accepted.cached_tokens,
            )

    async def _check(self, request: HandoffRequest.Open, context: Context) -> None:
        info = self._replica.info
        await self._replica.check_identity(request.worker_id, context)
        if difference := first_difference(info.signature, request.signature):
            message = f"The decode and prefill workers differ in {difference}."
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
        try:
            self._replica.check_fits(request.tokens, 0)
            check_token_ids([request.next_token], info.vocab_size, "next_token")
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _announce(self, sequence: Sequence, first: int, context: Context) -> None:
        def finished() -> int:
            is_whole = sequence.state is State.PINNED
            return len(sequence.blocks) if is_whole else sequence.computed // self._block_size

        async def describe(index: int, blocks: list[int], is_window: bool) -> HandoffReply.Blocks:
            checksums = await self._replica.executor.checksums(blocks, is_window)
            return HandoffReply.Blocks(
                first_token=index * self._block_size, block_ids=blocks, checksums=checksums
            )

        announced = first
        while announced < len(sequence.blocks):
            await self._engine.until(sequence, lambda: finished() > announced)  # noqa: B023
            news = await describe(announced, sequence.blocks[announced : finished()], False)
            await send(context, HandoffReply(blocks=news))
            announced += len(news.block_ids)
        if sequence.window:
            news = await describe(*sequence.window.since(first), True)
            await send(context, HandoffReply(window=news))
