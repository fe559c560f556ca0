"""The gateway's metrics: its own, those that cover several routers, and all the routers' own."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from splitserve.gateway.upstream import Routers
from splitserve.telemetry.metrics import (
    VLLM_PREFIX,
    WANTED_WORKERS,
    RequestLoad,
    cluster_labels,
    exposition,
    process_metrics,
    vllm_gauges,
    wanted_workers_gauge,
)
from splitserve.telemetry.output import dropped_lines
from splitserve.v1.router_pb2 import MetricsReply, MetricsRequest, StatusReply


async def own_metrics(routers: Routers) -> list[Metric]:
    return list(_own_series(await _ask_routers(routers)))


async def all_metrics(routers: Routers) -> bytes:
    replies = await _ask_routers(routers)

    def join() -> bytes:
        return exposition([*_own_series(replies), *_joined(replies), *process_metrics()])

    return await asyncio.to_thread(join)


async def _ask_routers(routers: Routers) -> list[MetricsReply]:
    replies = await routers.ask_all("Metrics", MetricsRequest())
    by_router = {reply.status.router_id or link.address: reply for link, reply in replies.items()}
    return list(by_router.values())


def _own_series(replies: list[MetricsReply]) -> Iterator[Metric]:
    yield GaugeMetricFamily("splitserve_routers", "Those that answered.", len(replies))
    yield CounterMetricFamily(
        "splitserve_gateway_dropped_log_lines", "Its output did not take them.", dropped_lines()
    )
    by_model: dict[str, list[StatusReply]] = defaultdict(list)
    by_labels: dict[tuple[tuple[str, str], ...], list[MetricsReply]] = defaultdict(list)
    # A router that has no workers yet would only add a series with no model.
    for reply in [reply for reply in replies if reply.status.model.name] or replies:
        by_model[reply.status.model.name].append(reply.status)
        by_labels[tuple(cluster_labels(reply.status).items())].append(reply)
    yield from vllm_gauges({name: RequestLoad.of_routers(each) for name, each in by_model.items()})
    yield from _merged(
        wanted_workers_gauge([reply.needs for reply in cluster], dict(labels))
        for labels, cluster in by_labels.items()
        if any(reply.needs for reply in cluster)
    )


def _joined(replies: list[MetricsReply]) -> Iterable[Metric]:
    """The routers' series, without those that the gateway has for them all."""
    return _merged(
        family
        for reply in replies
        for family in text_string_to_metric_families(reply.text)
        if not family.name.startswith((VLLM_PREFIX, WANTED_WORKERS))
    )


def _merged(families: Iterable[Metric]) -> Iterable[Metric]:
    """A cluster's routers report the same workers, so the first to name a series is kept."""
    by_name: dict[str, Metric] = {}
    seen_series = set()
    for family in families:
        samples = family.samples
        family.samples = []
        merged = by_name.setdefault(family.name, family)
        for sample in samples:
            series = (sample.name, *sample.labels.items())
            if series not in seen_series:
                seen_series.add(series)
                merged.samples.append(sample)
    return by_name.values()
