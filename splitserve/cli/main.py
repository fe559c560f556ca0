"""The command table, and the one place where errors become messages and exit codes."""

import os
import sys
from typing import Any

import typer

from splitserve import __version__
from splitserve.cli import (
    chat,
    doctor,
    drain,
    expert_load,
    gateway,
    health,
    kernels,
    plan,
    router,
    status,
    up,
    worker,
)
from splitserve.cli.bench import commands as bench
from splitserve.errors import UserError
from splitserve.telemetry.logs import set_up_logging

app = typer.Typer(
    help="Serve DeepSeek-style models with prefill and decode apart.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
for command in (
    up.up,
    chat.chat,
    status.status,
    drain.drain,
    plan.plan,
    expert_load.expert_load,
    doctor.doctor,
    health.health,
    worker.prefill,
    worker.decode,
    router.router,
    gateway.gateway,
):
    app.command()(command)
app.add_typer(bench.app, name="bench")
app.add_typer(kernels.app, name="kernels")


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, version: bool = typer.Option(False, "--version")) -> None:
    if version:
        print(f"splitserve {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
    set_up_logging(context.invoked_subcommand or "splitserve")


def _with_variables(command: Any) -> Any:
    """Lets every flag come from SPLITSERVE_ and its name, whichever command it belongs to."""
    for parameter in command.params:
        if not getattr(parameter, "hidden", False):
            name = max(parameter.opts, key=len).lstrip("-").replace("-", "_")
            parameter.envvar = f"SPLITSERVE_{name.upper()}"
    for inner in getattr(command, "commands", {}).values():
        _with_variables(inner)
    return command


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions anyway
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # the watchdog says it better
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        command = typer.main.get_command(app)
        for inner in command.commands.values():  # type: ignore[attr-defined]
            _with_variables(inner)
        code = command(prog_name="splitserve", standalone_mode=False)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except typer.TyperException as error:
        print(f"Error: {error.format_message().rstrip('.')}. See --help.", file=sys.stderr)
        code = 2
    except (typer.Abort, KeyboardInterrupt):
        code = 130
    sys.exit(code)
