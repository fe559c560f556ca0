"""`splitserve bench`."""

import json
import logging
import os
import subprocess
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from splitserve.cli import flags
from splitserve.cli.bench import serve, text
from splitserve.errors import UserError
from splitserve.rpc.network import allow_many_connections

app = typer.Typer(help="Measure speed.")
for command in (serve.serve, serve.plot, text.perplexity, text.experts):
    app.command()(command)


@app.command()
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
    from splitserve.bench.random_model import BENCH_CONFIG, RandomWeights
    from splitserve.checkpoint.hub import find_checkpoint
    from splitserve.checkpoint.weights import CheckpointReader
    from splitserve.kernels.cpu.library import usable_instruction_sets
    from splitserve.models.config import ModelConfig
    from splitserve.models.weight_reader import WeightReader
    from splitserve.worker.host import usable_cores

    if not (usable := usable_instruction_sets()):
        raise UserError("The native CPU kernels were not built, so there is nothing to compare.")
    if instruction_set not in (None, *usable):
        raise UserError(f"--instruction-set must be one of {', '.join(usable)} on this machine.")
    with Console(stderr=True).status("Measuring, which takes about a minute"):
        read: WeightReader
        config: ModelConfig
        if model is None:
            config, read = BENCH_CONFIG, RandomWeights(BENCH_CONFIG)
        else:
            checkpoint = find_checkpoint(model)
            config, read = checkpoint.config, CheckpointReader(checkpoint)
        report = measure(
            config, read, instruction_set or usable[-1], threads or usable_cores(), rounds
        )
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_tables(report)


@app.command()
def transfer(
    blocks: Annotated[int, Option(min=1, max=4096, help="Scattered blocks in a read.")] = 256,
    block_kib: Annotated[int, Option(min=1, max=4096, help="The size of each.")] = 72,
    rounds: Annotated[int, Option(min=1, help="Each figure is the median of this many.")] = 31,
    as_json: flags.AsJson = False,
) -> None:
    """Time the transports between two processes here, beside a copy within one."""
    from splitserve.bench.transfer import CEILING, measure

    rates = measure(blocks, block_kib << 10, rounds)
    table = Table(f"{blocks} blocks of {block_kib} KiB", "GB/s", "of the ceiling", box=None)
    for name, rate in rates.items():
        table.add_row(name, f"{rate:.1f}", f"{rate / rates[CEILING]:.0%}")
    if as_json:
        print(json.dumps({"gb_per_s": rates}, indent=2))
    else:
        Console().print(table)


@app.command()
def overhead(
    model: Annotated[str | None, Argument(help="For its tokenizer. Without it, the demo.")] = None,
    streams: Annotated[int, Option(min=1, max=2000, help="Open at once in each wave.")] = 1000,
    as_json: flags.AsJson = False,
) -> None:
    """Time a gateway and a router on one core, before a worker that does no model work."""
    import uvloop

    from splitserve.bench.overhead import measure, split_cores
    from splitserve.checkpoint.find import find_model
    from splitserve.launch.launcher import Launcher
    from splitserve.text.files import TextFiles

    theirs, ours = split_cores()
    _, checkpoint = find_model(model, lambda config: None)
    allow_many_connections()
    logging.disable(logging.INFO)
    os.sched_setaffinity(0, theirs)
    with Launcher(lambda *_: None) as launcher:
        router = launcher.start("router", ["--grpc-port=0"], stderr=subprocess.DEVNULL)
        launcher.wait_until_ready()
        gateway = launcher.start("gateway", ["--port=0", f"--router={router.address}"])
        launcher.wait_until_ready()
        os.sched_setaffinity(0, ours)
        report = uvloop.run(
            measure(
                str(gateway.address),
                str(router.address),
                [child.process.pid for child in launcher.children],
                TextFiles.read(checkpoint.folder),
                checkpoint.config.vocab_size,
                streams,
            )
        )
    if as_json:
        return print(json.dumps(report, indent=2))
    through, direct = report["request_ms"], report["direct_ms"]
    print(
        f"They add {through - direct:.1f} ms to a one-token request: {through:.1f} ms over a new "
        f"HTTP connection, against {direct:.1f} ms straight to the worker."
    )
    for load in report["loads"]:
        offer = f"{load['offered']:,} tokens a second" if load["offered"] else "all they can take"
        print(
            f"128 streams, offered {offer}: {load['tokens_per_s']:,.0f} tokens a second in "
            f"{load['events_per_s']:,.0f} events, on {load['core_share']:.0%} of the core."
        )
    sizes = ", ".join(f"{size:.0f}" for size in report["resident_mib"])
    print(f"MiB resident after each wave of {streams:,} streams: {sizes}.")


@app.command()
def routing(
    trace: Annotated[Path | None, Option(help="A Mooncake trace to replay as well.")] = None,
    workers: Annotated[int, Option(min=1, help="Simulated workers for the trace.")] = 8,
    blocks: Annotated[int, Option(min=1, help="Blocks of the trace that each caches.")] = 6000,
) -> None:
    """Time routing decisions, and compare the policies' cache hits on a trace."""
    from splitserve.bench.datasets import read_trace
    from splitserve.bench.routing import replay, time_decisions

    arrivals = read_trace(trace) if trace else None
    print(
        "An 8,000-token prompt, 64 workers, 1,000,000 blocks: median {median_ms:.2f} ms, "
        "p99 {p99_ms:.2f} ms, index {index_mib:.0f} MiB".format(
            **time_decisions(64, 10**6, 8000, 2000)
        )
    )
    if arrivals:
        table = Table(
            "policy", "load", "blocks hit", "of one pooled cache", "busiest / mean", box=None
        )
        for policy in ("cache-aware", "round-robin"):
            for load in (0.2, 0.5, 0.8):
                row = replay(arrivals, policy, workers, blocks, load)
                shares = (f"{row[name]:.1%}" for name in ("hit_rate", "of_pooled"))
                table.add_row(policy, f"{load:.0%}", *shares, f"{row['busiest']:.2f}")
        Console().print("", table)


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
