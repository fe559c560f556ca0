"""`splitserve gateway`."""

import functools

from splitserve.cli import flags


def gateway(
    router: flags.Routers = None,
    host: flags.Host = flags.DEFAULT_HOST,
    port: flags.Port = flags.DEFAULT_PORT,
    launcher_fd: flags.LauncherFd = None,
) -> None:
    """Run a gateway: the OpenAI-compatible HTTP API in front of the routers."""
    routers = flags.router_addresses(router)

    from splitserve.cli.service import run_service
    from splitserve.gateway.app import serve_gateway

    run_service(functools.partial(serve_gateway, host, port, routers), launcher_fd)
