"""Puts a gateway together and runs it.

A request passes the key check (auth.py) and reaches a route of its dialect, which reads the body
(bodies.py) and translates it for the router. The answer comes from a router that has its model
(upstream.py), and is sent whole or as a stream (streaming.py), in the dialect's own format. A
gateway that is told to leave takes no more connections, finishes its requests, and returns.
"""

import logging
import secrets
from contextlib import AsyncExitStack
from functools import partial

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from splitserve import __version__
from splitserve.config import GatewayConfig, HttpConfig, Security
from splitserve.gateway.anthropic.routes import ANTHROPIC
from splitserve.gateway.auth import RequireApiKey
from splitserve.gateway.bodies import add_body_schemas
from splitserve.gateway.dialect import dialect_of
from splitserve.gateway.errors import ApiError
from splitserve.gateway.metrics import own_metrics
from splitserve.gateway.openai.routes import OPENAI
from splitserve.gateway.operator_routes import add_operator_routes
from splitserve.gateway.responses.routes import RESPONSES
from splitserve.gateway.root_path import StripRootPath
from splitserve.gateway.server import HttpServer
from splitserve.gateway.status_page.routes import add_status_page
from splitserve.gateway.tracing import TraceRequests
from splitserve.gateway.upstream import Routers
from splitserve.rpc.lifecycle import Supervisor, run_until_first
from splitserve.rpc.network import join_address, listen, local_name
from splitserve.rpc.probes import serving_probes
from splitserve.rpc.security import Keyring, warn_if_open
from splitserve.telemetry.logs import log_request
from splitserve.telemetry.traces import NO_TRACES, Tracer, tracing

log = logging.getLogger(__name__)

# The first dialect also words the errors of the paths that belong to none.
DIALECTS = [OPENAI, RESPONSES, ANTHROPIC]

_PLAIN_HTTP = HttpConfig()


async def run_gateway(config: GatewayConfig, supervisor: Supervisor) -> None:
    """Serves until the gateway has drained, or until it is cancelled."""
    warn_if_open(config.security, config.host, "--api-key")
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(config.host, config.port, "--port"))
        routers = Routers(config.routers, config.security, config.timeouts)
        stack.push_async_callback(routers.close)
        tracer = await stack.enter_async_context(tracing("gateway", config.logs))
        server = HttpServer(make_app(routers, config.security, config.http, tracer), config)
        probes = await stack.enter_async_context(serving_probes(config.host, config.metrics_port))
        probes.is_ready = lambda: routers.is_any_known_to_serve and not server.should_exit
        probes.metrics = partial(own_metrics, routers)
        supervisor.on_terminate(server.drain)
        scheme = "https" if config.security.ssl_certfile else "http"
        address = join_address(local_name(config.host), listener.getsockname()[1])
        supervisor.ready(f"{scheme}://{address}", "gateway")
        await run_until_first(server.serve_on(listener), routers.discovery.run())


def make_app(
    routers: Routers, security: Security, http: HttpConfig = _PLAIN_HTTP, tracer: Tracer = NO_TRACES
) -> FastAPI:
    app = FastAPI(title="splitserve", version=__version__, docs_url=None, redoc_url=None)
    # Each middleware goes outside those before it. A browser's preflight request has no key.
    if security.has_client_keys:
        app.add_middleware(RequireApiKey, Keyring(security), DIALECTS)
    if tracer is not NO_TRACES:
        paths = {path for dialect in DIALECTS for path in dialect.generation_paths}
        app.add_middleware(TraceRequests, tracer, paths)
    if http.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=http.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    if http.prefix:
        app.add_middleware(StripRootPath, http.prefix)
        app.servers = [{"url": http.prefix}]
    for dialect in DIALECTS:
        dialect.add_routes(app, routers)
    add_status_page(app)
    add_operator_routes(app, routers)
    app.exception_handler(ApiError)(_refuse)
    app.exception_handler(HTTPException)(_refuse_unknown_route)
    add_body_schemas(app, [body for dialect in DIALECTS for body in dialect.bodies])
    return app


async def _refuse(request: Request, error: ApiError) -> Response:
    dialect = dialect_of(request.url.path, DIALECTS)
    # Routers log the outcome of every other generation request, but none hears of this one.
    if request.url.path in dialect.generation_paths:
        log_request(log, secrets.token_hex(8), outcome="rejected", status=error.status)
    return error.response(dialect.error_body)


async def _refuse_unknown_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.url.path}"
    dialect = dialect_of(request.url.path, DIALECTS)
    response = ApiError(error.status_code, message).response(dialect.error_body)
    response.headers.update(error.headers or {})
    return response
