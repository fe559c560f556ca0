"""Runs one request: a decode call for each of its answers, merged into one stream of replies.

The tokens so far are all that an answer needs, so when its worker is lost it goes on elsewhere.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

import grpc

from splitserve.lifecycle import run_together
from splitserve.router.answer import Answer
from splitserve.router.placement import Placement, Placer
from splitserve.router.request import Job
from splitserve.router.store import Booking, Member
from splitserve.rpc import CallError, ChannelPool
from splitserve.v1.common_pb2 import Trace
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, PrefillOffer
from splitserve.v1.decode_pb2_grpc import DecodeStub
from splitserve.v1.router_pb2 import GenerateReply, Usage

# A request may itself be what kills its workers, so it is not offered to them all.
MOST_LOSSES_WITHOUT_A_TOKEN = 3
MOST_LOSSES = 10
SPARE_WAIT_SECONDS = 20  # long enough for `up` to restart a small worker

_REPORT_SECONDS = 0.3  # by way of another router and Redis
_SEED_STEP = 0x9E3779B97F4A7C15  # so that answer 1 of seed 0 is not answer 0 of seed 1
_Code = grpc.StatusCode


class Generation:
    def __init__(
        self,
        job: Job,
        placer: Placer,
        channels: ChannelPool,
        send: Callable[[GenerateReply], Awaitable[None]],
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
        self._send = send
        self._first_decode: Member | None = None
        self._first_token_at = 0.0
        self._sending = asyncio.Lock()  # a call takes one write at a time

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    async def run(self) -> None:
        first, *others = (answer for answer in self._answers if not answer.is_finished)
        await run_together(self._finish(first), *map(self._finish_beside_the_first, others))

    async def _finish_beside_the_first(self, answer: Answer) -> None:
        await self.has_begun.wait()  # from then on the prompt is in that worker's prefix cache
        assert self._first_decode
        await self._finish(answer, Placement(self._placer.store, self._first_decode))

    async def _finish(self, answer: Answer, placement: Placement | None = None) -> None:
        refusers: list[Member] = []
        losses = fruitless = 0
        while True:
            placement = placement or await self._place(answer, refusers, is_retry=losses > 0)
            worker, had = placement.decode, len(answer.tokens)
            try:
                with placement:
                    return await self._stream(answer, placement)
            except grpc.aio.AioRpcError as error:
                if error.code() == _Code.RESOURCE_EXHAUSTED:
                    refusers.append(worker)
                elif error.code() in (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.NOT_FOUND):
                    worker.is_healthy = False  # until it next answers a probe
                else:
                    message = f"{worker.info.worker_id} failed: {error.details()}"
                    raise CallError(_Code.INTERNAL, message) from None
            placement, losses = None, losses + 1
            fruitless = 1 if len(answer.tokens) > had else fruitless + 1
            self.trace.failovers += 1
            if fruitless >= MOST_LOSSES_WITHOUT_A_TOKEN or losses >= MOST_LOSSES:
                raise CallError(
                    _Code.ABORTED,
                    f"{losses} decode workers were lost while serving this request, the last "
                    f"{worker.info.worker_id}. It may be the cause, so it is not tried again.",
                )

    async def _place(self, answer: Answer, refusers: list[Member], is_retry: bool) -> Placement:
        job, made = self._job, len(answer.tokens)
        patience = SPARE_WAIT_SECONDS if is_retry or job.is_resumed else 0
        deadline = time.monotonic() + patience
        length, room = len(job.prompt) + made, max(1, job.least_room - made)
        while not (placement := self._placer.place(job.hashes, length, room, refusers)):
            if time.monotonic() >= deadline:
                lost = (
                    "The decode worker was lost, and no other" if is_retry else "No decode worker"
                )
                raise CallError(_Code.UNAVAILABLE, f"{lost} that fits this request is ready.")
            await asyncio.sleep(0.05)
        return placement

    async def _stream(self, answer: Answer, placement: Placement) -> None:
        with self._channels.use(placement.decode.info.address) as channel:
            call = DecodeStub(channel).Decode(self._request(answer, placement))
            try:
                async for news in call:
                    reply = answer.take(news)
                    if reply.finish_reason:
                        call.cancel()  # after a stop string, decode does not know that it is over
                    await self._pass_on(reply, news, placement)
                    if reply.finish_reason:
                        return
            finally:
                call.cancel()
        raise CallError(_Code.INTERNAL, "The decode worker ended the answer early.")

    def _request(self, answer: Answer, placement: Placement) -> DecodeRequest:
        job, decode, prefill = self._job, placement.decode.info, placement.prefill
        request = DecodeRequest(
            request_id=job.id,
            worker_id=decode.worker_id,
            prompt=job.prompt,
            resumed_tokens=answer.tokens,
            cache_salt=job.cache_salt,
            sampling=job.sampling,
        )
        room = decode.max_model_len - len(job.prompt)
        request.sampling.max_tokens = min(job.sampling.max_tokens, room)
        request.sampling.seed = (job.sampling.seed + answer.index * _SEED_STEP) % 2**64
        if prefill:
            offer = PrefillOffer(worker_id=prefill.info.worker_id, address=prefill.info.address)
            request.prefill.CopyFrom(offer)
        return request

    async def _pass_on(self, reply: GenerateReply, news: DecodeReply, placement: Placement) -> None:
        if news.HasField("trace"):
            self._expect_until_reported(placement, news.trace)
            placement.prompt_done()
            self.trace.decode_worker = news.trace.decode_worker
        async with self._sending:
            if not self.has_begun.is_set():
                self._note_first_token(news, placement)
                reply.model, reply.cached_tokens = self._job.model.name, self.usage.cached_tokens
            self.usage.completion_tokens += len(reply.token_ids)
            self._unfinished -= bool(reply.finish_reason)
            if self.is_complete:
                self.trace.timings_ms.decode += (time.monotonic() - self._first_token_at) * 1000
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

    def _note_first_token(self, news: DecodeReply, placement: Placement) -> None:
        self._first_token_at, self._first_decode = time.monotonic(), placement.decode
        self.trace.MergeFrom(news.trace)
        if not self._job.is_resumed:  # or the router that began it has counted it
            self.usage.cached_tokens = news.cached_tokens
            self._placer.store.count_hits(self.usage.prompt_tokens, news.cached_tokens)
        self.has_begun.set()
