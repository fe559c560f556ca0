"""`splitserve router`."""

from functools import partial

from splitserve.cli import flags
from splitserve.config import RouterConfig
from splitserve.telemetry.logs import set_up_logging


@flags.with_flag_groups
def router(
    config: RouterConfig,
    _start: flags.StartFlags,
    launcher_fd: flags.LauncherFd = None,
) -> None:
    """Run a router: the public gRPC service, which workers join."""
    from splitserve.launch.process import run_service
    from splitserve.router.serve import run_router

    set_up_logging("router", config.logs)
    run_service(partial(run_router, config), launcher_fd)
