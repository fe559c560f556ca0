"""`splitserve bench transfer`, `overhead`, `routing` and `queueing`, which run no model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from splitserve.cli import flags

if TYPE_CHECKING:
    from splitserve.bench.datasets import Arrival


def transfer(
    blocks: Annotated[int, Option(min=1, max=4096, help="Scattered blocks in a read.")] = 256,
    block_kib: Annotated[int, Option(min=1, max=4096, help="The size of each.")] = 72,
    rounds: Annotated[int, Option(min=1, help="Each figure is the median of this many.")] = 31,
    as_json: flags.AsJson = False,
) -> None:
    """Time the transports between two processes here, beside a copy within one."""
    from splitserve.bench.transfer import CEILING, measure

    rates = measure(blocks, block_kib * 1024, rounds)
    if as_json:
        print(json.dumps({"gb_per_s": rates}, indent=2))
        return
    table = Table(f"{blocks} blocks of {block_kib} KiB", "GB/s", "of the ceiling", box=None)
    for name, rate in rates.items():
        table.add_row(name, f"{rate:.1f}", f"{rate / rates[CEILING]:.0%}")
    Console().print(table)


def overhead(
    model: Annotated[str | None, Argument(help="For its tokenizer. Without it, the demo.")] = None,
    streams: Annotated[int, Option(min=1, max=2000, help="Open at once in each wave.")] = 1000,
    otlp_traces_endpoint: Annotated[
        str | None, Option(help="A collector to which every request is traced.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Time a gateway and a router on one core, before a worker that does no model work."""
    from splitserve.bench.overhead import THROUGHPUT_STREAMS, measure

    report = measure(model, streams, otlp_traces_endpoint)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_overhead(report, THROUGHPUT_STREAMS)


def _print_overhead(report: dict[str, Any], throughput_streams: int) -> None:
    http_ms = report["request_ms"]
    direct_ms = report["direct_ms"]
    print(
        f"They add {http_ms - direct_ms:.1f} ms to a one-token request: {http_ms:.1f} ms over a "
        f"new HTTP connection, against {direct_ms:.1f} ms straight to the worker."
    )
    for load in report["loads"]:
        offer = f"{load['offered']:,} tokens a second" if load["offered"] else "all they can take"
        print(
            f"{throughput_streams} streams, offered {offer}: "
            f"{load['tokens_per_s']:,.0f} tokens a second in {load['events_per_s']:,.0f} events, "
            f"on {load['core_share']:.0%} of the core."
        )
    sizes = ", ".join(f"{size:.0f}" for size in report["resident_mib"])
    print(f"MiB resident after each wave of {report['streams']:,} streams: {sizes}.")


def routing(
    trace: Annotated[Path | None, Option(help="A Mooncake trace to replay as well.")] = None,
    workers: Annotated[int, Option(min=1, help="Simulated workers for the trace.")] = 8,
    blocks: Annotated[int, Option(min=1, help="Blocks of the trace that each caches.")] = 6000,
) -> None:
    """Time routing decisions, and compare the policies' cache hits on a trace."""
    from splitserve.bench.datasets import read_trace
    from splitserve.bench.routing import time_decisions

    arrivals = read_trace(trace) if trace else None
    timing = time_decisions(workers=64, blocks=1_000_000, prompt_tokens=8000, rounds=2000)
    print(
        f"An 8,000-token prompt, 64 workers, 1,000,000 blocks: median {timing['median_ms']:.2f} ms,"
        f" p99 {timing['p99_ms']:.2f} ms, index {timing['index_mib']:.0f} MiB"
    )
    if arrivals:
        _print_replays(arrivals, workers, blocks)


def _print_replays(arrivals: list["Arrival"], workers: int, blocks: int) -> None:
    from splitserve.bench.routing import replay

    table = Table("policy", "load", "blocks hit", "of one pooled cache", "busiest / mean", box=None)
    for policy in ("cache-aware", "round-robin"):
        for utilization in (0.2, 0.5, 0.8):
            result = replay(arrivals, policy, workers, blocks, utilization)
            table.add_row(
                policy,
                f"{utilization:.0%}",
                f"{result['hit_rate']:.1%}",
                f"{result['of_pooled']:.1%}",
                f"{result['busiest']:.2f}",
            )
    Console().print("", table)


def queueing(
    trace: Annotated[Path, Argument(help="A Mooncake trace.")],
    load: Annotated[float, Option(min=0.01, max=1, help="How busy the workers are.")] = 0.8,
    workers: Annotated[int, Option(min=1, max=256, help="Simulated prefill workers.")] = 8,
    blocks: Annotated[int, Option(min=1, help="Blocks of the trace that each caches.")] = 6000,
) -> None:
    """Simulate a trace's times to first token, in arrival order and in the workers' own."""
    from splitserve.bench.datasets import read_trace
    from splitserve.bench.queueing import replay_queues

    arrivals = read_trace(trace)
    table = Table("order", "load", "mean, s", "short p99, s", "long p99, s", box=None)
    for name, in_arrival_order in [("arrival", True), ("splitserve", False)]:
        result = replay_queues(arrivals, workers, blocks, load, in_arrival_order)
        times = (result.mean, result.short_p99, result.long_p99)
        table.add_row(name, f"{result.load:.0%}", *(f"{seconds:.2f}" for seconds in times))
    Console().print(table)
