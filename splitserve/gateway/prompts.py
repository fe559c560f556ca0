"""Runs a request's prompts side by side, as if their answers were those of one prompt."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from splitserve.errors import InvalidRequestError
from splitserve.gateway.errors import ApiError
from splitserve.gateway.upstream import Origin, Routers, check_same_weights
from splitserve.rpc.messages import add_fields
from splitserve.rpc.tenants import Tenant
from splitserve.telemetry.spans import TraceParent
from splitserve.v1.router_pb2 import Echo, GenerateReply, GenerateRequest, Usage

_ReplyQueue = asyncio.Queue[GenerateReply | Exception]
_Generate = Callable[[GenerateRequest], AsyncGenerator[GenerateReply]]

# Only this many of a request's prompts await their first reply at a time. All at once, they would
# hold up the other streams in every service's event loop.
MOST_STARTING_PROMPTS = 64


def generate_all(
    routers: Routers,
    requests: list[GenerateRequest],
    tenant: Tenant | None,
    trace_parent: TraceParent | None,
) -> AsyncGenerator[GenerateReply]:
    """Only the very last reply has a usage, which is the sum. The first failure ends them all."""
    if tenant and len(requests) > 1:
        # A router sees each prompt alone, and would ask for a retry that could never succeed.
        try:
            tenant.check_answers(sum(request.n or 1 for request in requests))
        except InvalidRequestError as error:
            raise ApiError(400, str(error), "prompt") from None
    generate = partial(routers.generate, origin=Origin(tenant.name if tenant else "", trace_parent))
    if len(requests) == 1 and not requests[0].echo:
        return generate(requests[0])
    return _merge(generate, requests)


async def _merge(
    generate: _Generate, requests: list[GenerateRequest]
) -> AsyncGenerator[GenerateReply]:
    queue: _ReplyQueue = asyncio.Queue(maxsize=1)
    starting = asyncio.Semaphore(MOST_STARTING_PROMPTS)
    tasks = [
        asyncio.create_task(_generate_into(queue, generate, request, prompt_index, starting))
        for prompt_index, request in enumerate(requests)
    ]
    total = Usage()
    unfinished = len(requests)
    fingerprint = ""
    try:
        while unfinished:
            reply = await queue.get()
            if isinstance(reply, Exception):
                raise reply
            # The prompts may have gone to different routers.
            check_same_weights(fingerprint, reply)
            fingerprint = fingerprint or reply.fingerprint
            if reply.HasField("usage"):
                add_fields(total, reply.usage)
                unfinished -= 1
                reply.ClearField("usage")
            if not unfinished:
                reply.usage.CopyFrom(total)
            yield reply
    finally:
        for task in tasks:
            task.cancel()


async def _generate_into(
    queue: _ReplyQueue,
    generate: _Generate,
    request: GenerateRequest,
    prompt_index: int,
    starting: asyncio.Semaphore,
) -> None:
    first_answer_index = prompt_index * (request.n or 1)
    echo = Echo()
    begun_answers: set[int] = set()
    await starting.acquire()
    try:
        async with aclosing(generate(request)) as replies:
            async for reply in replies:
                if not begun_answers:
                    starting.release()
                # The router sends the echo once, but each answer starts with it.
                if reply.HasField("echo"):
                    echo.CopyFrom(reply.echo)
                elif request.echo and reply.index not in begun_answers:
                    reply.echo.CopyFrom(echo)
                begun_answers.add(reply.index)
                reply.index += first_answer_index
                await queue.put(reply)
    except Exception as error:
        await queue.put(error)
