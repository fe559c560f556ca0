"""Runs the same loads on splitserve and on llama-server in turn. See docs/performance.md.

It needs the dev extra, and a llama.cpp folder in which build/bin/llama-server was built natively.
With --ik, which names such a folder of ik_llama.cpp, it compares 4-bit weights.
"""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from servers import WARM_UP, bench_gguf, comparison_parser, prepare_commands, run_workload, serving

from splitserve.bench.plot import draw
from splitserve.bench.report import Run
from splitserve.bench.workloads import Workload

LOADS = {
    "short prompt": Workload(requests=5, concurrency=1, input_len=512, output_len=1),
    "short context": Workload(requests=3, concurrency=1, input_len=32, output_len=128),
    "long": Workload(requests=1, concurrency=1, input_len=4096, output_len=64),
    "streams": Workload(requests=32, concurrency=16, input_len=32, output_len=128),
    "mixed": Workload("mixed"),
}
SINGLE_REQUEST_LOADS = ["short prompt", "short context", "long"]
STEADY_LOADS = [*SINGLE_REQUEST_LOADS, "streams"]


class Setup(NamedTuple):
    """One way to run a server, and the loads that it may be the best for."""

    product: str
    name: str
    flags: str
    loads: list[str]

    @property
    def label(self) -> str:
        return f"{self.product}, {self.name}"


SETUPS = [
    Setup("splitserve", "--prefill none", "--prefill none", list(LOADS)),
    Setup("splitserve", "prefill and decode", "", ["mixed"]),
    Setup("earlier splitserve", "prefill and decode", "", ["mixed"]),
    Setup("llama.cpp", "-np 1 -fa on", "-np 1 -c 8192 -fa on", SINGLE_REQUEST_LOADS),
    Setup("llama.cpp", "-np 1 -fa off", "-np 1 -c 8192 -fa off", SINGLE_REQUEST_LOADS),
    Setup("llama.cpp", "-fa on", "-np 16 -c 40960 -fa on", ["streams", "mixed"]),
    Setup("llama.cpp", "-fa off", "-np 16 -c 40960 -fa off", ["streams", "mixed"]),
    Setup("llama.cpp", "-fa on -b 128", "-np 16 -c 40960 -fa on -b 128 -ub 128", ["mixed"]),
    Setup("llama.cpp", "-fa off -b 128", "-np 16 -c 40960 -fa off -b 128 -ub 128", ["mixed"]),
]

ONE_SLOT = "-np 1 -c 8192"
MANY_SLOTS = "-np 16 -c 16384"
FOUR_BIT_SETUPS = [
    Setup("splitserve", "int4", "--prefill none --quantization int4", STEADY_LOADS),
    Setup("splitserve", "16 bits", "--prefill none", STEADY_LOADS),
    Setup("earlier splitserve", "16 bits", "--prefill none", STEADY_LOADS),
    *(
        Setup(f"{peer} {kind}", f"{slots} {flags}", f"{slots} {flags}", loads)
        for peer, kind, flags in [
            ("ik_llama.cpp", "Q4_0", "-rtr"),
            ("ik_llama.cpp", "Q4_K_M", "-rtr"),
            ("llama.cpp", "Q4_0", "-fa on"),
            ("llama.cpp", "Q4_0", "-fa off"),
        ]
        for slots, loads in [(ONE_SLOT, SINGLE_REQUEST_LOADS), (MANY_SLOTS, ["streams"])]
    ),
]


def four_bit_commands(options: argparse.Namespace) -> dict[str, list[Any]]:
    commands = {}
    for peer, folder in [("llama.cpp", options.llama_cpp), ("ik_llama.cpp", options.ik)]:
        for kind in ("Q4_0", "Q4_K_M"):
            flags = ["-m", bench_gguf(options, kind), "-t", options.threads]
            commands[f"{peer} {kind}"] = [folder / "build/bin/llama-server", *flags]
    return commands


def prefill_tokens_per_s(run: Run) -> float:
    return run["workload"]["input_len"] * 1000 / run["first_token_ms"]["median"]


def decode_tokens_per_s(run: Run) -> float:
    return 1000 / run["per_token_ms"]["median"]


def output_tokens_per_s(run: Run) -> float:
    return run["output_tokens_per_s"]


def first_token_ms(kind: str, percentile: str = "median") -> Callable[[Run], float]:
    return lambda run: run["kinds"][kind]["first_token_ms"][percentile]


class Row(NamedTuple):
    title: str
    load: str
    figure: Callable[[Run], float]
    # This picks the best of several figures.
    best: Callable[[list[float]], float]


ROWS = [
    Row("Prefill, 512 tokens", "short prompt", prefill_tokens_per_s, max),
    Row("Prefill, 4,096 tokens", "long", prefill_tokens_per_s, max),
    Row("One stream, short", "short context", decode_tokens_per_s, max),
    Row("One stream, 4,096", "long", decode_tokens_per_s, max),
    Row("16 streams", "streams", output_tokens_per_s, max),
    Row("Mixed: tokens a second", "mixed", output_tokens_per_s, max),
    Row("Mixed: p99 gap, ms", "mixed", lambda run: run["token_gap_ms"]["p99"], min),
    Row("Mixed: longest gap, ms", "mixed", lambda run: run["token_gap_ms"]["max"], min),
    Row("Mixed: long prompt, ms", "mixed", first_token_ms("long prompt"), min),
    Row("Mixed: chat, ms", "mixed", first_token_ms("chat"), min),
    Row("Mixed: chat p90, ms", "mixed", first_token_ms("chat", "p90"), min),
]


def parse_options() -> argparse.Namespace:
    parser = comparison_parser(__doc__)
    parser.add_argument("--ik", type=Path)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--skip", nargs="+", default=[], help="setups, by their labels")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    commands = prepare_commands(options)
    setups = SETUPS
    if options.ik:
        commands |= four_bit_commands(options)
        setups = FOUR_BIT_SETUPS
    runs: dict[str, list[Run]] = {load: [] for load in LOADS}
    with (options.folder / "servers.log").open("w") as log:
        for round_number in range(options.rounds):
            for setup in setups:
                loads = [load for load in setup.loads if load in options.loads]
                if not loads or setup.product not in commands or setup.label in options.skip:
                    continue
                with serving([*commands[setup.product], *setup.flags.split()], log) as url:
                    run_workload(url, setup.label, WARM_UP)
                    # Each run of a server has a new seed, so that none finds its prompts cached.
                    for seed, load in enumerate(loads, start=100 * round_number + 2):
                        workload = dataclasses.replace(LOADS[load], seed=seed)
                        runs[load].append(run_workload(url, setup.label, workload))
                (options.folder / "runs.json").write_text(json.dumps(runs))
    print_report(runs)
    if runs["mixed"]:
        draw(runs["mixed"], options.folder / "mixed.png")


def print_report(runs: dict[str, list[Run]]) -> None:
    """Prints each setup's median over the rounds, and its ratio to the best peer's."""
    for row in ROWS:
        figures: dict[str, list[float]] = {}
        for run in runs[row.load]:
            figures.setdefault(run["name"], []).append(row.figure(run))
        medians = {name: statistics.median(values) for name, values in figures.items()}
        llama_cpp = [median for name, median in medians.items() if "llama.cpp" in name]
        for name, median in medians.items():
            print(f"{row.title:24}{name:48}{median:10,.1f}{median / row.best(llama_cpp):8.2f} x")


if __name__ == "__main__":
    main()
