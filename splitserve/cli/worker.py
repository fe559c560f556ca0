"""`splitserve prefill` and `splitserve decode`."""

import sys
from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.config import Role, WorkerConfig
from splitserve.distributed.environment import has_rank
from splitserve.layout import Layout
from splitserve.rpc.lifecycle import Supervisor
from splitserve.telemetry.logs import set_up_logging


def _command(role: Role, summary: str) -> flags.Command:
    def command(
        config: WorkerConfig,
        vllm: flags.VllmFlags,
        model: flags.Model = None,
        router: flags.Routers = None,
        layout: Annotated[
            str | None, Option(help="How ranks divide the model.", show_default="tp=1")
        ] = None,
        log_format: flags.LogFormatFlag = "text",
        launcher_fd: flags.LauncherFd = None,
    ) -> None:
        from splitserve.launch.process import run_service

        config = replace(
            config,
            role=role,
            model=model,
            layout=Layout.parse(vllm.layout(layout, "--layout")),
            routers=flags.router_addresses(router),
        )
        set_up_logging(role, log_format)
        run_service(partial(_serve, config), launcher_fd)

    command.__name__ = role
    command.__doc__ = summary
    return flags.with_flag_groups(command, without=["api_key"])


prefill = _command("prefill", "Run a prefill worker, which computes prompts for decode workers.")
decode = _command("decode", "Run a decode worker, which generates tokens.")


async def _serve(config: WorkerConfig, supervisor: Supervisor) -> None:
    if config.layout.ranks > 1 and not has_rank():
        from splitserve.launch.ranks import supervise_ranks
        from splitserve.worker.preflight import preflight

        preflight(config)
        own = sys.argv[sys.argv.index(config.role) + 1 :]
        arguments = [word for word in own if not word.startswith("--launcher-fd=")]
        supervise_ranks(config.role, config.layout.ranks, arguments, supervisor)

    from splitserve.worker.run import run_worker

    await run_worker(config, supervisor)
