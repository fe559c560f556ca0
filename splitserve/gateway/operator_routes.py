"""The routes for those who run the cluster: health, status, metrics, expert load, drains, resets.

FastAPI publishes a route's name and docstring in the OpenAPI document.
"""

import asyncio

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from splitserve import __version__
from splitserve.gateway.callers import require_operator
from splitserve.gateway.errors import ApiError
from splitserve.gateway.metrics import join_metrics
from splitserve.gateway.upstream import Routers
from splitserve.rpc.messages import to_json
from splitserve.v1.common_pb2 import ExpertCounts
from splitserve.v1.router_pb2 import (
    DrainRequest,
    ExpertLoadRequest,
    MetricsRequest,
    ResetPrefixCacheRequest,
    StatusRequest,
)

HEALTH_PATH = "/health"


def add_operator_routes(app: FastAPI, routers: Routers) -> None:
    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        require_operator(request.scope)
        replies = await routers.ask_all(
            "Metrics", MetricsRequest(), routers.timeouts.router_metrics
        )
        joined = await asyncio.to_thread(join_metrics, [reply.text for reply in replies])
        return Response(joined, media_type="text/plain; version=0.0.4")

    @app.get(HEALTH_PATH)
    async def health() -> Response:
        if not await routers.any_serving():
            raise ApiError(503, "The cluster is not ready.")
        return JSONResponse({"status": "ready"})

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(to_json(await routers.ask("Status", StatusRequest())))

    @app.get("/expert-load")
    async def expert_load() -> Response:
        reply = await routers.ask("ExpertLoad", ExpertLoadRequest())
        prefill = _tokens_by_layer(reply.prefill)
        decode = _tokens_by_layer(reply.decode)
        return JSONResponse({"format_version": 1, "prefill": prefill, "decode": decode})

    @app.post("/workers/{worker_id}/drain")
    async def drain(worker_id: str, request: Request) -> Response:
        require_operator(request.scope)
        reply = await routers.ask("Drain", DrainRequest(worker_id=worker_id))
        warning = {"warning": reply.warning} if reply.warning else {}
        return JSONResponse({"id": worker_id, "state": "draining"} | warning)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        """Empties every worker's prefix cache, in memory and in every tier."""
        require_operator(request.scope)
        await routers.ask("ResetPrefixCache", ResetPrefixCacheRequest())
        return JSONResponse({"success": True})


def _tokens_by_layer(counts: ExpertCounts) -> dict[int, list[int]]:
    return {layer: list(counts.layers[layer].tokens) for layer in sorted(counts.layers)}
