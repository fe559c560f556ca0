"""Runs one request: a decode call for each of its answers, merged into one stream of replies."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from splitserve.lifecycle import run_together
from splitserve.router.answer import Answer
from splitserve.router.placement import Placement, UnavailableError
from splitserve.router.request import Job
from splitserve.rpc import ChannelPool
from splitserve.v1.common_pb2 import Trace
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, PrefillOffer
from splitserve.v1.decode_pb2_grpc import DecodeStub
from splitserve.v1.router_pb2 import GenerateReply, Usage

_SEED_STEP = 0x9E3779B97F4A7C15  # so that answer 1 of seed 0 is not answer 0 of seed 1


class Generation:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        channels: ChannelPool,
        send: Callable[[GenerateReply], Awaitable[None]],
    ) -> None:
        self.usage = Usage(prompt_tokens=len(job.prompt))
        self.trace = Trace()
        self._job = job
        self._placement = placement
        self._channels = channels
        self._send = send
        self._unfinished = job.answers
        self._prompt_done = asyncio.Event()
        self._first_token_at = 0.0
        self._sending = asyncio.Lock()  # a call takes one write at a time

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    async def run(self) -> None:
        await run_together(*map(self._answer, range(self._job.answers)))

    async def _answer(self, index: int) -> None:
        if index:
            await self._prompt_done.wait()  # from then on the prompt is in decode's prefix cache
        answer = Answer(self._job, index)
        with self._channels.use(self._placement.decode.info.address) as channel:
            call = DecodeStub(channel).Decode(self._request(index))
            try:
                async for news in call:
                    reply = answer.take(news)
                    if reply.finish_reason:
                        call.cancel()  # after a stop string, decode does not know that it is over
                    await self._pass_on(news, reply)
                    if reply.finish_reason:
                        return
            finally:
                call.cancel()
        raise UnavailableError("The decode worker ended the answer early.")

    def _request(self, index: int) -> DecodeRequest:
        job, prefill = self._job, self._placement.prefill
        request = DecodeRequest(
            request_id=job.id, prompt=job.prompt, cache_salt=job.cache_salt, sampling=job.sampling
        )
        room = self._placement.decode.info.max_model_len - len(job.prompt)
        request.sampling.max_tokens = min(job.sampling.max_tokens, room)
        request.sampling.seed = (job.sampling.seed + index * _SEED_STEP) % 2**64
        if prefill and index == 0:
            offer = PrefillOffer(worker_id=prefill.info.worker_id, address=prefill.info.address)
            request.prefill.CopyFrom(offer)
        return request

    async def _pass_on(self, news: DecodeReply, reply: GenerateReply) -> None:
        async with self._sending:
            if not self._prompt_done.is_set():
                self._note_first_token(news)
                reply.model = self._job.model.name
            self.usage.completion_tokens += len(reply.token_ids)
            self._unfinished -= bool(reply.finish_reason)
            if self.is_complete:
                self.trace.timings_ms.decode += (time.monotonic() - self._first_token_at) * 1000
                reply.usage.CopyFrom(self.usage)
                reply.trace.CopyFrom(self.trace)
            await self._send(reply)

    def _note_first_token(self, news: DecodeReply) -> None:
        self._first_token_at = time.monotonic()
        self.trace.CopyFrom(news.trace)
        self.usage.cached_tokens = news.cached_tokens
        self._placement.prompt_done()
        self._placement.store.count_hits(self.usage.prompt_tokens, news.cached_tokens)
        self._prompt_done.set()
