"""Groups routers by the model that they serve, and by the workers that they share."""

from collections.abc import Iterable
from typing import Any

from splitserve.gateway.errors import ApiError
from splitserve.gateway.router_link import RouterLink, names_of
from splitserve.rpc.messages import add_fields, to_json
from splitserve.v1.common_pb2 import HitSources
from splitserve.v1.router_pb2 import (
    PrefixCacheCounts,
    RequestCounts,
    ServedModel,
    StatusReply,
    WorkerStatus,
)

Statuses = dict[RouterLink, StatusReply]


def distinct(links: Iterable[RouterLink]) -> list[RouterLink]:
    """One router may be reached at several addresses, as over both IPv4 and IPv6."""
    by_id: dict[str, RouterLink] = {}
    for link in links:
        by_id.setdefault(link.id, link)
    return list(by_id.values())


def serving_model(links: list[RouterLink], name: str) -> list[RouterLink]:
    """The routers that are known to have a model. No name stands for the first that is ready."""
    if not name:
        ready_first = sorted(links, key=lambda link: not link.is_serving)
        name = next((link.model_names[0] for link in ready_first if link.model_names), "")
    return [link for link in links if name in link.model_names]


def unknown_model(name: str, links: list[RouterLink]) -> ApiError:
    names = dict.fromkeys(name for link in links for name in link.model_names)
    served = ", ".join(map(repr, names)) or "none"
    message = f"The model {name[:200]!r} is not served here. These are: {served}."
    return ApiError(404, message, "model", "not_found")


def served_models(statuses: Statuses) -> dict[str, ServedModel]:
    """Each name, with the cluster that takes the longest requests under it."""
    models: dict[str, ServedModel] = {}
    for model in (status.model for status in statuses.values()):
        for name in names_of(model):
            models[name] = max(models.get(name, model), model, key=lambda each: each.max_model_len)
    return models


def clusters_of(statuses: Statuses) -> list[Statuses]:
    """The routers of one cluster have workers in common."""
    clusters: list[Statuses] = []
    for link, status in statuses.items():
        own = _worker_ids({link: status})
        joined = [cluster for cluster in clusters if own & _worker_ids(cluster)]
        if not joined:
            joined.append({})
            clusters.append(joined[0])
        joined[0][link] = status
        for cluster in joined[1:]:
            joined[0].update(cluster)
            clusters.remove(cluster)
    return clusters


def describe_fleet(statuses: Statuses) -> dict[str, Any]:
    """The totals of all the routers, under the first model, and then a list of the clusters."""
    total = StatusReply(requests=RequestCounts(), prefix_cache=PrefixCacheCounts(hits=HitSources()))
    workers: dict[str, WorkerStatus] = {}
    for status in statuses.values():
        if status.HasField("model") and not total.HasField("model"):
            total.model.CopyFrom(status.model)
        add_fields(total.requests, status.requests)
        total.queued_requests += status.queued_requests
        for worker in status.workers:
            workers.setdefault(worker.id, worker)
    total.workers.extend(workers.values())

    described = []
    for cluster in clusters_of(statuses):
        first, *_ = cluster.values()
        for status in [first] if first.shares_prefix_cache_counts else cluster.values():
            add_fields(total.prefix_cache, status.prefix_cache)
        described.append(
            {
                "name": first.cluster_name,
                "model": first.model.name,
                "fingerprint": first.model.fingerprint,
                "routers": [link.address for link in cluster],
                "workers": sorted(_worker_ids(cluster)),
            }
        )
    fields = to_json(total)
    for name in ("router_id", "cluster_name", "shares_prefix_cache_counts"):
        del fields[name]
    return fields | {"clusters": described}


def _worker_ids(statuses: Statuses) -> set[str]:
    return {worker.id for status in statuses.values() for worker in status.workers}
