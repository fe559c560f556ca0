"""`splitserve plan`."""

import json
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from splitserve.cli.flags import with_flag_groups
from splitserve.config import EngineConfig, Role
from splitserve.errors import UserError
from splitserve.kernels.sizes import GIB, readable
from splitserve.layout import Layout
from splitserve.planner.cards import card_named, parse_memory

if TYPE_CHECKING:
    from splitserve.launch.plan_report import RankReport, WorkerReport

_MIB = 1 << 20

_BAR_WIDTH = 20
# Each part of the bar has a character and a colour.
_BAR_PARTS = {"weights": ("█", "blue"), "buffers": ("▒", "yellow"), "cache": ("░", "green")}


@with_flag_groups
def plan(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    device_memory: Annotated[str, Option(help="For each rank: a size such as 141GiB, or H200.")],
    engine_config: EngineConfig,
    prefill: Annotated[list[str] | None, Option(help="A prefill worker's layout.")] = None,
    decode: Annotated[list[str] | None, Option(help="A decode worker's layout.")] = None,
    devices: Annotated[Literal["gpu", "cpu"], Option(help="What the ranks compute on.")] = "gpu",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show each rank's memory under a layout, from the config alone. Fails if it does not fit."""
    from splitserve.kernels.select import backend_to_plan_for
    from splitserve.launch.plan_report import plan_workers

    workers = _workers(prefill or [], decode or [])
    backend = backend_to_plan_for(devices, parse_memory(device_memory))
    card = card_named(device_memory) if devices == "gpu" else None
    report = plan_workers(model, workers, engine_config, backend, card)
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        print(f"{report.parameters:,} parameters, {report.kv_bytes_per_token:,} KV bytes a token")
        for worker in report.workers:
            _print_heading(worker)
            _print_table(worker)
            _print_estimates(worker)
    if report.problems:
        raise UserError("\n".join(report.problems))


def _workers(prefill: list[str], decode: list[str]) -> list[tuple[Role, Layout]]:
    """Reads --prefill and --decode. If they name no worker, these are the ones that `up` starts."""
    if not prefill and not decode:
        return [("prefill", Layout()), ("decode", Layout())]
    if prefill == ["none"] and not decode:
        return [("decode", Layout())]
    workers: list[tuple[Role, Layout]] = []
    workers += [("prefill", Layout.parse(text)) for text in prefill if text != "none"]
    workers += [("decode", Layout.parse(text)) for text in decode]
    return workers


def _print_heading(worker: "WorkerReport") -> None:
    facts = [f"cache of {worker.kv_tokens:,} tokens" if worker.kv_tokens else "does not fit"]
    if worker.redundant_experts:
        facts.append(f"{worker.redundant_experts} redundant experts a layer")
    print(f"\n{worker.role} {worker.layout}: {', '.join(facts)}")


def _print_table(worker: "WorkerReport") -> None:
    is_large = worker.usable_bytes >= 4 * GIB
    unit = GIB if is_large else _MIB
    unit_name = "GiB" if is_large else "MiB"
    table = Table("ranks", "layers", box=None, pad_edge=False)
    for heading in ("weights", "work", "comm", f"KV {unit_name}"):
        table.add_column(heading, justify="right")
    table.add_column(f"of {readable(worker.usable_bytes)}", no_wrap=True)

    # Neighbouring ranks that have the same figures share a row.
    for rank, group in groupby(range(len(worker.ranks)), key=lambda index: worker.ranks[index]):
        indices = list(group)
        sizes = [rank.weight_bytes, rank.workspace_bytes, rank.communication_bytes, rank.kv_bytes]
        table.add_row(
            _span(indices[0], indices[-1]),
            _span(*rank.layers),
            *(f"{size / unit:.2f}" for size in sizes),
            _bar(rank, worker.usable_bytes),
        )
    legend = [Text(f"{mark} {part}  ", style) for part, (mark, style) in _BAR_PARTS.items()]
    Console().print(table, Text.assemble(*legend))


def _print_estimates(worker: "WorkerReport") -> None:
    steps = worker.estimated_steps
    if not steps:
        return
    print(f"Estimated step, with {steps[0].context:,} tokens in each stream (not measured):")
    for step in steps:
        line = f"  {step.ms:6.1f} ms for {step.streams:>3} in each replica"
        if step.ms_with_ep_1 is not None:
            line += f", or {step.ms_with_ep_1:.1f} ms with ep=1"
        print(line)


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _bar(rank: "RankReport", usable_bytes: int) -> Text:
    sizes = {
        "weights": rank.weight_bytes,
        "buffers": rank.workspace_bytes + rank.communication_bytes,
        "cache": rank.kv_bytes,
    }
    bar = Text()
    total_bytes = 0
    for part, (mark, style) in _BAR_PARTS.items():
        total_bytes += sizes[part]
        end = min(_BAR_WIDTH, round(_BAR_WIDTH * total_bytes / max(usable_bytes, 1)))
        bar.append(mark * (end - len(bar)), style)
    bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")
    if total_bytes > usable_bytes:
        bar.append(" over", "red")
    return bar
