"""`splitserve kernels compile`."""

import json
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Argument, Option

from splitserve.cli.flags import with_flag_groups
from splitserve.config import EngineConfig, KernelCache
from splitserve.kernels.gpu.targets import TARGETS, find_target
from splitserve.layout import Layout

if TYPE_CHECKING:
    from splitserve.launch.precompile import CompiledKernels

app = typer.Typer(help="Work with the GPU kernels.")


@app.command("compile")
@with_flag_groups
def compile_kernels(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    target: Annotated[str, Option(help=f"One of {', '.join(TARGETS)}.")],
    engine_config: EngineConfig,
    layout: Annotated[str, Option(help="The worker's layout.")] = "tp=1",
    kernel_cache: KernelCache = None,
    only: Annotated[str, Option(help="Compile only variants with this in their name.")] = "",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Compile every GPU kernel that a worker with these flags needs. It needs no GPU."""
    from splitserve.launch.precompile import precompile

    stderr = Console(stderr=True)
    compiled = precompile(
        model,
        find_target(target),
        Layout.parse(layout),
        engine_config,
        kernel_cache=kernel_cache,
        name_contains=only,
        track=partial(
            track, description="Compiling", console=stderr, disable=not stderr.is_terminal
        ),
    )
    if as_json:
        print(json.dumps({"kernels": [asdict(report) for report in compiled.reports]}, indent=2))
    else:
        _print_table(compiled)
    compiled.check_shared_memory()


def _print_table(compiled: "CompiledKernels") -> None:
    table = Table("variant", "shared", "registers", "spilled", box=None, pad_edge=False)
    for report in compiled.reports:
        table.add_row(
            report.name,
            f"{report.shared_bytes:,}",
            f"{report.registers:,}",
            f"{report.spill_bytes:,}",
        )
    Console().print(table)
    print(
        f"{len(compiled.reports)} variants are in {compiled.folder}; "
        f"{compiled.newly_compiled} are new."
    )
