"""This machine's cores and memory, container limits included, and each rank's share of them."""

import os
from dataclasses import dataclass, field

import psutil

from splitserve.config import EngineConfig, RuntimeConfig
from splitserve.kernels.backend import Backend
from splitserve.kernels.gpu.devices import Gpu
from splitserve.kernels.select import Resources, select_backend
from splitserve.layout import Layout
from splitserve.models.config import ModelConfig
from splitserve.planner.advice import checked_plan
from splitserve.planner.plan import Plan
from splitserve.worker import cgroup


def usable_cores() -> int:
    return min([_machine_cores(), *cgroup.core_limits()])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroup.memory_left()])


def _machine_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    # Two threads on one core share its arithmetic units and gain nothing.
    return min(cores, psutil.cpu_count(logical=False) or cores)


def _has_memory_limit() -> bool:
    """Version 1 of cgroups gives a huge limit in place of none."""
    return any(left < psutil.virtual_memory().total for left in cgroup.memory_left())


@dataclass(frozen=True)
class Host:
    """This machine, as one worker's ranks see it."""

    # The ranks of all workers that share the machine.
    ranks: int
    runtime: RuntimeConfig
    # This worker's GPUs here, one for each of its local ranks.
    gpus: list[Gpu]
    local_rank: int = 0
    # Whether the worker has ranks on other machines too.
    spans_hosts: bool = False
    # If the worker has a container to itself, only these ranks share that container's limits.
    container_ranks: int | None = None
    memory: int = field(default_factory=available_memory)

    @property
    def gpu_index(self) -> int | None:
        return self.gpus[self.local_rank].index if self.gpus else None

    def plan(self, config: ModelConfig, layout: Layout, engine_config: EngineConfig) -> Plan:
        """Plans the worker's memory. If it cannot fit, the error names layouts that would."""
        cores = usable_cores()

        memory_ranks = self._ranks_sharing(_has_memory_limit())
        core_ranks = self._ranks_sharing(any(cgroup.core_limits()))

        def backend_for(candidate: Layout) -> Backend:
            added = 0 if self.spans_hosts else candidate.ranks - layout.ranks
            resources = Resources(
                host_memory=self.memory // (memory_ranks + added),
                threads=self.runtime.threads or max(1, cores // (core_ranks + added)),
                host_cores=cores,
                gpus=self.gpus,
                local_rank=self.local_rank,
            )
            return select_backend(self.runtime.kernels, resources)

        return checked_plan(config, layout, engine_config, backend_for)

    def _ranks_sharing(self, is_limited: bool) -> int:
        return self.container_ranks if is_limited and self.container_ranks else self.ranks
