"""Generates tokens.

A request waits for blocks and takes what the prefix cache has. If enough is left and the router
offered a prefill worker, that fills the rest; otherwise, and after any failure, it is computed
here. The last prompt token always runs here, so the first new token is no special case.
"""

import asyncio
import logging
import time
from contextlib import suppress
from urllib.parse import quote

import grpc

from splitserve.decode.guide import AnswerGuide, Vocabulary
from splitserve.engine.sampling_params import SamplingParams, Token
from splitserve.engine.sequence import Finish, Sequence, State
from splitserve.errors import InvalidRequestError
from splitserve.kvtransfer.reader import HandoffReader, Receipt
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.multiplex import MultiplexService
from splitserve.rpc.server import CallerGoneError, Server, send
from splitserve.rpc.validation import check_range, check_sampling, check_token_ids
from splitserve.telemetry.logs import log_request
from splitserve.v1 import common_pb2, decode_pb2
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest
from splitserve.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from splitserve.v1.multiplex_pb2_grpc import add_MultiplexServicer_to_server
from splitserve.worker.replica import Replica

log = logging.getLogger(__name__)

_FINISH_REASONS = {
    Finish.STOP: common_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: common_pb2.FINISH_REASON_LENGTH,
}
_FAILURES = {
    Finish.NOT_A_NUMBER: (grpc.StatusCode.INTERNAL, "The model's logits were NaN."),
    Finish.NO_ROOM: (
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        "The cache blocks that this request needs are held by a transfer from a frozen worker.",
    ),
}


def add_decode_service(replica: Replica, server: Server, local_prefill_tokens: int) -> None:
    service = DecodeService(replica, local_prefill_tokens)
    add_DecodeServicer_to_server(service, server.grpc)
    add_MultiplexServicer_to_server(MultiplexService(service.Decode, DecodeRequest), server.grpc)


class DecodeService(DecodeServicer):
    def __init__(self, replica: Replica, local_prefill_tokens: int) -> None:
        self._replica = replica
        self._engine = replica.engine
        self._local_prefill_tokens = local_prefill_tokens
        self._vocabulary = Vocabulary(replica.text, replica.info.vocab_size)
        self._handoffs = HandoffReader(replica)

    async def Decode(  # type: ignore[override]
        self, request: DecodeRequest, context: grpc.aio.ServicerContext[DecodeRequest, DecodeReply]
    ) -> None:
        await self._replica.check_identity(request.worker_id, context)
        try:
            sequence = self._sequence(request)
            if request.HasField("guidance"):
                sequence.guide = await asyncio.to_thread(
                    AnswerGuide, self._vocabulary, request.guidance
                )
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        with suppress(CallerGoneError), self._engine.running(sequence):
            reply = await self._start(sequence, request)
            while True:
                if sequence.guide and sequence.guide.failure:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, sequence.guide.failure)
                if sequence.finish in _FAILURES:
                    await context.abort(*_FAILURES[sequence.finish])
                tokens, sequence.unsent, finish = sequence.unsent, [], sequence.finish
                _add_tokens(reply, tokens)
                if finish:
                    reply.finish_reason = _FINISH_REASONS[finish]
                await send(context, reply)
                if finish:
                    return
                reply = DecodeReply()
                await self._has_news(sequence)

    def _sequence(self, request: DecodeRequest) -> Sequence:
        info = self._replica.info
        check_sampling(request.sampling, info.vocab_size)
        self._replica.check_fits(request.prompt, request.sampling.max_tokens)
        check_token_ids(request.resumed_tokens, info.vocab_size, "resumed_tokens")
        check_range(
            "resumed_tokens", len(request.resumed_tokens), 0, request.sampling.max_tokens - 1
        )
        hands_off = request.HasField("prefill") and not request.scores_prompt
        return Sequence(
            [*request.prompt, *request.resumed_tokens],
            self._replica.hashes(request.cache_salt),
            _sampling(request.sampling),
            len(request.prompt),
            self._local_prefill_tokens if hands_off else None,
            prompt_scores=[] if request.scores_prompt else None,
        )

    async def _has_news(self, sequence: Sequence) -> None:
        await self._engine.until(sequence, lambda: sequence.unsent or sequence.finish)

    async def _start(self, sequence: Sequence, request: DecodeRequest) -> DecodeReply:
        """Brings the sequence to its first token, and says how it got there."""
        arrived_at = time.monotonic()
        await self._engine.until(
            sequence, lambda: sequence.blocks or sequence.finish or sequence.unsent
        )
        started_at = time.monotonic()
        reply = DecodeReply(cached_tokens=sequence.cached_tokens or 0)
        trace, timings = reply.trace, reply.trace.timings_ms
        trace.decode_worker = self._replica.info.worker_id
        receipt = None
        if sequence.state is State.RECEIVING:
            lacking = len(sequence.tokens) - 1 - sequence.computed
            receipt = await self._receive(sequence, request)
        received_at = time.monotonic()
        await self._has_news(sequence)
        if receipt:
            started_at = receipt.accepted_at
            # What prefill recomputed is no hit, even if this worker had it.
            reply.cached_tokens = receipt.cached_tokens
            trace.prefill_worker = request.prefill.worker_id
            trace.transferred_tokens = lacking
            trace.transport = self._replica.transport
            timings.transfer = (received_at - receipt.computed_at) * 1000
            timings.decode = (time.monotonic() - received_at) * 1000
        timings.queue = (started_at - arrived_at) * 1000
        timings.prefill = (
            (receipt.computed_at if receipt else time.monotonic()) - started_at
        ) * 1000
        reply.prompt_scores.extend(map(_scores, sequence.prompt_scores or ()))
        log_request(
            log,
            request.request_id,
            event="first_token",
            worker=trace.decode_worker,
            transferred_tokens=trace.transferred_tokens,
        )
        return reply

    async def _receive(self, sequence: Sequence, request: DecodeRequest) -> Receipt | None:
        receipt = None
        try:
            receipt = await self._handoffs.fill(sequence, request)
        except TransferError as error:
            log.warning(
                "Request %s is computed here, as its hand-off from %s failed: %s",
                quote(request.request_id),
                request.prefill.worker_id,
                error,
            )
            self._replica.counters.failed_handoffs += 1
            self._engine.scheduler.requeue(sequence)
        else:
            self._replica.counters.handoffs += 1
            self._engine.scheduler.received(sequence, len(sequence.tokens) - 1)
        self._engine.wake()
        return receipt


def _sampling(message: decode_pb2.Sampling) -> SamplingParams:
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    fields["stop_tokens"] = frozenset(message.stop_tokens)
    fields["logit_bias"] = dict(message.logit_bias)
    fields["logprobs"] = message.logprobs if message.HasField("logprobs") else None
    return SamplingParams(**fields)


def _add_tokens(reply: DecodeReply, tokens: list[Token]) -> None:
    for token in tokens:
        reply.tokens.append(token.id)
        if token.logprob is not None:
            reply.scores.append(_scores(token))


def _scores(token: Token) -> decode_pb2.Scores:
    return decode_pb2.Scores(
        logprob=token.logprob or 0,
        top_tokens=[other for other, _ in token.alternatives],
        top_logprobs=[logprob for _, logprob in token.alternatives],
    )
