"""Describes the workers, for the Status and ExpertLoad calls."""

import asyncio
from collections.abc import Iterable
from itertools import groupby, zip_longest

from splitserve.router.store import Member
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.messages import add_fields
from splitserve.v1.common_pb2 import ExpertCounts
from splitserve.v1.registry_pb2 import ROLE_PREFILL
from splitserve.v1.router_pb2 import ExpertLoadReply, WorkerStatus
from splitserve.v1.worker_pb2 import CountExpertsRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

_COUNT_EXPERTS_SECONDS = 10


def describe_workers(members: Iterable[Member]) -> list[WorkerStatus]:
    """A worker's figures are the sums of its replicas'. Prefill workers come first."""
    ordered = sorted(members, key=lambda member: member.id)
    by_worker = groupby(ordered, key=lambda member: member.id.worker)
    workers = [_describe(list(replicas)) for _, replicas in by_worker]
    return sorted(workers, key=lambda worker: worker.role != "prefill")


def _describe(replicas: list[Member]) -> WorkerStatus:
    info = replicas[0].info
    ranks = [rank for member in replicas for rank in member.info.ranks]
    ranks.sort(key=lambda rank: rank.rank)
    worker = WorkerStatus(
        id=info.worker_id,
        role="prefill" if info.role == ROLE_PREFILL else "decode",
        state=_state(replicas),
        layout=info.layout,
        kernels=info.kernels,
        ranks=ranks,
        pids=[rank.pid for rank in ranks],
        # A replica's name for the transport grows after a hand-off, as from "ucx" to "ucx/cma".
        transport=max((member.load.transport for member in replicas), key=len),
        costs=replicas[0].load.costs,
        step_settings=info.step_settings,
        replicas=info.replicas,
    )
    # These two are in the status even while all their counts are zero.
    worker.kv_blocks.SetInParent()
    worker.counters.SetInParent()
    for member in replicas:
        worker.running += member.load.running
        worker.waiting += member.load.waiting
        worker.booked_requests += member.booked.requests
        worker.booked_tokens += member.booked.queued_tokens
        add_fields(worker.kv_blocks, member.load.kv_blocks)
        add_fields(worker.counters, member.load.counters)
    return worker


def _state(replicas: list[Member]) -> str:
    if not all(member.is_healthy for member in replicas):
        return "unready"
    if any(member.load.draining for member in replicas):
        return "draining"
    return "ready" if len(replicas) >= replicas[0].info.replicas else "joining"


async def sum_expert_load(members: list[Member], channels: ChannelPool) -> ExpertLoadReply:
    async def ask(member: Member) -> ExpertCounts:
        with channels.use(member.info.address) as channel:
            return await WorkerStub(channel).CountExperts(
                CountExpertsRequest(), timeout=_COUNT_EXPERTS_SECONDS, metadata=channels.metadata
            )

    reply = ExpertLoadReply()
    for member, counts in zip(members, await asyncio.gather(*map(ask, members)), strict=True):
        total = reply.prefill if member.info.role == ROLE_PREFILL else reply.decode
        for index, layer in counts.layers.items():
            sums = total.layers[index].tokens
            sums[:] = [sum(pair) for pair in zip_longest(sums, layer.tokens, fillvalue=0)]
    return reply
