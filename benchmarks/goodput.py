"""Compares goodput on a mix of chats and long prompts. See docs/performance.md."""

import dataclasses
import json
import statistics
from collections.abc import Iterator

from servers import WARM_UP, comparison_parser, prepare_commands, run_workload, serving

from splitserve.bench.goodput import ATTAINMENT, describe_goodput
from splitserve.bench.plot import draw
from splitserve.bench.report import LatencyLimits, Run
from splitserve.bench.workloads import Workload

MIX = Workload(input_len=32, output_len=32, long_share=0.05, long_len=2048)
TARGETS = LatencyLimits(first_token_ms=2000, token_gap_ms=500)
RATES = [0.5, 1, 2, 4, 6, 8]
SECONDS_AT_A_RATE = 40
# A server is offered no higher rate once it has missed the targets at this many.
MOST_MISSES = 2

# Each has a product and its flags.
SETUPS = {
    "splitserve, prefill and decode": ("splitserve", ""),
    "splitserve, --prefill none": ("splitserve", "--prefill none"),
    "splitserve 0.1.0, prefill and decode": ("earlier splitserve", ""),
    "llama.cpp, -b 64": ("llama.cpp", "-np 16 -c 40960 -fa off -b 64 -ub 64"),
}


def climb(url: str, name: str, first_seed: int) -> Iterator[Run]:
    """Every server gets the same arrivals in a round."""
    misses = 0
    for seed, rate in enumerate(RATES, start=first_seed):
        requests = round(rate * SECONDS_AT_A_RATE)
        workload = dataclasses.replace(MIX, rate=rate, requests=requests, seed=seed)
        run = run_workload(url, name, workload, TARGETS)
        yield run
        misses += run["attainment"] < ATTAINMENT
        if misses == MOST_MISSES:
            return


def print_report(runs: list[Run]) -> None:
    shares: dict[str, dict[float, list[float]]] = {}
    for run in runs:
        by_rate = shares.setdefault(run["name"], {})
        by_rate.setdefault(run["workload"]["rate"], []).append(run["attainment"])
    for name, by_rate in shares.items():
        medians = {rate: statistics.median(values) for rate, values in by_rate.items()}
        attained = ", ".join(f"{share:.0%} at {rate:g}" for rate, share in medians.items())
        print(f"{name}: {attained}. {describe_goodput(medians)}")


def main() -> None:
    options = comparison_parser(__doc__).parse_args()
    commands = prepare_commands(options)
    runs: list[Run] = []
    with (options.folder / "servers.log").open("w") as log:
        for round_number in range(options.rounds):
            for name, (product, flags) in SETUPS.items():
                if product not in commands:
                    continue
                with serving([*commands[product], *flags.split()], log) as url:
                    run_workload(url, name, WARM_UP)
                    runs += climb(url, name, first_seed=100 * round_number)
                (options.folder / "goodput.json").write_text(json.dumps(runs))
    print_report(runs)
    # The number of requests follows from the rate, so it must not tell one curve from another.
    curves = [run | {"workload": run["workload"] | {"requests": None}} for run in runs]
    draw(curves, options.folder / "goodput.png")


if __name__ == "__main__":
    main()
