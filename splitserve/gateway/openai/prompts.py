"""Runs a request's prompts side by side, as if they were the answers of one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.gateway.upstream import Routers
from splitserve.v1.router_pb2 import Echo, GenerateReply, GenerateRequest, Usage


def generate_all(
    routers: Routers, requests: list[GenerateRequest]
) -> AsyncGenerator[GenerateReply]:
    if len(requests) == 1 and not requests[0].echo:
        return routers.generate(requests[0])
    return _merged(routers, requests)


async def _merged(
    routers: Routers, requests: list[GenerateRequest]
) -> AsyncGenerator[GenerateReply]:
    """Only the very last reply has a usage, which is the sum. The first failure ends them all."""
    replies: asyncio.Queue[GenerateReply | Exception] = asyncio.Queue(1)

    async def run(number: int, request: GenerateRequest) -> None:
        echo, begun = Echo(), set()
        try:
            async with aclosing(routers.generate(request)) as own:
                async for reply in own:
                    if reply.HasField("echo"):
                        echo.CopyFrom(reply.echo)
                    elif request.echo and reply.index not in begun:  # each answer starts with it
                        reply.echo.CopyFrom(echo)
                    begun.add(reply.index)
                    reply.index += number * (request.n or 1)
                    await replies.put(reply)
        except Exception as error:
            await replies.put(error)

    tasks = [asyncio.create_task(run(*numbered)) for numbered in enumerate(requests)]
    total, unfinished = Usage(), len(requests)
    try:
        while unfinished:
            if isinstance(reply := await replies.get(), Exception):
                raise reply
            if reply.HasField("usage"):
                for field, count in reply.usage.ListFields():
                    setattr(total, field.name, getattr(total, field.name) + count)
                unfinished -= 1
                reply.ClearField("usage")
            if not unfinished:
                reply.usage.CopyFrom(total)
            yield reply
    finally:
        for task in tasks:
            task.cancel()
