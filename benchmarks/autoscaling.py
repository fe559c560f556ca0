"""Simulates a day of following `splitserve_wanted_workers`. See docs/autoscaling.md."""

import argparse

from splitserve.config import EngineConfig, LatencyTargets
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.simulation.autoscaling import Day, follow_the_gauge
from splitserve.simulation.profiles import WorkerProfile
from splitserve.simulation.replica import ReplicaProfile
from splitserve.simulation.sizing import Load, size_cluster

# These workers are slow, so that a fleet of some size has few enough requests to simulate.
COSTS = StepCosts(step=0.04, stream_row=0.008, stream_key=2e-6, prompt_token=0.008)
CONFIG = EngineConfig(block_size=128, max_num_seqs=32, max_num_batched_tokens=1024)
REPLICA = ReplicaProfile(COSTS, 65536, CONFIG, ExecutorTraits())
TARGETS = LatencyTargets(target_ttft_ms=20_000, target_itl_ms=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=24)
    parser.add_argument("--peak-rate", type=float, default=1.5)
    options = parser.parse_args()
    peak = Load(options.peak_rate, input_len=1024, output_len=512)
    day = Day(peak, swing=4, seconds=3600 * options.hours)
    worker = WorkerProfile("tp=1", 1, 1, REPLICA, REPLICA.cache_tokens)

    def size_for(rate: float) -> tuple[int, int]:
        sizing = size_cluster(
            {"prefill": worker, "decode": worker}, peak._replace(rate=rate), TARGETS
        )
        return sizing.prefill_workers, sizing.decode_workers

    for_peak = size_for(peak.rate)
    result = follow_the_gauge(REPLICA, size_for(day.rate_at(0)), day, TARGETS)
    share = result.worker_hours / (sum(for_peak) * options.hours)
    print(f"`plan` sizes the peak at {for_peak[0]} prefill and {for_peak[1]} decode workers.")
    print(f"{result.share_on_target:.1%} of {result.requests:,} requests met both targets.")
    print(f"The gauge used {result.worker_hours:,.0f} worker-hours, {share:.1%} of the peak's.")
    print(f"It changed {result.changes} times, and turned round {result.reversals} times.")


if __name__ == "__main__":
    main()
