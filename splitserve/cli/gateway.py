"""`splitserve gateway`."""

from dataclasses import replace
from functools import partial

from splitserve.cli import flags
from splitserve.config import GatewayConfig
from splitserve.telemetry.logs import set_up_logging


@flags.with_flag_groups
def gateway(
    config: GatewayConfig,
    router: flags.Routers = None,
    log_format: flags.LogFormatFlag = "text",
    launcher_fd: flags.LauncherFd = None,
) -> None:
    """Run a gateway: the OpenAI-compatible HTTP API in front of the routers."""
    config = replace(config, routers=flags.router_addresses(router))
    set_up_logging("gateway", log_format)

    from splitserve.gateway.app import run_gateway
    from splitserve.launch.process import run_service

    run_service(partial(run_gateway, config), launcher_fd)
