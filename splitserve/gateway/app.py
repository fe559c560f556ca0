"""The HTTP routes."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from splitserve import __version__
from splitserve.gateway.errors import ApiError
from splitserve.gateway.generation import GenerationResponse
from splitserve.gateway.replies import ChatWriter, CompletionWriter
from splitserve.gateway.requests import ChatBody, CompletionBody
from splitserve.gateway.routers import Routers
from splitserve.lifecycle import DRAIN_SECONDS, Listener
from splitserve.messages import to_json
from splitserve.network import join_address, listen, local_name
from splitserve.v1.router_pb2 import DrainRequest, ExpertLoadRequest, StatusRequest

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20


def make_app(routers: Routers) -> FastAPI:
    app = FastAPI(title="splitserve", version=__version__, openapi_url=None)
    started = int(time.time())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = ChatBody.parse(await _read_body(request))
        return GenerationResponse(routers, body, ChatWriter(body))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = CompletionBody.parse(await _read_body(request))
        return GenerationResponse(routers, body, CompletionWriter(body))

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
            log.info("request=%s outcome=rejected status=%d", secrets.token_hex(8), error.status)
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    return app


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


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles signals, the same way for every service


async def serve_gateway(host: str, port: int, routers: Sequence[str], listener: Listener) -> None:
    socket = listen(host, port, "--port")
    server = _Server(
        uvicorn.Config(
            make_app(Routers(routers)),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )
    listener.on_terminate(lambda: setattr(server, "should_exit", True))
    listener.ready(f"http://{join_address(local_name(host), socket.getsockname()[1])}", "gateway")
    await server.serve([socket])
    listener.leave()
