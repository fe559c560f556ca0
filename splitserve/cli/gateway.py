"""`splitserve gateway`."""

import functools

from splitserve.cli import flags


@flags.with_flag_groups
def gateway(
    service: flags.ServiceFlags,
    router: flags.Routers = None,
    host: flags.Host = flags.DEFAULT_HOST,
    port: flags.Port = flags.DEFAULT_PORT,
    api_key: flags.ApiKey = None,
    ssl_ca_certs: flags.CaCerts = None,
    launcher_fd: flags.LauncherFd = None,
) -> None:
    """Run a gateway: the OpenAI-compatible HTTP API in front of the routers."""
    routers = flags.router_addresses(router)
    security = service.start("gateway", api_key, ssl_ca_certs)

    from splitserve.gateway.app import serve_gateway
    from splitserve.launch.process import run_service

    run_service(functools.partial(serve_gateway, host, port, routers, security), launcher_fd)
