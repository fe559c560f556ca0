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

_SHORT = "fewer tokens than asked for (see --no-ignore-eos)"
_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass(frozen=True)
class Server:
    url: str
    model: str | None = None
    api_key: str | None = None
    ignores_eos: bool = True
    temperature: float = 0
    timeout: float = 600  # without a byte


@dataclass
class Outcome:
    kind: str
    sent_at: float
    event_times: list[float] = field(default_factory=list)  # an event may carry several tokens
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    transfer_ms: float | None = None
    failure: str | None = None


async def run_load(
    server: Server,
    lanes: list[Lane],
    seconds: float | None,
    on_end: Callable[[], None] = lambda: None,
) -> tuple[list[Outcome], float]:
    """An outcome for each request sent, and the time until the last ended."""
    outcomes: list[Outcome] = []
    async with aiohttp.ClientSession(
        # Some servers close a connection after a stream, which would fail the next request on it.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=server.timeout),
        headers={"Authorization": f"Bearer {server.api_key}"} if server.api_key else None,
        read_bufsize=1 << 20,
    ) as session:
        sender = _Sender(session, server)
        await sender.find_model()
        began = time.perf_counter()

        async def send(request: Request, places: asyncio.Semaphore) -> None:
            # An arrival that has to wait for a place is late, and its latency must show that.
            due = time.perf_counter() if request.at is None else began + request.at
            outcomes.append(await sender.send(request, due))
            places.release()
            on_end()

        async def drive(lane: Lane) -> None:
            places = asyncio.Semaphore(lane.concurrency or 1 << 30)
            async with asyncio.TaskGroup() as group:
                for request in lane.requests:
                    await places.acquire()
                    now = time.perf_counter() - began
                    if max(now, request.at or 0) >= (seconds or math.inf):
                        return
                    await asyncio.sleep(max(0, (request.at or 0) - now))
                    group.create_task(send(request, places))

        await run_together(*map(drive, lanes))
        return outcomes, time.perf_counter() - began


class _Sender:
    def __init__(self, session: aiohttp.ClientSession, server: Server) -> None:
        self._session, self._server, self._model = session, server, server.model
        self._url = server.url.rstrip("/").removesuffix("/v1") + "/v1"

    async def find_model(self) -> None:
        try:
            if not self._model:
                async with self._session.get(f"{self._url}/models", raise_for_status=True) as reply:
                    self._model = (await reply.json())["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{self._url}/models names no model ({error or 'no answer'}). "
                "Check --url and --api-key, or give --model."
            ) from None

    async def send(self, request: Request, due: float) -> Outcome:
        server = self._server
        body: dict[str, Any] = {
            "model": self._model,
            "max_tokens": request.output_tokens,
            "temperature": server.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"ignore_eos": True} if server.ignores_eos else {})
        if isinstance(request.prompt, str):
            route, body["messages"] = "chat/", [{"role": "user", "content": request.prompt}]
        else:
            route, body["prompt"] = "", request.prompt
        outcome = Outcome(request.kind, due)
        try:
            async with self._session.post(f"{self._url}/{route}completions", json=body) as reply:
                if reply.status == 200:
                    outcome.failure = await _follow(reply, outcome, server.ignores_eos)
                else:
                    outcome.failure = f"HTTP {reply.status}: {(await reply.text())[:200]}"
        except TimeoutError:
            outcome.failure = "no answer within --timeout"
        except aiohttp.ClientError as error:
            outcome.failure = f"the connection failed ({type(error).__name__})"
        except (ValueError, LookupError, TypeError, AttributeError):
            outcome.failure = "an event was malformed"
        is_short = server.ignores_eos and 0 < outcome.output_tokens < request.output_tokens
        if is_short and not outcome.failure:
            outcome.failure = _SHORT
        outcome.output_tokens = outcome.output_tokens or len(outcome.event_times)
        if not (outcome.prompt_tokens or isinstance(request.prompt, str)):
            outcome.prompt_tokens = len(request.prompt)
        return outcome


async def _follow(reply: aiohttp.ClientResponse, outcome: Outcome, ignores_eos: bool) -> str | None:
    """Reads a stream to its end. Returns what was wrong with it."""
    finish, is_done = None, False
    async for line in reply.content:
        if not line.startswith(b"data:"):
            continue
        if is_done := line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if error := event.get("error"):
            return f"an error in the stream: {json.dumps(error)[:200]}"
        for choice in event.get("choices") or ():
            finish = choice.get("finish_reason") or finish
            if _has_token(choice) or (finish and not outcome.event_times):
                outcome.event_times.append(time.perf_counter())
        if usage := event.get("usage"):
            outcome.prompt_tokens = int(usage["prompt_tokens"])
            outcome.output_tokens = int(usage["completion_tokens"])
            details = usage.get("prompt_tokens_details") or {}
            outcome.cached_tokens = int(details.get("cached_tokens") or 0)
        if (trace := event.get("splitserve")) and trace["transferred_tokens"]:
            outcome.transfer_ms = trace["timings_ms"]["transfer"]
    if not (finish and is_done):
        return "the stream was cut short"
    if ignores_eos and finish == "stop" and not outcome.output_tokens:  # and no usage says more
        return _SHORT
    return None if finish in ("stop", "length", "tool_calls") else f"it finished with {finish!r}"


def _has_token(choice: dict[str, Any]) -> bool:
    if "text" in choice:  # a token that is half a character has no text yet
        return bool(choice["text"]) or not choice.get("finish_reason")
    return any(map((choice.get("delta") or {}).get, _TOKEN_FIELDS))
