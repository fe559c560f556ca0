"""The command table, and the one place where errors become messages and exit codes."""

import logging
import os
import sys

import typer

from splitserve import __version__
from splitserve.cli import (
    bench,
    chat,
    drain,
    expert_load,
    gateway,
    kernels,
    plan,
    router,
    status,
    up,
    worker,
)
from splitserve.errors import UserError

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
    up.up, chat.chat, status.status, drain.drain, plan.plan,
    expert_load.expert_load,
    worker.prefill, worker.decode, router.router, gateway.gateway
):  # fmt: skip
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
    _set_up_logging(context.invoked_subcommand or "splitserve")


def _set_up_logging(name: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s {name}: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("splitserve")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions anyway
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # the watchdog says it better
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        code = app(prog_name="splitserve", standalone_mode=False)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except typer.TyperException as error:
        print(f"Error: {error.format_message().rstrip('.')}. See --help.", file=sys.stderr)
        code = 2
    except (typer.Abort, KeyboardInterrupt):
        code = 130
    sys.exit(code)
