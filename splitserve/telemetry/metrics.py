"""The Prometheus series that more than one kind of process serves."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from splitserve.v1.router_pb2 import StatusReply, WorkerNeed

CONTENT_TYPE = "text/plain; version=0.0.4"
WANTED_WORKERS = "splitserve_wanted_workers"
VLLM_PREFIX = "vllm:"


class RequestLoad(NamedTuple):
    waiting: int
    running: int
    # This share of the decode workers' cache is held by requests.
    cache_usage: float

    @classmethod
    def of_routers(cls, statuses: list[StatusReply]) -> "RequestLoad":
        workers = {worker.id: worker for status in statuses for worker in status.workers}
        caches = [worker.kv_blocks for worker in workers.values() if worker.role == "decode"]
        used = sum(cache.in_use + cache.quarantined for cache in caches)
        waiting = sum(status.queued_requests for status in statuses)
        running = sum(status.requests.running for status in statuses) - waiting
        return cls(waiting, running, used / max(1, sum(cache.total for cache in caches)))


def vllm_gauges(loads: Mapping[str, RequestLoad]) -> Iterator[Metric]:
    """The gauges that Kubernetes' inference gateway reads, for each model's name."""
    gauges = {
        "waiting": ("num_requests_waiting", "Requests that wait for their first token."),
        "running": ("num_requests_running", "Requests that are being answered."),
        "cache_usage": ("kv_cache_usage_perc", "The share of the cache in use, from 0 to 1."),
    }
    for field, (name, help_text) in gauges.items():
        gauge = GaugeMetricFamily(VLLM_PREFIX + name, help_text, labels=["model_name"])
        for model, load in loads.items():
            gauge.add_metric([model], getattr(load, field))
        yield gauge


def wanted_workers(needs: list[WorkerNeed]) -> int:
    """The workers of one role that some routers need together."""
    spare = math.hypot(*(need.spare for need in needs))
    return math.ceil(sum(need.busy for need in needs) + spare)


def wanted_workers_gauge(
    needs_of_routers: list[Mapping[str, WorkerNeed]], labels: Mapping[str, str]
) -> Metric:
    """A router names only the roles that its cluster has, and each of those keeps one worker."""
    gauge = GaugeMetricFamily(WANTED_WORKERS, "Those that the offered load needs.")
    for role in ("prefill", "decode"):
        needs = [each[role] for each in needs_of_routers if role in each]
        wanted = max(1, wanted_workers(needs)) if needs else 0
        gauge.add_sample(WANTED_WORKERS, {"role": role, **labels}, wanted)
    return gauge


def cluster_labels(status: StatusReply) -> dict[str, str]:
    """Prometheus takes an empty label for an absent one."""
    labels = {"model": status.model.name, "cluster_name": status.cluster_name}
    return {name: value for name, value in labels.items() if value}


def with_labels(families: Iterable[Metric], labels: Mapping[str, str]) -> Iterator[Metric]:
    for family in families:
        family.samples = [
            sample._replace(labels={**sample.labels, **labels}) for sample in family.samples
        ]
        yield family


def process_metrics() -> Iterable[Metric]:
    """This process's CPU time, memory and open files."""
    return ProcessCollector(registry=None).collect()


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def exposition(families: Iterable[Metric]) -> bytes:
    """Prometheus's text format."""
    return generate_latest(_Fixed(families))
