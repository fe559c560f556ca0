"""`splitserve bench kernels`."""

import json
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from splitserve.cli import flags
from splitserve.errors import UserError


def kernels(
    model: Annotated[
        str | None, Argument(help="A name or a folder. Without it, the random `bench` model.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, show_default="all cores")] = None,
    instruction_set: Annotated[str | None, Option(show_default="the fastest")] = None,
    rounds: Annotated[int, Option(min=1, help="Each figure is the median of this many.")] = 7,
    as_json: flags.AsJson = False,
) -> None:
    """Time the native kernels beside plain torch and this machine's ceilings."""
    from splitserve.bench.kernels import measure
    from splitserve.bench.models import open_weights
    from splitserve.worker.host import usable_cores

    instruction_set = _choose_instruction_set(instruction_set)
    with Console(stderr=True).status("Measuring, which takes about a minute"):
        config, weights = open_weights(model)
        report = measure(config, weights, instruction_set, threads or usable_cores(), rounds)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_tables(report)


def _choose_instruction_set(given: str | None) -> str:
    from splitserve.kernels.cpu.library import usable_instruction_sets

    usable = usable_instruction_sets()
    if not usable:
        raise UserError("The native CPU kernels were not built, so there is nothing to compare.")
    if given is None:
        return usable[-1]
    if given not in usable:
        raise UserError(f"--instruction-set must be one of {', '.join(usable)} on this machine.")
    return given


def _print_tables(report: dict[str, Any]) -> None:
    ceilings = report["ceilings"]
    print(
        f"{report['instruction_set']}, {report['threads']} threads. Ceilings: "
        f"{ceilings['gb_per_s']:.1f} GB/s reading, {ceilings['gflop_per_s']:.0f} GFLOP/s.\n"
    )
    steps = Table("tokens/s", *report["steps"][0]["tokens_per_s"], "speed-up", box=None)
    for row in report["steps"]:
        rates = (f"{rate:.0f}" for rate in row["tokens_per_s"].values())
        steps.add_row(row["work"], *rates, f"{row['speedup']:.1f} x")
    products = Table("matrix products", "kind", "GB/s", "GFLOP/s", "of the ceiling", box=None)
    for row in report["products"]:
        products.add_row(
            row["work"],
            row["products"],
            f"{row['gb_per_s']:.1f}",
            f"{row['gflop_per_s']:.0f}",
            f"{row['of_ceiling']:.0%} ({row['bound']})",
        )
    Console().print(steps, "", products)
