"""A router's Prometheus metrics: its own requests, and the workers as it sees them."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from splitserve.v1.common_pb2 import BlockCounts, Trace, WorkerCounters
from splitserve.v1.router_pb2 import StatusReply, Usage

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 5)]
_OUTCOMES = ("finished", "rejected", "cancelled", "failed")
_STAGES = ("queue", "prefill", "transfer", "decode")
_TOKENS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Prompt tokens that no worker computed for their request.",
    "generation_tokens": "Tokens of answers.",
    "failovers": "Moves of an answer to another decode worker or router.",
}


class Metrics(Collector):
    def __init__(self, router: str, describe: Callable[[], StatusReply]) -> None:
        self._router, self._describe = router, describe
        self._registry = registry = CollectorRegistry()

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            full = f"splitserve_{name}_seconds"
            return Histogram(full, text, ["router", *labels], registry=registry, buckets=_SECONDS)

        self.first_token = histogram("time_to_first_token", "From a request's arrival.").labels(
            router
        )
        self.token_gap = histogram("inter_token_latency", "Between an answer's tokens.").labels(
            router
        )
        self._latency = histogram("e2e_request_latency", "Of finished requests.").labels(router)
        stages = histogram("stage", "Where finished requests spent their time.", "stage")
        self._stages = {stage: stages.labels(router, stage) for stage in _STAGES}
        self.prompt_tokens, self.cached_tokens, self.generated, self._failovers = (
            Counter(f"splitserve_{name}", text, ["router"], registry=registry).labels(router)
            for name, text in _TOKENS.items()
        )
        registry.register(self)

    def count_prompt(self, usage: Usage) -> None:
        self.prompt_tokens.inc(usage.prompt_tokens)
        self.cached_tokens.inc(usage.cached_tokens)

    def count_finished(self, trace: Trace, seconds: float) -> None:
        self._latency.observe(seconds)
        self._failovers.inc(trace.failovers)
        for stage, histogram in self._stages.items():
            if stage != "transfer" or trace.transferred_tokens:
                histogram.observe(getattr(trace.timings_ms, stage) / 1000)

    def text(self) -> str:
        return generate_latest(self._registry).decode()

    def collect(self) -> Iterator[Metric]:
        status = self._describe()
        outcomes = CounterMetricFamily(
            "splitserve_requests", "Requests that have ended.", labels=["router", "outcome"]
        )
        for outcome in _OUTCOMES:
            outcomes.add_metric([self._router, outcome], getattr(status.requests, outcome))
        yield outcomes
        for name, text, count in [
            ("running", "Requests in progress.", status.requests.running),
            ("queued", "Those of them with no token yet.", status.queued_requests),
        ]:
            gauge = GaugeMetricFamily(f"splitserve_requests_{name}", text, labels=["router"])
            gauge.add_metric([self._router], count)
            yield gauge
        yield from _of_workers(status)


def _of_workers(status: StatusReply) -> Iterator[Metric]:
    prefix, labels = "splitserve_worker_", ["worker", "role"]
    ready = GaugeMetricFamily(f"{prefix}ready", "1 if it takes requests.", labels=labels)
    sequences = GaugeMetricFamily(f"{prefix}sequences", "By state.", labels=[*labels, "state"])
    blocks = GaugeMetricFamily(f"{prefix}kv_blocks", "By state.", labels=[*labels, "state"])
    counters = {
        name: CounterMetricFamily(f"{prefix}{name}", "Since it started.", labels=labels)
        for name in WorkerCounters.DESCRIPTOR.fields_by_name
    }
    for worker in status.workers:
        own = [worker.id, worker.role]
        ready.add_metric(own, worker.state == "ready")
        for state in ("running", "waiting"):
            sequences.add_metric([*own, state], getattr(worker, state))
        for state in sorted(set(BlockCounts.DESCRIPTOR.fields_by_name) - {"total"}):
            blocks.add_metric([*own, state], getattr(worker.kv_blocks, state))
        for name, counter in counters.items():
            counter.add_metric(own, getattr(worker.counters, name))
    yield from (ready, sequences, blocks, *counters.values())
