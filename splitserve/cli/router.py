"""`splitserve router`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.cli.flags import RouterFlags, ServiceFlags, with_flag_groups
from splitserve.jsonfile import read_text
from splitserve.rpc.lifecycle import Supervisor


@with_flag_groups
def router(
    routing: RouterFlags,
    service: ServiceFlags,
    host: flags.Host = flags.DEFAULT_HOST,
    grpc_port: flags.GrpcPort = flags.DEFAULT_GRPC_PORT,
    wait_for_workers: Annotated[
        int, Option(min=0, help="Report healthy only once this many workers have joined.")
    ] = 0,
    api_key: flags.ApiKey = None,
    ssl_ca_certs: flags.CaCerts = None,
    inner_port: Annotated[int | None, Option(hidden=True)] = None,
    launcher_fd: flags.LauncherFd = None,
) -> None:
    """Run a router: the public gRPC service, which workers join."""
    from splitserve.launch.process import run_service
    from splitserve.router.membership import ModelOverrides
    from splitserve.router.serve import RouterSettings, serve_router
    from splitserve.router.service import RequestLimits

    async def serve(supervisor: Supervisor) -> None:
        overrides = ModelOverrides(routing.served_model_name, _template(routing.chat_template))
        settings = RouterSettings(
            host=host,
            grpc_port=grpc_port,
            policy=routing.routing_policy,
            overrides=overrides,
            limits=RequestLimits(routing.max_queued_requests, routing.stall_timeout),
            awaited_workers=wait_for_workers,
            redis=routing.redis,
            redis_namespace=routing.redis_namespace,
            security=service.start("router", api_key, ssl_ca_certs),
            inner_port=inner_port,
        )
        await serve_router(settings, supervisor)

    run_service(serve, launcher_fd)


def _template(given: str | None) -> str | None:
    from splitserve.text.template import ChatTemplate

    if given is None:
        return None
    source = given if "{" in given else read_text(Path(given).expanduser())
    ChatTemplate(source, {})  # a syntax error should stop the start, not the first request
    return source
