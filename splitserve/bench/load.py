"""Sends a workload to an OpenAI-compatible server, and notes when each token came."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from splitserve.bench.workloads import Lane, Request
from splitserve.errors import UserError
from splitserve.rpc.lifecycle import run_together

_TOO_FEW_TOKENS = "fewer tokens than asked for (see --no-ignore-eos)"
_NO_TOKEN_IDS = "the server ignored return_token_ids, so the conversation cannot go on"
# A chat event carries a token if its delta has any of these.
_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
_GOOD_FINISH_REASONS = ("stop", "length", "tool_calls")
_EVENT_PREFIX = b"data:"

_CONNECT_SECONDS = 10
_READ_BUFFER_BYTES = 1 << 20
_UNLIMITED_CONCURRENCY = 1 << 30
# A failure quotes at most this much of the server's own message.
_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class TargetServer:
    """The server that is load tested, and the settings that every request to it shares."""

    url: str
    model: str | None = None
    api_key: str | None = None
    ignores_eos: bool = True
    temperature: float = 0
    # A request fails after this many seconds without a byte.
    timeout: float = 600


@dataclass
class RequestResult:
    kind: str
    sent_at: float
    # These are the arrival times of the events that had tokens. One event may carry several.
    event_times: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    transfer_ms: float | None = None
    failure: str | None = None
    # These are asked for only if a later turn resends them.
    token_ids: list[int] = field(default_factory=list)


async def run_load(
    server: TargetServer,
    lanes: list[Lane],
    seconds: float | None,
    on_request_end: Callable[[], None] = lambda: None,
) -> tuple[list[RequestResult], float]:
    """Returns a result for each request sent, and the time until the last one ended.

    No request is sent later than `seconds` into the run.
    """
    results: list[RequestResult] = []
    async with _open_session(server) as session:
        sender = _Sender(session, server)
        await sender.find_model()
        began = time.perf_counter()

        async def send(request: Request, slots: asyncio.Semaphore) -> None:
            # A request that had to wait for a slot is late, and its latency must show that.
            due = time.perf_counter() if request.at is None else began + request.at
            while True:
                result = await sender.send(request, due)
                results.append(result)
                on_request_end()
                due = time.perf_counter()
                if (
                    result.failure
                    or not request.later_turns
                    or due - began >= (seconds or math.inf)
                ):
                    break
                request = request.next_turn(result.token_ids)
            slots.release()

        async def send_lane(lane: Lane) -> None:
            slots = asyncio.Semaphore(lane.concurrency or _UNLIMITED_CONCURRENCY)
            async with asyncio.TaskGroup() as group:
                for request in lane.requests:
                    await slots.acquire()
                    elapsed = time.perf_counter() - began
                    send_at = max(elapsed, request.at or 0)
                    if send_at >= (seconds or math.inf):
                        return
                    await asyncio.sleep(send_at - elapsed)
                    group.create_task(send(request, slots))

        await run_together(*map(send_lane, lanes))
        return results, time.perf_counter() - began


def _open_session(server: TargetServer) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Some servers close a connection after a stream, which would fail the next request on it.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=server.timeout),
        headers={"Authorization": f"Bearer {server.api_key}"} if server.api_key else None,
        read_bufsize=_READ_BUFFER_BYTES,
    )


class _Sender:
    def __init__(self, session: aiohttp.ClientSession, server: TargetServer) -> None:
        self._session = session
        self._server = server
        self._model = server.model
        self._url = server.url.rstrip("/").removesuffix("/v1") + "/v1"

    async def find_model(self) -> None:
        """Takes the server's first model, unless one was given."""
        if self._model:
            return
        try:
            async with self._session.get(f"{self._url}/models", raise_for_status=True) as reply:
                self._model = (await reply.json())["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{self._url}/models names no model ({error or 'no answer'}). "
                "Check --url and --api-key, or give --model."
            ) from None

    async def send(self, request: Request, due: float) -> RequestResult:
        ignores_eos = self._server.ignores_eos
        is_chat = isinstance(request.prompt, str)
        url = f"{self._url}/chat/completions" if is_chat else f"{self._url}/completions"
        result = RequestResult(request.kind, due)
        try:
            async with self._session.post(url, json=self._body(request)) as reply:
                if reply.status == 200:
                    result.failure = await _read_stream(reply, result, ignores_eos)
                else:
                    message = await reply.text()
                    result.failure = f"HTTP {reply.status}: {message[:_QUOTED_CHARACTERS]}"
        except TimeoutError:
            result.failure = "no answer within --timeout"
        except aiohttp.ClientError as error:
            result.failure = f"the connection failed ({type(error).__name__})"
        except (ValueError, LookupError, TypeError, AttributeError):
            result.failure = "an event was malformed"

        is_short = ignores_eos and 0 < result.output_tokens < request.output_tokens
        if is_short and not result.failure:
            result.failure = _TOO_FEW_TOKENS
        if request.later_turns and not (result.token_ids or result.failure):
            result.failure = _NO_TOKEN_IDS
        # The counts are estimated for a server that reports no usage.
        if not result.output_tokens:
            result.output_tokens = len(result.event_times)
        if not result.prompt_tokens and not is_chat:
            result.prompt_tokens = len(request.prompt)
        return result

    def _body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._model,
            "max_tokens": request.output_tokens,
            "temperature": self._server.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._server.ignores_eos:
            body["ignore_eos"] = True
        if request.later_turns:
            body["return_token_ids"] = True
        if isinstance(request.prompt, str):
            body["messages"] = [{"role": "user", "content": request.prompt}]
        else:
            body["prompt"] = request.prompt
        return body


async def _read_stream(
    reply: aiohttp.ClientResponse, result: RequestResult, ignores_eos: bool
) -> str | None:
    """Reads a stream to its end and fills in `result`. Returns what was wrong with the stream."""
    finish_reason = None
    is_done = False
    async for line in reply.content:
        if not line.startswith(_EVENT_PREFIX):
            continue
        data = line.removeprefix(_EVENT_PREFIX)
        is_done = data.strip() == b"[DONE]"
        if is_done:
            continue
        event = json.loads(data)
        if event.get("error"):
            return f"an error in the stream: {json.dumps(event['error'])[:_QUOTED_CHARACTERS]}"
        for choice in event.get("choices") or ():
            finish_reason = choice.get("finish_reason") or finish_reason
            result.token_ids += choice.get("token_ids") or ()
            # An answer that ends before any text still has a time to its first token.
            if _has_token(choice) or (finish_reason and not result.event_times):
                result.event_times.append(time.perf_counter())
        if event.get("usage"):
            _note_usage(event["usage"], result)
        trace = event.get("splitserve")
        if trace and trace["transferred_tokens"]:
            result.transfer_ms = trace["timings_ms"]["transfer"]

    if not (finish_reason and is_done):
        return "the stream was cut short"
    # Without usage to count by, a stop is the only sign that the server did not ignore EOS.
    if ignores_eos and finish_reason == "stop" and not result.output_tokens:
        return _TOO_FEW_TOKENS
    if finish_reason not in _GOOD_FINISH_REASONS:
        return f"it finished with {finish_reason!r}"
    return None


def _note_usage(usage: dict[str, Any], result: RequestResult) -> None:
    result.prompt_tokens = int(usage["prompt_tokens"])
    result.output_tokens = int(usage["completion_tokens"])
    details = usage.get("prompt_tokens_details") or {}
    result.cached_tokens = int(details.get("cached_tokens") or 0)


def _has_token(choice: dict[str, Any]) -> bool:
    if "text" in choice:
        # A token that is half of a character has no text yet, so an empty event counts too.
        return bool(choice["text"]) or not choice.get("finish_reason")
    delta = choice.get("delta") or {}
    return any(delta.get(name) for name in _TOKEN_FIELDS)
