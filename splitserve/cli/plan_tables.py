"""What `splitserve plan` prints without --json."""

from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from splitserve.kernels.sizes import GIB, readable
from splitserve.launch.plan_report import RankReport, WorkerReport
from splitserve.simulation.answer import PlanAnswer, SizingReport
from splitserve.simulation.layouts import RankedLayout
from splitserve.simulation.sizing import Load

_MIB = 1 << 20

_BAR_WIDTH = 20
# Each part of the bar has a character and a colour.
_BAR_PARTS = {"weights": ("█", "blue"), "buffers": ("▒", "yellow"), "cache": ("░", "green")}


def print_answer(answer: PlanAnswer) -> None:
    report = answer.memory
    print(f"{report.parameters:,} parameters, {report.kv_bytes_per_token:,} KV bytes a token")
    if answer.layouts:
        _print_layouts(answer.layouts, answer.load)
    else:
        for worker in report.workers:
            _print_heading(worker)
            _print_table(worker)
            _print_estimates(worker)
    if answer.sizing:
        _print_sizing(answer.sizing, answer.load)


def _print_layouts(layouts: list[RankedLayout], load: Load) -> None:
    has_estimates = layouts[0].output_tokens_per_s is not None
    if has_estimates:
        print(
            f"Best first, by output tokens a second with {load.input_len:,} in and "
            f"{load.output_len:,} out (estimated, not measured):"
        )
    else:
        print("Best first, by cache. Name a card in --device-memory to rank them by speed.")
    table = Table("layout", box=None, pad_edge=False)
    rates = ["output/s as decode", "prompt/s as prefill"] if has_estimates else []
    for heading in ["workers", "cache tokens", *rates]:
        table.add_column(heading, justify="right")
    for each in layouts:
        figures = [each.workers, each.total_kv_tokens]
        if has_estimates:
            figures += [each.output_tokens_per_s or 0, each.prompt_tokens_per_s or 0]
        table.add_row(str(each.layout), *(f"{figure:,}" for figure in figures))
    Console().print(table)


def _print_sizing(report: SizingReport, load: Load) -> None:
    sizing = report.sizing
    print(
        f"\n{load.rate:g} requests a second, of {load.input_len:,} tokens in and "
        f"{load.output_len:,} out, need {report.devices:,} devices:"
    )
    if report.prefill_layout:
        print(f"  prefill  {sizing.prefill_workers:,} x {report.prefill_layout}")
    print(f"  decode   {sizing.decode_workers:,} x {report.decode_layout}")
    print(f"  TTFT     {sizing.ttft_median_ms:,.0f} ms, and {sizing.ttft_p99_ms:,.0f} ms at p99")
    print(f"  ITL      {sizing.itl_p99_ms:,.1f} ms at p99")
    if report.costs == "measured":
        print("This is a simulation, with the costs that the cluster at --url has measured.")
    else:
        print("This is a simulation, with costs estimated from the card's peaks (not measured).")


def _print_heading(worker: WorkerReport) -> None:
    facts = [f"cache of {worker.kv_tokens:,} tokens" if worker.kv_tokens else "does not fit"]
    if worker.redundant_experts:
        facts.append(f"{worker.redundant_experts} redundant experts a layer")
    print(f"\n{worker.role} {worker.layout}: {', '.join(facts)}")


def _print_table(worker: WorkerReport) -> None:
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


def _print_estimates(worker: WorkerReport) -> None:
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


def _bar(rank: RankReport, usable_bytes: int) -> Text:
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
