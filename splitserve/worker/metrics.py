"""A replica's own Prometheus metrics. Routers give the same figures for whole workers."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from splitserve.rpc.messages import ROLE_NAMES, to_json
from splitserve.telemetry.metrics import RequestLoad, vllm_gauges, with_labels
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad


def replica_metrics(info: ReplicaInfo, load: ReplicaLoad) -> Iterator[Metric]:
    blocks = load.kv_blocks
    usage = (blocks.in_use + blocks.quarantined) / blocks.total
    yield from vllm_gauges({info.model_name: RequestLoad(load.waiting, load.running, usage)})
    labels = {
        "model": info.model_name,
        "worker": info.worker_id,
        "replica": str(info.replica),
        "role": ROLE_NAMES[info.role],
    }
    yield from with_labels(_own_series(load), labels)


def _own_series(load: ReplicaLoad) -> Iterator[Metric]:
    blocks = GaugeMetricFamily("splitserve_replica_kv_blocks", "By state.", labels=["state"])
    for state, count in to_json(load.kv_blocks).items():
        if state != "total":
            blocks.add_metric([state], count)
    yield blocks
    for name, count in to_json(load.counters).items():
        yield CounterMetricFamily(f"splitserve_replica_{name}", "Since it started.", count)
