"""The command table, and the one place where errors become messages and exit codes."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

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
    role,
    router,
    status,
    up,
    worker,
)
from splitserve.cli.bench import commands as bench
from splitserve.cli.launch_line import SERVICES, LaunchLine, LaunchLineError
from splitserve.cli.variables import add_variables
from splitserve.config import LogConfig
from splitserve.errors import UserError
from splitserve.launch.command_line import variable_name
from splitserve.telemetry.logs import set_up_logging

log = logging.getLogger(__name__)

_HELP_FLAGS = {"-h", "--help"}
_EXIT_BAD_USAGE = 2
_EXIT_INTERRUPTED = 130

_LIBRARY_SETTINGS = {
    # gRPC need not log its errors, because they reach us as exceptions.
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # The watchdog reports a lost rank more clearly than torch's warnings do.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TOKENIZERS_PARALLELISM": "false",
}

app = typer.Typer(
    help="Serve DeepSeek-style models with prefill and decode apart.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": sorted(_HELP_FLAGS, key=len),
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
for function in (
    up.up,
    chat.chat,
    status.status,
    drain.drain,
    role.role,
    plan.plan,
    expert_load.expert_load,
    doctor.doctor,
    health.health,
    worker.prefill,
    worker.decode,
    router.router,
    gateway.gateway,
):
    app.command()(function)
app.command("serve", help="The same as up.")(up.up)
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


def build_command() -> Any:
    """Builds the `splitserve` command, with a variable for every flag of its subcommands."""
    root: Any = typer.main.get_command(app)
    for subcommand in root.commands.values():
        add_variables(subcommand)
    return root


def _in_own_flags(root: Any, arguments: Sequence[str]) -> Sequence[str]:
    """Rewrites a command that starts a service, and logs which of its flags are not needed."""
    if not arguments or arguments[0] not in SERVICES or _HELP_FLAGS & set(arguments):
        return arguments
    service, *rest = arguments
    line = LaunchLine(root.commands, service, rest)
    form = line.value_of("--log-format") or os.environ.get(variable_name("--log-format"))
    set_up_logging(service, LogConfig("json" if form == "json" else "text"))
    for remark in line.remarks:
        log.info("%s", remark)
    return [service, *line.arguments]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the command that `arguments` name. They default to this process's own."""
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        root = build_command()
        words = _in_own_flags(root, sys.argv[1:] if arguments is None else arguments)
        code = root(words, prog_name="splitserve", standalone_mode=False)
    except LaunchLineError as error:
        print(f"Error: {error}", file=sys.stderr)
        code = _EXIT_BAD_USAGE
    except UserError as error:
        sys.exit(f"Error: {error}")
    except typer.TyperException as error:
        print(f"Error: {error.format_message().rstrip('.')}. See --help.", file=sys.stderr)
        code = _EXIT_BAD_USAGE
    except (typer.Abort, KeyboardInterrupt):
        code = _EXIT_INTERRUPTED
    sys.exit(code)
