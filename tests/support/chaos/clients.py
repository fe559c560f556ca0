"""Clients that do what the docs ask of them, and no more. They run on the services' event loop."""

import asyncio
import contextlib
import json
from collections import Counter

import aiohttp
import grpc

from splitserve.client import AsyncClient, Error
from splitserve.rpc.messages import to_json
from splitserve.v1.common_pb2 import FINISH_REASON_LENGTH

_RETRY_SECONDS = 0.1
_ROUTER_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class LostError(Exception):
    """A request has ended in an error, although a spare existed for whatever had failed."""


class Clients:
    def __init__(self, harness):
        # This counts the calls that are open, by the router or gateway that has them.
        self.open_calls = Counter()
        # A gateway's end cuts its clients' connections. While this is set, they begin again.
        self.may_lose_gateway = False
        self.http_retries = 0
        self._gateway = harness.gateway
        self._url = f"{harness.url}/v1/completions"
        self._routers = [(router, AsyncClient(router.address)) for router in harness.routers]
        self._http = aiohttp.ClientSession()

    async def close(self):
        await self._http.close()
        for _, client in self._routers:
            await client.close()

    async def send(self, request, outcome):
        """Fills in `outcome` until the request has ended, or until its client leaves."""
        send = self._send_over_http if request.uses_http else self._send_over_grpc
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.cancel_after):
                await send(request, outcome)

    def forget_gateway_connections(self):
        """Returns the closing of the connections that a restarted gateway no longer has."""
        stale = self._http
        self._http = aiohttp.ClientSession()
        return stale.close()

    @contextlib.contextmanager
    def _calling(self, service):
        self.open_calls[service] += 1
        try:
            yield
        finally:
            self.open_calls[service] -= 1

    async def _send_over_grpc(self, request, outcome):
        replies = []
        turn = request.seed
        while True:
            router, client = self._routers[turn % len(self._routers)]
            stream = client.stream(
                request.prompt, request_id=request.id, resume=list(replies), **request.options
            )
            try:
                with self._calling(router):
                    async with contextlib.aclosing(stream):
                        async for reply in stream:
                            replies.append(reply)
                            _add_reply(reply, outcome)
                            if _has_seen_enough(request, outcome):
                                return
                return
            except Error as error:
                if error.code not in _ROUTER_LOST:
                    raise LostError(f"{error.code.name}: {error}") from None
            outcome.resumes = sum(1 for reply in replies if reply.model)
            turn += 1
            if (turn - request.seed) % len(self._routers) == 0:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _send_over_http(self, request, outcome):
        while True:
            try:
                with self._calling(self._gateway):
                    return await self._post(request, outcome)
            except aiohttp.ClientError as error:
                if not self.may_lose_gateway:
                    raise LostError(repr(error)) from None
            if outcome.usage:
                return None
            self.http_retries += 1
            outcome.answers.clear()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _post(self, request, outcome):
        body = request.options | {"prompt": request.prompt, "return_token_ids": True}
        if request.is_streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"X-Request-Id": request.id}
        async with self._http.post(self._url, json=body, headers=headers) as response:
            if not request.is_streamed or response.status != 200:
                _add_object(await response.json(), outcome)
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _add_object(json.loads(line.removeprefix(b"data: ")), outcome)
                    if _has_seen_enough(request, outcome):
                        return


def _has_seen_enough(request, outcome):
    return request.cancel_after is not None and bool(outcome.answers)


def _add_reply(reply, outcome):
    logprobs = [entry.chosen.logprob for entry in reply.logprobs]
    finish_reason = "length" if reply.finish_reason == FINISH_REASON_LENGTH else reply.finish_reason
    outcome.add(reply.index, reply.token_ids, logprobs, reply.text, finish_reason)
    if reply.HasField("usage"):
        outcome.usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
        outcome.trace = {
            "failovers": reply.trace.failovers,
            "transferred_tokens": reply.trace.transferred_tokens,
            "hits": to_json(reply.trace.hits),
        }


def _add_object(body, outcome):
    if "error" in body:
        raise LostError(body["error"]["message"])
    for choice in body["choices"]:
        logprobs = choice["logprobs"]["token_logprobs"]
        outcome.add(
            choice["index"], choice["token_ids"], logprobs, choice["text"], choice["finish_reason"]
        )
    if "usage" in body:
        outcome.usage = (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"])
        outcome.trace = body["splitserve"]
