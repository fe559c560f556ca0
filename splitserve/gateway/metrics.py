"""Joins the routers' metrics. Each reports the same workers, so the first to name one is kept."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from splitserve.telemetry.output import dropped_lines


class _JoinedMetrics(Collector):
    def __init__(self, texts: list[str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        seen_series = set()
        for text in self._texts:
            for family in text_string_to_metric_families(text):
                samples = family.samples
                family.samples = []
                joined = families.setdefault(family.name, family)
                for sample in samples:
                    series = (sample.name, *sample.labels.items())
                    if series not in seen_series:
                        seen_series.add(series)
                        joined.samples.append(sample)
        routers = GaugeMetricFamily("splitserve_routers", "Those that answered.", len(self._texts))
        dropped = CounterMetricFamily(
            "splitserve_gateway_dropped_log_lines", "Its output did not take them.", dropped_lines()
        )
        return [routers, dropped, *families.values()]


def join_metrics(texts: list[str]) -> bytes:
    """Takes and returns Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_JoinedMetrics(texts))
    return generate_latest(registry)
