"""Empties the prefix cache of every worker."""

import asyncio

import grpc

from splitserve.router.store import Member
from splitserve.rpc.calls import CallError
from splitserve.rpc.channels import ChannelPool
from splitserve.v1.worker_pb2 import ResetCacheRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

# This is less than a gateway waits for its router.
_RESET_SECONDS = 12


async def reset_prefix_caches(members: list[Member], channels: ChannelPool) -> None:
    """Asks every replica, and then raises CallError if any has not done it."""

    async def failure_of(member: Member) -> str | None:
        try:
            with channels.use(member.info.address) as channel:
                await WorkerStub(channel).ResetCache(
                    ResetCacheRequest(), timeout=_RESET_SECONDS, metadata=channels.metadata
                )
        except grpc.aio.AioRpcError as error:
            return f"{member.id.worker} ({error.details()})"
        return None

    if not members:
        message = "No worker has joined, so no cache was emptied."
        raise CallError(grpc.StatusCode.UNAVAILABLE, message)
    failures = dict.fromkeys(filter(None, await asyncio.gather(*map(failure_of, members))))
    if failures:
        message = f"Every cache is empty but that of {', '.join(failures)}. Try again."
        raise CallError(grpc.StatusCode.UNAVAILABLE, message)
