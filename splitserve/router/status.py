"""Describes the workers, for the Status and ExpertLoad calls."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest

from google.protobuf.message import Message

from splitserve.router.store import Member
from splitserve.rpc import ChannelPool
from splitserve.v1.common_pb2 import ExpertCounts
from splitserve.v1.registry_pb2 import ROLE_PREFILL
from splitserve.v1.router_pb2 import ExpertLoadReply, WorkerStatus
from splitserve.v1.worker_pb2 import CountExpertsRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub


def describe_workers(members: Iterable[Member]) -> list[WorkerStatus]:
    """A worker's figures are the sums of its replicas'. Prefill workers come first."""
    workers: dict[str, WorkerStatus] = {}
    joined: Counter[str] = Counter()
    for member in sorted(members, key=lambda member: (member.info.role, member.id)):
        info, load = member.info, member.load
        worker = workers.setdefault(info.worker_id, WorkerStatus(id=info.worker_id))
        joined[info.worker_id] += 1
        worker.state = "ready" if joined[info.worker_id] >= info.replicas else "joining"
        worker.role = "prefill" if info.role == ROLE_PREFILL else "decode"
        worker.layout, worker.kernels = info.layout, info.kernels
        worker.transport = max(worker.transport, load.transport, key=len)
        worker.ranks.extend(info.ranks)
        worker.running += load.running
        worker.waiting += load.waiting
        _add(worker.kv_blocks, load.kv_blocks)
        _add(worker.counters, load.counters)
    for worker in workers.values():
        worker.ranks.sort(key=lambda rank: rank.rank)
        worker.pids.extend(rank.pid for rank in worker.ranks)
    return list(workers.values())


async def sum_expert_load(members: list[Member], channels: ChannelPool) -> ExpertLoadReply:
    async def ask(member: Member) -> ExpertCounts:
        with channels.use(member.info.address) as channel:
            return await WorkerStub(channel).CountExperts(CountExpertsRequest(), timeout=10)

    reply = ExpertLoadReply()
    for member, counts in zip(members, await asyncio.gather(*map(ask, members)), strict=True):
        total = reply.prefill if member.info.role == ROLE_PREFILL else reply.decode
        for index, layer in counts.layers.items():
            so_far = total.layers[index].tokens
            so_far[:] = [a + b for a, b in zip_longest(so_far, layer.tokens, fillvalue=0)]
    return reply


def _add(total: Message, part: Message) -> None:
    for name in part.DESCRIPTOR.fields_by_name:
        setattr(total, name, getattr(total, name) + getattr(part, name))
