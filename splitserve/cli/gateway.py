"""`splitserve gateway`."""

from dataclasses import replace
from functools import partial

from splitserve.cli import flags
from splitserve.config import GatewayConfig
from splitserve.telemetry.logs import set_up_logging


@flags.with_flag_groups
def gateway(
    config: GatewayConfig,
    _start: flags.StartFlags,
    router: flags.Routers = None,
    launcher_fd: flags.LauncherFd = None,
) -> None:
    """Run a gateway: the HTTP APIs of OpenAI and Anthropic, in front of the routers."""
    config = replace(config, routers=flags.router_addresses(router))
    set_up_logging("gateway", config.logs)

    from splitserve.gateway.app import run_gateway
    from splitserve.launch.process import run_service

    run_service(partial(run_gateway, config), launcher_fd)
