"""The plain HTTP port of --metrics-port, for a kubelet and for Prometheus.

It is served on the service's own event loop, so `/live` stops answering if that loop hangs.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from prometheus_client.core import Metric

from splitserve.rpc.network import listen
from splitserve.telemetry.metrics import CONTENT_TYPE, exposition, process_metrics

_SHUTDOWN_SECONDS = 0.1


@dataclass
class Probes:
    """A service replaces these once it has started."""

    is_ready: Callable[[], bool] = lambda: False
    metrics: Callable[[], Iterable[Metric] | Awaitable[Iterable[Metric]]] = tuple


@asynccontextmanager
async def serving_probes(host: str, port: int | None) -> AsyncIterator[Probes]:
    probes = Probes()
    if port is None:
        yield probes
        return
    # The import is slow, and most processes do without it.
    from aiohttp import web

    async def live(_: web.Request) -> web.Response:
        return web.json_response({"status": "live"})

    async def health(_: web.Request) -> web.Response:
        if probes.is_ready():
            return web.json_response({"status": "ready"})
        return web.json_response({"status": "not ready"}, status=503)

    async def metrics(_: web.Request) -> web.Response:
        families = probes.metrics()
        if isinstance(families, Awaitable):
            families = await families
        body = exposition([*process_metrics(), *families])
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.add_routes(
        [web.get("/live", live), web.get("/health", health), web.get("/metrics", metrics)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    with listen(host, port, "--metrics-port") as listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield probes
        finally:
            await runner.cleanup()
