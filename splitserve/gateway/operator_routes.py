"""The routes for those who run the cluster: health, status, metrics, drains, roles and more.

FastAPI publishes a route's name and docstring in the OpenAPI document.
"""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from splitserve import __version__
from splitserve.gateway.callers import require_operator
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fleet import clusters_of, describe_fleet
from splitserve.gateway.metrics import all_metrics
from splitserve.gateway.upstream import Routers
from splitserve.telemetry.metrics import CONTENT_TYPE
from splitserve.v1.common_pb2 import ExpertCounts
from splitserve.v1.router_pb2 import (
    DrainRequest,
    ExpertLoadRequest,
    ResetPrefixCacheRequest,
    SetRoleRequest,
)

HEALTH_PATH = "/health"
LIVE_PATH = "/live"


def add_operator_routes(app: FastAPI, routers: Routers) -> None:
    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        require_operator(request.scope)
        return Response(await all_metrics(routers), media_type=CONTENT_TYPE)

    @app.get(LIVE_PATH)
    async def live() -> Response:
        """Answers while this process works, whether or not any cluster is ready."""
        return JSONResponse({"status": "live"})

    @app.get(HEALTH_PATH)
    async def health() -> Response:
        if not await routers.any_serving():
            raise ApiError(503, "The cluster is not ready.")
        return JSONResponse({"status": "ready"})

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/status")
    async def status(model: str = "") -> Response:
        return JSONResponse(describe_fleet(await routers.statuses(model)))

    @app.get("/expert-load")
    async def expert_load(model: str = "") -> Response:
        first_cluster, *_ = clusters_of(await routers.statuses(model))
        reply = await routers.ask("ExpertLoad", ExpertLoadRequest(), first_cluster)
        prefill = _tokens_by_layer(reply.prefill)
        decode = _tokens_by_layer(reply.decode)
        return JSONResponse({"format_version": 1, "prefill": prefill, "decode": decode})

    @app.post("/workers/{worker_id}/drain")
    async def drain(worker_id: str, request: Request) -> Response:
        require_operator(request.scope)
        reply = await routers.ask("Drain", DrainRequest(worker_id=worker_id))
        warning = {"warning": reply.warning} if reply.warning else {}
        return JSONResponse({"id": worker_id, "state": "draining"} | warning)

    @app.post("/workers/{worker_id}/role/{role}")
    async def set_role(worker_id: str, role: str, request: Request) -> Response:
        """Turns a worker to prefill or to decode."""
        require_operator(request.scope)
        await routers.ask("SetRole", SetRoleRequest(worker_id=worker_id, role=role))
        return JSONResponse({"id": worker_id, "role": role})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        """Empties every worker's prefix cache, in memory and in every tier."""
        require_operator(request.scope)
        for cluster in clusters_of(await routers.statuses()):
            await routers.ask("ResetPrefixCache", ResetPrefixCacheRequest(), cluster)
        return JSONResponse({"success": True})


def _tokens_by_layer(counts: ExpertCounts) -> dict[int, list[int]]:
    return {layer: list(counts.layers[layer].tokens) for layer in sorted(counts.layers)}
