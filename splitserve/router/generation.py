"""Runs one request: a decode call for each of its answers, merged into one stream of replies.

The tokens so far are all that an answer needs, so when its worker is lost it goes on elsewhere.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator

import grpc

from splitserve.config import Timeouts
from splitserve.router.answer import Answer
from splitserve.router.metrics import Metrics
from splitserve.router.placement import Placement, Placer
from splitserve.router.request import Job
from splitserve.router.store import Booking, Member
from splitserve.rpc.calls import CallError, TurnedAwayError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import run_together
from splitserve.v1.common_pb2 import Trace
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, PrefillOffer
from splitserve.v1.registry_pb2 import ROLE_DECODE
from splitserve.v1.router_pb2 import GenerateReply, Usage

# A request may itself be what kills its workers, so it is not offered to them all.
MOST_LOSSES_WITHOUT_A_TOKEN = 3
MOST_LOSSES = 10

_REPORT_SECONDS = 0.3  # by way of another router and Redis
_SEED_STEP = 0x9E3779B97F4A7C15  # so that answer 1 of seed 0 is not answer 0 of seed 1
_Code = grpc.StatusCode
_MOVABLE = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.NOT_FOUND, _Code.RESOURCE_EXHAUSTED)


class Generation:
    def __init__(
        self,
        job: Job,
        placer: Placer,
        channels: ChannelPool,
        metrics: Metrics,
        send: Callable[[GenerateReply], Awaitable[None]],
        timeouts: Timeouts,
    ) -> None:
        self._answers = [Answer(job, index) for index in range(job.answers)]
        self._unfinished = sum(not answer.is_finished for answer in self._answers)
        self.usage = Usage(
            prompt_tokens=len(job.prompt),
            completion_tokens=sum(len(answer.tokens) for answer in self._answers),
            cached_tokens=job.resume.cached_tokens,
        )
        self.trace = Trace(failovers=job.resume.failovers)
        self.has_begun = asyncio.Event()
        self._job = job
        self._placer = placer
        self._channels = channels
        self._metrics = metrics
        self._send = send
        self._timeouts = timeouts
        self._home: Member | None = None  # the answers stay together, where the prompt is cached
        self._lost: set[str] = set()
        self._lost_since_a_token: set[str] = set()
        self._first_token_at = 0.0
        self._last_token_at: dict[int, float] = {}
        self._sending = asyncio.Lock()  # a call takes one write at a time

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    async def run(self) -> None:
        first, *others = (answer for answer in self._answers if not answer.is_finished)
        await run_together(self._finish(first), *map(self._finish_beside_the_first, others))

    async def _finish_beside_the_first(self, answer: Answer) -> None:
        await self.has_begun.wait()  # from then on the prompt is in that worker's prefix cache
        assert self._home
        await self._finish(answer, Placement(self._placer.store, self._home))

    async def _finish(self, answer: Answer, placement: Placement | None = None) -> None:
        refusers: list[Member] = []
        for attempt in range(MOST_LOSSES):
            placement = placement or await self._place(answer, refusers, is_retry=attempt > 0)
            worker = placement.decode
            with placement:
                code = await self._stream(answer, placement)
            if code == _Code.OK:
                return
            placement = None
            self.trace.failovers += 1
            if code == _Code.RESOURCE_EXHAUSTED:
                refusers.append(worker)
            elif not self._survives_the_loss_of(worker.id.worker):
                break
        raise CallError(
            _Code.ABORTED,
            f"{len(self._lost)} decode workers were lost while serving this request, the last "
            f"{worker.id.worker}. It may be the cause, so it is not tried again.",
        )

    def _survives_the_loss_of(self, worker: str) -> bool:
        for member in self._placer.store.members.values():
            if member.id.worker == worker:  # its replicas fail together
                member.is_healthy = False  # until it next answers a probe
        self._lost.add(worker)
        self._lost_since_a_token.add(worker)
        is_suspect = len(self._lost_since_a_token) >= MOST_LOSSES_WITHOUT_A_TOKEN
        return not is_suspect and len(self._lost) < MOST_LOSSES

    async def _place(self, answer: Answer, refusers: list[Member], is_retry: bool) -> Placement:
        job, made = self._job, len(answer.tokens)
        deadline = time.monotonic() + (
            self._timeouts.spare_worker if is_retry or job.is_resumed else 0
        )
        length, room = len(job.prompt) + made, max(1, job.least_room - made)
        while True:
            for shunned in self._shunned():
                if placement := self._placer.place(job.hashes, length, room, {*shunned, *refusers}):
                    self._home = placement.decode
                    return placement
            if time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            elif is_retry:
                message = (
                    "The decode worker was lost, and no other that fits this request is ready."
                )
                raise CallError(_Code.UNAVAILABLE, message)
            else:
                raise TurnedAwayError("No decode worker that fits this request is ready.")

    def _shunned(self) -> Iterator[list[Member]]:
        """The workers to pass over, from the choosiest list to none."""
        members = self._placer.store.members.values()
        if self._home and self._home.id.worker not in self._lost:
            yield [m for m in members if m.info.role == ROLE_DECODE and m is not self._home]
        if self._lost:
            yield [m for m in members if m.id.worker in self._lost]
        yield []

    async def _stream(self, answer: Answer, placement: Placement) -> grpc.StatusCode:
        """OK, or the reason to go on elsewhere."""
        worker = placement.decode
        request = self._request(answer, placement)
        with self._channels.call(worker.info.address, request, DecodeReply) as call:
            try:
                with worker.calls.holding(call):
                    async for news in call:
                        reply = answer.take(news)
                        self._time(answer, len(reply.token_ids))
                        if self._job.echoes and not self.has_begun.is_set():
                            echo = await asyncio.to_thread(answer.echo, news.prompt_scores)
                            reply.echo.CopyFrom(echo)
                        if reply.finish_reason and not news.finish_reason:
                            call.cancel()  # decode does not know of a stop string
                        await self._pass_on(reply, news, placement)
                        if reply.finish_reason:
                            return _Code.OK
            except grpc.aio.AioRpcError as error:
                if error.code() in _MOVABLE:
                    return error.code()
                if error.code() == _Code.INVALID_ARGUMENT:  # only decode can try a grammar out
                    raise CallError(error.code(), error.details() or "") from None
                message = f"{worker.id.worker} failed: {error.details()}"
                raise CallError(_Code.INTERNAL, message) from None
        raise CallError(_Code.INTERNAL, "The decode worker ended the answer early.")

    def _time(self, answer: Answer, tokens: int) -> None:
        now, before = time.monotonic(), self._last_token_at.get(answer.index)
        self._last_token_at[answer.index] = now
        self._metrics.generated.inc(tokens)
        for _ in range(tokens if before else 0):
            self._metrics.token_gap.observe((now - (before or now)) / tokens)

    def _request(self, answer: Answer, placement: Placement) -> DecodeRequest:
        job, decode, prefill = self._job, placement.decode.info, placement.prefill
        request = DecodeRequest(
            request_id=job.id,
            worker_id=decode.worker_id,
            prompt=job.prompt,
            resumed_tokens=answer.tokens,
            cache_salt=job.cache_salt,
            sampling=job.sampling,
            guidance=job.guidance,
            scores_prompt=job.echoes
            and job.sampling.HasField("logprobs")
            and not self.has_begun.is_set(),
        )
        room = decode.max_model_len - len(job.prompt)
        request.sampling.max_tokens = min(job.sampling.max_tokens, room)
        request.sampling.seed = (job.sampling.seed + answer.index * _SEED_STEP) % 2**64
        if prefill:
            offer = PrefillOffer(worker_id=prefill.info.worker_id, address=prefill.info.address)
            request.prefill.CopyFrom(offer)
        return request

    async def _pass_on(self, reply: GenerateReply, news: DecodeReply, placement: Placement) -> None:
        self._lost_since_a_token.clear()
        if news.HasField("trace"):
            self._expect_until_reported(placement, news.trace)
            placement.prompt_done()
            self.trace.decode_worker = news.trace.decode_worker
        async with self._sending:
            if not self.has_begun.is_set():
                self._note_first_token(news)
                reply.model, reply.cached_tokens = self._job.model.name, self.usage.cached_tokens
            self.usage.completion_tokens += len(reply.token_ids)
            self._unfinished -= bool(reply.finish_reason)
            if self.is_complete:
                self.trace.timings_ms.decode += (time.monotonic() - self._first_token_at) * 1000
                self.usage.reasoning_tokens = sum(a.reasoning_tokens for a in self._answers)
                reply.usage.CopyFrom(self.usage)
                reply.trace.CopyFrom(self.trace)
            await self._send(reply)

    def _expect_until_reported(self, placement: Placement, trace: Trace) -> None:
        """A client's next request can come sooner than the workers' reports of these blocks."""
        store, loop = self._placer.store, asyncio.get_running_loop()
        for member in (placement.decode, trace.prefill_worker and placement.prefill):
            if member:
                store.book(member, Booking(), self._job.hashes)
                loop.call_later(_REPORT_SECONDS, store.unbook, member, Booking(), self._job.hashes)

    def _note_first_token(self, news: DecodeReply) -> None:
        self._first_token_at = time.monotonic()
        self.trace.MergeFrom(news.trace)
        if not self._job.is_resumed:  # or the router that began it has counted it
            self.usage.cached_tokens = news.cached_tokens
            self._placer.store.count_hits(self.usage.prompt_tokens, news.cached_tokens)
            self._metrics.count_prompt(self.usage)
        self.has_begun.set()
