"""The decode service: generates tokens.

The life of a call:

1. Its prompt joins the engine as a sequence, waits for blocks, and takes what the prefix cache has.
2. Its tiers, a hand-off or a pull from another worker fill what they can (`kvtransfer.filler`). The
   engine computes the rest here.
3. The last prompt token always runs here, so the first new token is no special case.
4. Each step's tokens are sent until the sequence finishes or the caller leaves.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import grpc

from splitserve.decode.guide import AnswerGuide, Vocabulary
from splitserve.decode.messages import add_tokens, scores_of
from splitserve.decode.shared_fields import SharedFields
from splitserve.decode.token_filter import TokenFilter
from splitserve.engine.engine import Engine
from splitserve.engine.messages import precedence_from_message
from splitserve.engine.sequence import FinishReason, Sequence
from splitserve.errors import InvalidRequestError
from splitserve.kvtransfer.filler import Filler, Fills
from splitserve.rpc.multiplex import derive_from_shared
from splitserve.rpc.offload import offload
from splitserve.rpc.server import CallerGoneError, send
from splitserve.rpc.validation import check_identity, check_range, check_room, check_token_ids
from splitserve.telemetry.logs import log_request
from splitserve.telemetry.spans import Attributes, TraceParent
from splitserve.telemetry.traces import Tracer
from splitserve.text.files import TextFiles
from splitserve.v1 import common_pb2
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest
from splitserve.v1.decode_pb2_grpc import DecodeServicer
from splitserve.v1.registry_pb2 import ROLE_DECODE, ReplicaInfo

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[DecodeRequest, DecodeReply]

# Tokens pile up while a client reads nothing. Every service handles a reply in one go.
_MAX_REPLY_TOKENS = 32
_FINISH_REASONS = {
    FinishReason.STOP: common_pb2.FINISH_REASON_STOP,
    FinishReason.LENGTH: common_pb2.FINISH_REASON_LENGTH,
}
_FAILURES = {
    FinishReason.NOT_A_NUMBER: (grpc.StatusCode.INTERNAL, "The model's logits were NaN."),
    FinishReason.NO_ROOM: (
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        "The cache blocks that this request needs are held by a transfer from a frozen worker.",
    ),
    FinishReason.DISMISSED: (
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        "This worker has stopped decoding.",
    ),
}


class DecodeService(DecodeServicer):
    def __init__(
        self,
        info: ReplicaInfo,
        engine: Engine,
        filler: Filler,
        text: TextFiles,
        local_prefill_tokens: int | None,
        tracer: Tracer,
    ) -> None:
        self._info = info
        self._engine = engine
        self._filler = filler
        self._tracer = tracer
        self._vocabulary = Vocabulary(text, info.vocab_size)
        if local_prefill_tokens is None:
            # The router chooses, but less than a block is never worth a hand-off.
            local_prefill_tokens = info.block_size
        self._local_prefill_tokens = local_prefill_tokens
        self._read_shared = partial(SharedFields.read, info, engine.new_hashes)

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        await check_identity(self._info, request.worker_id, context)
        if self._info.role != ROLE_DECODE:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "This is a prefill worker.")
        try:
            shared = await derive_from_shared(request, context, self._read_shared)
            sequence = await self._new_sequence(request, shared)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        fills = Fills(
            sequence, request.request_id, request.lender, request.prefill, shared.cache_salt
        )
        fills.trace_parent = TraceParent.of_call(context)
        # Scores need the prompt's logits, which no fill brings.
        if not request.scores_prompt:
            self._filler.make_offers(fills, self._local_prefill_tokens)
        began_at = time.monotonic()
        known_tokens = len(sequence.tokens)
        try:
            with suppress(CallerGoneError), self._engine.running(sequence):
                await self._send_tokens(sequence, await self._reach_first_token(fills), context)
        finally:
            new_tokens = len(sequence.tokens) - known_tokens
            facts: Attributes = {"worker": self._info.worker_id, "tokens": new_tokens}
            self._tracer.record("decode", fills.trace_parent, began_at, facts)

    async def _send_tokens(self, sequence: Sequence, reply: DecodeReply, context: Context) -> None:
        while True:
            await _abort_if_failed(sequence, context)
            finish_reason = sequence.finish_reason
            tokens = sequence.take_output()
            while len(tokens) > _MAX_REPLY_TOKENS:
                add_tokens(reply, tokens[:_MAX_REPLY_TOKENS])
                del tokens[:_MAX_REPLY_TOKENS]
                await send(context, reply)
                reply = DecodeReply()
            add_tokens(reply, tokens)
            if finish_reason:
                reply.finish_reason = _FINISH_REASONS[finish_reason]
            await send(context, reply)
            if finish_reason:
                return
            reply = DecodeReply()
            await self._wait_for_output(sequence)

    def _checked_sequence(self, request: DecodeRequest, shared: SharedFields) -> Sequence:
        max_tokens = request.sampling.max_tokens
        check_range("max_tokens", max_tokens, 1, 2**31)
        check_range("min_tokens", shared.sampling.min_tokens, 0, max_tokens)
        check_room(self._info, shared.prompt, max_tokens)
        check_range("resumed_tokens", len(request.resumed_tokens), 0, max_tokens - 1)
        check_token_ids(request.resumed_tokens, self._info.vocab_size, "resumed_tokens")
        return Sequence(
            tokens=[*shared.prompt, *request.resumed_tokens],
            hashes=shared.hashes.fork(),
            sampling=replace(shared.sampling, seed=request.sampling.seed, max_tokens=max_tokens),
            prompt_length=len(shared.prompt),
            precedence=precedence_from_message(request.precedence),
        )

    async def _new_sequence(self, request: DecodeRequest, shared: SharedFields) -> Sequence:
        length = len(shared.prompt) + len(request.resumed_tokens)
        sequence = await offload(length, partial(self._checked_sequence, request, shared))
        if request.scores_prompt:
            sequence.prompt_scores = []
        guidance = shared.guidance
        if guidance.grammar or guidance.HasField("thinking_budget"):
            sequence.guide = await asyncio.to_thread(AnswerGuide, self._vocabulary, guidance)
        if shared.token_rules:
            sequence.guide = TokenFilter(shared.token_rules, sequence.guide)
        return sequence

    async def _wait_for_output(self, sequence: Sequence) -> None:
        await self._engine.until(
            sequence, lambda: sequence.output or sequence.finish_reason or sequence.guide_error
        )

    async def _reach_first_token(self, fills: Fills) -> DecodeReply:
        """Brings a sequence to its first token. The reply says how it got there."""
        sequence = fills.sequence
        arrived_at = time.monotonic()
        await self._filler.fill(fills)
        received_at = time.monotonic()
        await self._wait_for_output(sequence)
        first_token_at = time.monotonic()

        reply = DecodeReply(cached_tokens=fills.cached_tokens)
        if sequence.prompt_scores:
            await asyncio.to_thread(
                reply.prompt_scores.extend, map(scores_of, sequence.prompt_scores)
            )
        trace = reply.trace
        trace.decode_worker = self._info.worker_id
        trace.hits.CopyFrom(fills.hits)
        if receipt := fills.handoff:
            trace.prefill_worker = fills.prefill.worker_id
            trace.transferred_tokens = receipt.transferred_tokens
            trace.transport = receipt.transport
            trace.timings_ms.queue = 1000 * (receipt.accepted_at - arrived_at)
            trace.timings_ms.prefill = 1000 * (receipt.computed_at - receipt.accepted_at)
            trace.timings_ms.transfer = 1000 * (received_at - receipt.computed_at)
            trace.timings_ms.decode = 1000 * (first_token_at - received_at)
            facts: Attributes = {
                "worker": self._info.worker_id,
                "tokens": receipt.transferred_tokens,
                "transport": receipt.transport,
            }
            self._tracer.record(
                "transfer", fills.trace_parent, receipt.computed_at, facts, ended_at=received_at
            )
        else:
            trace.timings_ms.queue = 1000 * (fills.admitted_at - arrived_at)
            trace.timings_ms.prefill = 1000 * (first_token_at - fills.admitted_at)
            facts = fills.describe(self._info)
            self._tracer.record(
                "prefill", fills.trace_parent, fills.admitted_at, facts, ended_at=first_token_at
            )
        log_request(
            log,
            fills.request_id,
            event="first_token",
            worker=trace.decode_worker,
            transferred_tokens=trace.transferred_tokens,
        )
        return reply


async def _abort_if_failed(sequence: Sequence, context: Context) -> None:
    error = sequence.guide_error
    if isinstance(error, InvalidRequestError):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    if error:
        log.error("An answer's grammar failed: %r", error)
        await context.abort(grpc.StatusCode.INTERNAL, f"The grammar failed: {error!r}")
    if sequence.finish_reason in _FAILURES:
        await context.abort(*_FAILURES[sequence.finish_reason])
