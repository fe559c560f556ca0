"""`splitserve prefill` and `splitserve decode`."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.config import Role, WorkerConfig
from splitserve.telemetry.logs import set_up_logging


def _worker_command(role: Role, summary: str) -> flags.Command:
    """Makes the command for a role. Both roles take the same flags."""

    def command(
        config: WorkerConfig,
        _start: flags.ModelStartFlags,
        vllm: flags.VllmFlags,
        model: flags.Model = None,
        router: flags.Routers = None,
        layout: Annotated[
            str | None, Option(help="How ranks divide the model.", show_default="tp=1")
        ] = None,
        launcher_fd: flags.LauncherFd = None,
    ) -> None:
        from splitserve.launch.process import run_service
        from splitserve.launch.ranks import run_worker_or_its_ranks

        config = replace(
            config,
            role=role,
            model=model,
            layout=vllm.layout(layout, "--layout"),
            routers=flags.router_addresses(router),
        )
        set_up_logging(role, config.logs)
        run_service(partial(run_worker_or_its_ranks, config), launcher_fd)

    command.__name__ = role
    command.__doc__ = summary
    # Clients never call a worker, so it has no use for their keys.
    return flags.with_flag_groups(command, without=["api_key", "tenants"])


prefill = _worker_command(
    "prefill", "Run a prefill worker, which computes prompts for decode workers."
)
decode = _worker_command("decode", "Run a decode worker, which generates tokens.")
