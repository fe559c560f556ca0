"""Describes the workers for the Status call."""

from collections.abc import Iterable

from google.protobuf.message import Message

from splitserve.router.store import Member
from splitserve.v1.registry_pb2 import ROLE_PREFILL
from splitserve.v1.router_pb2 import WorkerStatus


def describe_workers(members: Iterable[Member]) -> list[WorkerStatus]:
    """A worker's figures are the sums of its replicas'. Prefill workers come first."""
    workers: dict[str, WorkerStatus] = {}
    for member in sorted(members, key=lambda member: (member.info.role, member.id)):
        info, load = member.info, member.load
        worker = workers.setdefault(info.worker_id, WorkerStatus(id=info.worker_id, state="ready"))
        worker.role = "prefill" if info.role == ROLE_PREFILL else "decode"
        worker.layout, worker.kernels = info.layout, info.kernels
        worker.transport = max(worker.transport, load.transport, key=len)
        worker.pids.extend(info.pids)
        worker.running += load.running
        worker.waiting += load.waiting
        _add(worker.kv_blocks, load.kv_blocks)
        _add(worker.counters, load.counters)
    return list(workers.values())


def _add(total: Message, part: Message) -> None:
    for name in part.DESCRIPTOR.fields_by_name:
        setattr(total, name, getattr(total, name) + getattr(part, name))
