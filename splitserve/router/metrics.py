"""A router's Prometheus metrics: its own requests, and the workers as it sees them."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from splitserve.router.accounts import Accounts
from splitserve.telemetry.metrics import (
    RequestLoad,
    cluster_labels,
    vllm_gauges,
    wanted_workers_gauge,
    with_labels,
)
from splitserve.telemetry.output import dropped_lines
from splitserve.v1.common_pb2 import BlockCounts, HitSources, Trace, WorkerCounters
from splitserve.v1.router_pb2 import StatusReply, Usage, WorkerNeed

# The buckets take these steps in each decade, from 1 ms to 750 s.
_BUCKET_STEPS = (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)
_BUCKET_SECONDS = [step * 10**power / 1000 for power in range(6) for step in _BUCKET_STEPS]
_OUTCOMES = ("finished", "rejected", "cancelled", "failed")
_STAGES = ("queue", "prefill", "transfer", "decode")
# The keys are fields of `Usage`, and the values name them as the router's own counters do.
_TENANT_TOKENS = {
    "prompt_tokens": "prompt_tokens",
    "cached_tokens": "cached_tokens",
    "completion_tokens": "generation_tokens",
}
_BLOCK_STATES = sorted(set(BlockCounts.DESCRIPTOR.fields_by_name) - {"total"})


class Metrics:
    """Each router has a registry of its own. What its status has is read from that on demand."""

    def __init__(self, router_name: str, accounts: Accounts) -> None:
        self._accounts = accounts
        self._router_name = router_name
        self._registry = CollectorRegistry()

        self.time_to_first_token = self._latency("time_to_first_token", "From a request's arrival.")
        self.inter_token_latency = self._latency(
            "inter_token_latency", "Between an answer's tokens."
        )
        self._request_latency = self._latency("e2e_request_latency", "Of finished requests.")
        stages = self._histogram("stage", "Where finished requests spent their time.", "stage")
        self._stages = {stage: stages.labels(router_name, stage) for stage in _STAGES}

        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._cached_tokens = self._counter(
            "cached_tokens", "Prompt tokens that no worker computed for their request."
        )
        hit_tokens = Counter(
            "splitserve_hit_tokens",
            "The cached tokens, by where they were found.",
            ["router", "source"],
            registry=self._registry,
        )
        self._hit_tokens = {
            source: hit_tokens.labels(router_name, source)
            for source in HitSources.DESCRIPTOR.fields_by_name
        }
        self.generation_tokens = self._counter("generation_tokens", "Tokens of answers.")
        self._failovers = self._counter(
            "failovers", "Moves of an answer to another decode worker or router."
        )

    def count_prompt(self, usage: Usage, hits: HitSources) -> None:
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        for source, tokens in hits.ListFields():
            self._hit_tokens[source.name].inc(tokens)

    def count_finished(self, trace: Trace, seconds: float) -> None:
        self._request_latency.observe(seconds)
        self._failovers.inc(trace.failovers)
        for stage, histogram in self._stages.items():
            if stage != "transfer" or trace.transferred_tokens:
                histogram.observe(getattr(trace.timings_ms, stage) / 1000)

    def families(self, status: StatusReply, needs: Mapping[str, WorkerNeed]) -> list[Metric]:
        labels = cluster_labels(status)
        return [
            *with_labels(self._registry.collect(), labels),
            *with_labels(self._from_status(status), labels),
            wanted_workers_gauge([needs], labels),
            *vllm_gauges({status.model.name: RequestLoad.of_routers([status])}),
        ]

    def _from_status(self, status: StatusReply) -> Iterator[Metric]:
        outcomes = CounterMetricFamily(
            "splitserve_requests", "Requests that have ended.", labels=["router", "outcome"]
        )
        for outcome in _OUTCOMES:
            outcomes.add_metric([self._router_name, outcome], getattr(status.requests, outcome))
        yield outcomes
        yield self._gauge("requests_running", "Requests in progress.", status.requests.running)
        yield self._gauge(
            "requests_queued", "Those of them with no token yet.", status.queued_requests
        )
        dropped = CounterMetricFamily(
            "splitserve_dropped_log_lines", "Its output did not take them.", labels=["router"]
        )
        dropped.add_metric([self._router_name], dropped_lines())
        yield dropped
        yield from _worker_metrics(status)
        if self._accounts.tenants:
            yield from _tenant_metrics(self._router_name, self._accounts)

    def _histogram(self, name: str, help_text: str, *labels: str) -> Histogram:
        return Histogram(
            f"splitserve_{name}_seconds",
            help_text,
            ["router", *labels],
            registry=self._registry,
            buckets=_BUCKET_SECONDS,
        )

    def _latency(self, name: str, help_text: str) -> Histogram:
        return self._histogram(name, help_text).labels(self._router_name)

    def _counter(self, name: str, help_text: str) -> Counter:
        counter = Counter(f"splitserve_{name}", help_text, ["router"], registry=self._registry)
        return counter.labels(self._router_name)

    def _gauge(self, name: str, help_text: str, value: int) -> Metric:
        gauge = GaugeMetricFamily(f"splitserve_{name}", help_text, labels=["router"])
        gauge.add_metric([self._router_name], value)
        return gauge


def _tenant_metrics(router_name: str, accounts: Accounts) -> list[Metric]:
    prefix = "splitserve_tenant_"
    labels = ["router", "tenant"]
    streams = GaugeMetricFamily(f"{prefix}streams", "Answers in progress.", labels=labels)
    requests = CounterMetricFamily(
        f"{prefix}requests", "Requests that have ended.", labels=[*labels, "outcome"]
    )
    tokens = {
        field: CounterMetricFamily(f"{prefix}{name}", "Since the router started.", labels=labels)
        for field, name in _TENANT_TOKENS.items()
    }
    for account in accounts.tenants.values():
        label_values = [router_name, account.name]
        streams.add_metric(label_values, account.streams)
        for outcome in _OUTCOMES:
            requests.add_metric([*label_values, outcome], account.outcomes[outcome])
        for field, counter in tokens.items():
            counter.add_metric(label_values, account.tokens[field])
    return [streams, requests, *tokens.values()]


def _worker_metrics(status: StatusReply) -> list[Metric]:
    prefix = "splitserve_worker_"
    labels = ["worker", "role"]
    ready = GaugeMetricFamily(f"{prefix}ready", "1 if it takes requests.", labels=labels)
    sequences = GaugeMetricFamily(f"{prefix}sequences", "By state.", labels=[*labels, "state"])
    blocks = GaugeMetricFamily(f"{prefix}kv_blocks", "By state.", labels=[*labels, "state"])
    counters = {
        name: CounterMetricFamily(f"{prefix}{name}", "Since it started.", labels=labels)
        for name in WorkerCounters.DESCRIPTOR.fields_by_name
    }
    for worker in status.workers:
        label_values = [worker.id, worker.role]
        ready.add_metric(label_values, 1 if worker.state == "ready" else 0)
        for state in ("running", "waiting"):
            sequences.add_metric([*label_values, state], getattr(worker, state))
        for state in _BLOCK_STATES:
            blocks.add_metric([*label_values, state], getattr(worker.kv_blocks, state))
        for name, counter in counters.items():
            counter.add_metric(label_values, getattr(worker.counters, name))
    return [ready, sequences, blocks, *counters.values()]
