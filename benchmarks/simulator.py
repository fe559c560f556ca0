"""Compares the simulator with a real cluster of the `bench` model. See docs/sizing.md."""

import dataclasses
import statistics
from typing import NamedTuple

import httpx
from servers import folder_parser, run_workload, serving, splitserve_command

from splitserve.bench.workloads import Workload
from splitserve.simulation.cluster import SimulatedCluster, SimulatedRequest
from splitserve.simulation.profiles import measured_profiles

LOADS = {
    "chats": Workload(requests=24, rate=0.8, input_len=128, output_len=32),
    "documents": Workload(requests=12, rate=0.4, input_len=512, output_len=16),
    "overload": Workload(requests=48, rate=3, input_len=32, output_len=96),
}
# The cluster first serves other requests of the same kind, this many times fewer.
EARLIER_TRAFFIC_RATIO = 3


class Figures(NamedTuple):
    output_tokens_per_s: float
    ttft_median_ms: float


def simulate(url: str, workload: Workload) -> Figures:
    """Runs the workload's own arrivals, with the costs that the cluster reports now."""
    profiles = measured_profiles(httpx.get(f"{url}/status", trust_env=False).json())
    cluster = SimulatedCluster([profiles["prefill"].replica], [profiles["decode"].replica])
    (lane,) = workload.lanes()
    cluster.run(
        SimulatedRequest(request.at, request.prompt.copy, request.output_tokens)
        for request in lane.requests
    )
    outcomes = cluster.outcomes
    tokens = sum(outcome.answer_tokens for outcome in outcomes)
    seconds = max(outcome.ended_at for outcome in outcomes)
    ttft = statistics.median(outcome.first_token_seconds for outcome in outcomes)
    return Figures(tokens / seconds, 1000 * ttft)


def compare(url: str, workload: Workload) -> tuple[Figures, Figures]:
    """Returns the prediction, and what the cluster then did."""
    requests = workload.requests // EARLIER_TRAFFIC_RATIO
    run_workload(url, "", dataclasses.replace(workload, requests=requests, seed=workload.seed + 1))
    predicted = simulate(url, workload)
    run = run_workload(url, "", workload)
    return predicted, Figures(run["output_tokens_per_s"], run["first_token_ms"]["median"])


def print_report(results: dict[str, list[tuple[Figures, Figures]]]) -> None:
    for name, rounds in results.items():
        for figure in Figures._fields:
            predicted = [getattr(simulated, figure) for simulated, _ in rounds]
            measured = [getattr(real, figure) for _, real in rounds]
            errors = [ours / theirs - 1 for ours, theirs in zip(predicted, measured, strict=True)]
            print(
                f"{name:12}{figure:22}simulated {statistics.median(predicted):9,.1f}  "
                f"measured {statistics.median(measured):9,.1f}  "
                f"error {statistics.median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})"
            )


def main() -> None:
    parser = folder_parser(__doc__)
    options, flags_of_up = parser.parse_known_args()
    command = [*splitserve_command(options.folder), *flags_of_up]
    results: dict[str, list[tuple[Figures, Figures]]] = {name: [] for name in LOADS}
    with (options.folder / "servers.log").open("w") as log, serving(command, log) as url:
        for round_number in range(options.rounds):
            for number, (name, load) in enumerate(LOADS.items()):
                workload = dataclasses.replace(load, seed=100 * round_number + 10 * number)
                results[name].append(compare(url, workload))
    print_report(results)


if __name__ == "__main__":
    main()
