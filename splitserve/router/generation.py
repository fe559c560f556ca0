"""Runs one request: a decode call for each of its answers, merged into one stream of replies.

The first answer starts alone, and the others join it once the prompt is cached. The tokens so far
are all that an answer needs, so when its worker is lost it goes on elsewhere.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

import grpc

from splitserve.config import Timeouts
from splitserve.engine.messages import precedence_to_message
from splitserve.kvcache.blocks import count_down
from splitserve.router import hits
from splitserve.router.answer import Answer
from splitserve.router.failover import MAX_LOSSES, Failover, Refusers
from splitserve.router.metrics import Metrics
from splitserve.router.placement import Placement, Placer
from splitserve.router.request import Job
from splitserve.router.store import Member
from splitserve.rpc.calls import CallError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import run_together
from splitserve.rpc.multiplex import MultiplexedCall, SharedPart
from splitserve.telemetry.spans import TraceParent, metadata_of
from splitserve.telemetry.traces import NO_TRACES, Tracer
from splitserve.v1.common_pb2 import Trace
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, PrefillOffer
from splitserve.v1.router_pb2 import GenerateReply, Usage

# A worker's report of new blocks takes up to this long, by way of another router and Redis.
_REPORT_SECONDS = 0.3
# The answers' seeds are this far apart, so that answer 1 of seed 0 is not answer 0 of seed 1.
_SEED_STEP = 0x9E3779B97F4A7C15
# After a decode call ends with one of these, its answer may go on elsewhere.
_RETRYABLE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class Generation:
    def __init__(
        self,
        job: Job,
        *,
        placer: Placer,
        channels: ChannelPool,
        metrics: Metrics,
        timeouts: Timeouts,
        send: Callable[[GenerateReply], Awaitable[None]],
        tracer: Tracer = NO_TRACES,
        trace_parent: TraceParent | None = None,
    ) -> None:
        self._answers = [Answer(job, index) for index in range(job.answers)]
        self._unfinished = sum(1 for answer in self._answers if not answer.is_finished)
        self.usage = Usage(
            prompt_tokens=len(job.prompt),
            completion_tokens=sum(len(answer.tokens) for answer in self._answers),
            cached_tokens=job.resume.cached_tokens,
        )
        self.trace = Trace(failovers=job.resume.failovers)
        # This is set at the first token.
        self.has_begun = asyncio.Event()
        self._job = job
        self._shared = _shared_part(job)
        self._placer = placer
        self._store = placer.store
        self._failover = Failover(job, placer, timeouts)
        self._channels = channels
        self._metrics = metrics
        self._send = send
        self._tracer = tracer
        self._trace_parent = trace_parent
        self._first_token_at = 0.0
        self._last_token_at: dict[int, float] = {}
        # A call takes one write at a time.
        self._sending = asyncio.Lock()

    @property
    def open_answers(self) -> int:
        return self._unfinished

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    async def run(self) -> None:
        first, *others = [answer for answer in self._answers if not answer.is_finished]
        await run_together(self._run_answer(first), *map(self._run_beside_the_first, others))

    async def _run_beside_the_first(self, answer: Answer) -> None:
        # From the first token on, the prompt is in that worker's prefix cache.
        await self.has_begun.wait()
        await self._run_answer(answer, self._failover.place_beside_the_others())

    async def _run_answer(self, answer: Answer, placement: Placement | None = None) -> None:
        """Runs an answer to its end, on as many workers as that takes."""
        refusers: Refusers = {}
        setbacks = 0
        is_retry = False
        while setbacks < MAX_LOSSES:
            if placement is None:
                placement = await self._failover.place(answer.tokens, refusers, is_retry)
            member = placement.decode
            role_switches = member.role_switches
            known_tokens = len(answer.tokens)
            began_at = time.monotonic()
            with placement:
                code = await self._call_decode(answer, placement)
            if code == grpc.StatusCode.OK:
                self._placer.note_answer(len(answer.tokens))
                return
            placement = None
            is_retry = True
            self.trace.failovers += 1
            facts = {"worker": member.id.worker}
            self._tracer.record("failover", self._trace_parent, began_at, facts, error=code.name)
            is_sent_away = code == grpc.StatusCode.RESOURCE_EXHAUSTED
            # A long answer may outlast any number of drains and switches.
            if not (is_sent_away and len(answer.tokens) > known_tokens):
                setbacks += 1
            if is_sent_away:
                refusers[member] = role_switches
                # A worker that is leaving lends the answer's blocks to the next.
                self._note_answers_blocks(answer, member)
            else:
                self._failover.note_loss(member.id.worker)
                if await self._failover.should_give_up():
                    break
        raise CallError(
            grpc.StatusCode.ABORTED,
            f"{len(self._failover.lost_workers)} decode workers were lost while serving this "
            f"request, the last {member.id.worker}. It may be the cause, so it is not tried again.",
        )

    async def _call_decode(self, answer: Answer, placement: Placement) -> grpc.StatusCode:
        """Returns OK if the answer has finished, or else the reason to go on elsewhere."""
        member = placement.decode
        request = self._decode_request(answer, placement)
        shared = None
        if self._job.answers > 1 and member.info.takes_shared_parts:
            shared = self._shared
        else:
            request.MergeFromString(self._shared.data)
        metadata = metadata_of(self._trace_parent)
        with self._channels.call(
            member.info.address, request, DecodeReply, metadata=metadata, shared=shared
        ) as call:
            try:
                with member.calls.holding(call):
                    await self._relay(call, answer, placement)
            except grpc.aio.AioRpcError as error:
                if error.code() in _RETRYABLE:
                    return error.code()
                # Only decode can try a grammar out, so it may still find the request invalid.
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise CallError(error.code(), error.details() or "") from None
                message = f"{member.id.worker} failed: {error.details()}"
                raise CallError(grpc.StatusCode.INTERNAL, message) from None
        return grpc.StatusCode.OK

    async def _relay(
        self, call: MultiplexedCall[DecodeReply], answer: Answer, placement: Placement
    ) -> None:
        async for decoded in call:
            reply = answer.take(decoded)
            self._measure_tokens(answer, len(reply.token_ids))
            if self._job.echoes and not self.has_begun.is_set():
                reply.echo.CopyFrom(await asyncio.to_thread(answer.echo, decoded.prompt_scores))
            # Decode does not know of stop strings, and would go on.
            if reply.finish_reason and not decoded.finish_reason:
                call.cancel()
            if reply.finish_reason:
                self._note_answers_blocks(answer, placement.decode)
            await self._pass_on(reply, decoded, placement)
            if reply.finish_reason:
                return
        raise CallError(grpc.StatusCode.INTERNAL, "The decode worker ended the answer early.")

    def _measure_tokens(self, answer: Answer, tokens: int) -> None:
        """Tokens that come in one reply share the time since the last reply equally."""
        now = time.monotonic()
        previous = self._last_token_at.get(answer.index)
        self._last_token_at[answer.index] = now
        self._metrics.generation_tokens.inc(tokens)
        if previous is not None:
            for _ in range(tokens):
                self._metrics.inter_token_latency.observe((now - previous) / tokens)

    def _decode_request(self, answer: Answer, placement: Placement) -> DecodeRequest:
        """The fields that are this answer's own."""
        job = self._job
        decode = placement.decode.info
        is_echo_due = job.echoes and not self.has_begun.is_set()
        request = DecodeRequest(
            request_id=job.id,
            worker_id=decode.worker_id,
            resumed_tokens=answer.tokens,
            scores_prompt=is_echo_due and job.prompt_logprobs is not None,
            precedence=precedence_to_message(job.precedence),
            lender=placement.decode_lender,
        )
        room = decode.max_model_len - len(job.prompt)
        request.sampling.max_tokens = min(job.sampling.max_tokens, room)
        request.sampling.seed = (job.sampling.seed + answer.index * _SEED_STEP) % 2**64
        if placement.prefill:
            prefill = placement.prefill.info
            offer = PrefillOffer(
                worker_id=prefill.worker_id,
                address=prefill.address,
                lender=placement.prefill_lender,
            )
            request.prefill.CopyFrom(offer)
        return request

    async def _pass_on(
        self, reply: GenerateReply, decoded: DecodeReply, placement: Placement
    ) -> None:
        self._failover.note_token()
        # Only the first reply of a decode call has a trace.
        if decoded.HasField("trace"):
            self._note_prompt_done(placement, decoded.trace)
        async with self._sending:
            if not self.has_begun.is_set():
                self._note_first_token(decoded)
                reply.model = self._job.model.name
                reply.fingerprint = self._job.model.weights.fingerprint
                reply.prompt_tokens = self.usage.prompt_tokens
                reply.cached_tokens = self.usage.cached_tokens
            self.usage.completion_tokens += len(reply.token_ids)
            if reply.finish_reason:
                self._unfinished -= 1
            if self.is_complete:
                self._add_totals(reply)
            await self._send(reply)

    def _note_prompt_done(self, placement: Placement, trace: Trace) -> None:
        _assume_until_reported(placement.decode, placement.demand.hashes)
        if placement.prefill and trace.prefill_worker:
            _assume_until_reported(placement.prefill, placement.demand.hashes)
        placement.prompt_done()
        self.trace.decode_worker = trace.decode_worker

    def _note_answers_blocks(self, answer: Answer, member: Member) -> None:
        _assume_until_reported(member, self._job.hashes_added_by(answer.tokens))

    def _note_first_token(self, decoded: DecodeReply) -> None:
        self._first_token_at = time.monotonic()
        self.trace.MergeFrom(decoded.trace)
        # The router that began a resumed request has counted its prompt.
        if not self._job.is_resumed:
            self.usage.cached_tokens = decoded.cached_tokens
            counts = hits.counts_of(
                self.usage.prompt_tokens, decoded.cached_tokens, self.trace.hits
            )
            self.trace.hits.CopyFrom(hits.describe(counts).hits)
            self._store.count_hits(counts)
            self._metrics.count_prompt(self.usage, self.trace.hits)
        self.has_begun.set()

    def _add_totals(self, last_reply: GenerateReply) -> None:
        self.trace.timings_ms.decode += (time.monotonic() - self._first_token_at) * 1000
        self.usage.reasoning_tokens = sum(answer.reasoning_tokens for answer in self._answers)
        last_reply.usage.CopyFrom(self.usage)
        last_reply.trace.CopyFrom(self.trace)


def _assume_until_reported(member: Member, hashes: Sequence[bytes]) -> None:
    """A client's next request can come sooner than the worker's report of these blocks."""
    if hashes:
        finished = member.index.finished
        finished.update(hashes)
        asyncio.get_running_loop().call_later(_REPORT_SECONDS, count_down, finished, hashes)


def _shared_part(job: Job) -> SharedPart:
    fields = DecodeRequest(
        prompt=job.prompt, cache_salt=job.cache_salt, sampling=job.sampling, guidance=job.guidance
    )
    fields.sampling.ClearField("seed")
    fields.sampling.ClearField("max_tokens")
    return SharedPart(fields)
