"""The HTTP routes."""

import asyncio
import logging
import secrets
import time
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve import __version__
from splitserve.config import GatewayConfig, Security
from splitserve.gateway.errors import ApiError
from splitserve.gateway.metrics import join_metrics
from splitserve.gateway.openai.chat_requests import ChatBody, TokenizeBody
from splitserve.gateway.openai.replies import ChatWriter, CompletionWriter
from splitserve.gateway.openai.requests import (
    MAX_BODY_BYTES,
    Body,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
)
from splitserve.gateway.page import page
from splitserve.gateway.server import HttpServer
from splitserve.gateway.streaming import GenerationResponse
from splitserve.gateway.upstream import Routers
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.messages import to_json
from splitserve.rpc.network import join_address, listen, local_name
from splitserve.rpc.security import admits, warn_if_open
from splitserve.telemetry.logs import log_request
from splitserve.v1.router_pb2 import (
    DetokenizeRequest,
    DrainRequest,
    ExpertLoadRequest,
    MetricsRequest,
    StatusRequest,
)

log = logging.getLogger(__name__)

_PARSE_INLINE_BYTES = 1 << 16

Parsed = TypeVar("Parsed", bound=Body)


class _Guard:
    def __init__(self, app: ASGIApp, security: Security) -> None:
        self._app, self._security = app, security

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key, path = dict(scope["headers"]).get(b"authorization"), scope["path"]
        if path == "/health" or admits(self._security, key, is_public=True):
            return await self._app(scope, receive, send)
        message = "This server needs its API key, as 'Authorization: Bearer KEY'."
        refusal = (
            page(401) if path == "/" else ApiError(401, message, code="invalid_api_key").response()
        )
        refusal.headers["WWW-Authenticate"] = "Bearer"
        await refusal(scope, receive, send)


def _takes(body: type[Body]) -> dict[str, Any]:
    """Routes parse their own bodies, so OpenAPI has to be told of them."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def make_app(routers: Routers, security: Security) -> FastAPI:
    app = FastAPI(title="splitserve", version=__version__, docs_url=None, redoc_url=None)
    started = int(time.time())
    if security.api_key:
        app.add_middleware(_Guard, security)

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat(request: Request) -> Response:
        body = await _parse(ChatBody, request)
        return GenerationResponse(routers, body, ChatWriter(body))

    @app.post("/v1/completions", openapi_extra=_takes(CompletionBody))
    async def complete(request: Request) -> Response:
        body = await _parse(CompletionBody, request)
        return GenerationResponse(routers, body, CompletionWriter(body))

    @app.post("/tokenize", openapi_extra=_takes(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        reply = await routers.ask("Tokenize", (await _parse(TokenizeBody, request)).to_grpc())
        tokens = list(reply.token_ids)
        return JSONResponse(
            {"tokens": tokens, "count": len(tokens), "max_model_len": reply.max_model_len}
        )

    @app.post("/detokenize", openapi_extra=_takes(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = await _parse(DetokenizeBody, request)
        asked = DetokenizeRequest(token_ids=body.tokens, model=body.model)
        return JSONResponse({"prompt": (await routers.ask("Detokenize", asked)).text})

    @app.get("/")
    async def status_page() -> Response:
        return page()

    @app.get("/metrics")
    async def metrics() -> Response:
        texts = [reply.text for reply in await routers.ask_all("Metrics", MetricsRequest())]
        joined = await asyncio.to_thread(join_metrics, texts)
        return Response(joined, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models() -> Response:
        model = (await routers.ask("Status", StatusRequest())).model
        entry = {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "splitserve",
            "max_model_len": model.max_model_len,
        }
        return JSONResponse({"object": "list", "data": [entry] if model.name else []})

    @app.get("/health")
    async def health() -> Response:
        if not await routers.any_serving():
            raise ApiError(503, "The cluster is not ready.")
        return JSONResponse({"status": "ready"})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(to_json(await routers.ask("Status", StatusRequest())))

    @app.get("/expert-load")
    async def expert_load() -> Response:
        reply = await routers.ask("ExpertLoad", ExpertLoadRequest())
        counts = {
            role: {
                i: list(layer.tokens) for i, layer in sorted(getattr(reply, role).layers.items())
            }
            for role in ("prefill", "decode")
        }
        return JSONResponse({"format_version": 1, **counts})

    @app.post("/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        await routers.ask("Drain", DrainRequest(worker_id=worker_id))
        return JSONResponse({"id": worker_id, "state": "draining"})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        if request.url.path.endswith("/completions"):  # no router will hear of it
            log_request(log, secrets.token_hex(8), outcome="rejected", status=error.status)
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    bodies = ChatBody, CompletionBody, TokenizeBody, DetokenizeBody
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


async def _parse(kind: type[Parsed], request: Request) -> Parsed:
    data = await _read_body(request)
    is_small = len(data) < _PARSE_INLINE_BYTES
    body = kind.parse(data) if is_small else await asyncio.to_thread(kind.parse, data)
    if isinstance(body, GenerationBody):
        body.request_id = body.request_id or request.headers.get("x-request-id", "")
    return body


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise ApiError(400, "The request's body was cut short.") from None
    return bytes(body)


async def run_gateway(config: GatewayConfig, supervisor: Supervisor) -> None:
    """Serves until the gateway has drained, or until it is cancelled."""
    warn_if_open(config.security, config.host, "--api-key")
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(config.host, config.port, "--port"))
        routers = Routers(config.routers, config.security, config.timeouts)
        stack.push_async_callback(routers.close)
        server = HttpServer(make_app(routers, config.security), config)
        supervisor.on_terminate(server.drain)
        scheme = "https" if config.security.ssl_certfile else "http"
        address = join_address(local_name(config.host), listener.getsockname()[1])
        supervisor.ready(f"{scheme}://{address}", "gateway")
        await server.serve_on(listener)
