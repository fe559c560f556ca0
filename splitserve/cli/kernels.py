"""`splitserve kernels compile`."""

import json
import os
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Argument, Option

from splitserve.cli.flags import with_flag_groups
from splitserve.config import EngineConfig, KernelCache
from splitserve.errors import UserError
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.targets import TARGETS, find_target
from splitserve.layout import Layout, RankCoords

app = typer.Typer(help="Work with the GPU kernels.")


@app.command("compile")
@with_flag_groups
def compile_kernels(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    target: Annotated[str, Option(help=f"One of {', '.join(TARGETS)}.")],
    memory: EngineConfig,
    layout: Annotated[str, Option(help="The worker's layout.")] = "tp=1",
    kernel_cache: KernelCache = None,
    only: Annotated[str, Option(help="Compile only variants with this in their name.")] = "",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Compile every GPU kernel that a worker with these flags needs. It needs no GPU."""
    from splitserve.checkpoint.hub import find_config
    from splitserve.kernels.gpu.store import KernelStore
    from splitserve.models.registry import read_config
    from splitserve.planner.plan import why_illegal

    card, sizes, config = find_target(target), Layout.parse(layout), read_config(find_config(model))
    if problem := why_illegal(config, sizes):
        raise UserError(f"The layout {sizes} cannot work: {problem}.")
    store = KernelStore(kernel_cache)
    os.environ["TRITON_INTERPRET"] = "0"
    try:
        from splitserve.executor.rehearsal import ModelRehearsal
        from splitserve.kernels.gpu.compiler import Compiler
        from splitserve.kernels.gpu.loading import list_variants
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. Install the version that the workers have.") from None

    engine_config = TritonBackend(memory=0).with_defaults(memory)
    places = [RankCoords(sizes, rank) for rank in range(sizes.stage_ranks)]
    distinct = {(p.tp_index, p.rank % sizes.expert_slices): p for p in places}.values()
    listed = {
        v: None
        for coords in distinct
        for v in list_variants(card, ModelRehearsal(config, coords, engine_config))
    }
    variants = sorted((v for v in listed if only in v.name), key=lambda variant: variant.name)
    if not variants:
        raise UserError(f"No variant has {only!r} in its name.")
    errors, compiler = Console(stderr=True), Compiler(card, store)
    shown = track(variants, "Compiling", console=errors, disable=not errors.is_terminal)
    reports = [compiler.report(variant) for variant in shown]
    if as_json:
        print(json.dumps({"kernels": [asdict(report) for report in reports]}, indent=2))
    else:
        table = Table("variant", "shared", "registers", "spilled", box=None, pad_edge=False)
        for r in reports:
            table.add_row(r.name, *(f"{n:,}" for n in (r.shared_bytes, r.registers, r.spill_bytes)))
        Console().print(table)
        print(f"{len(reports)} variants are in {store.folder}; {store.compiled} are new.")
    if large := [report.name for report in reports if report.shared_bytes > card.shared_bytes]:
        raise UserError(
            f"{', '.join(large)} need more than the {card.shared_bytes:,} bytes of shared memory "
            f"that {target} has. A bfloat16 model and cache need the least."
        )
