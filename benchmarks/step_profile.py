"""Shows where the native kernels' time goes in the loads of docs/quantisation.md."""

import argparse
import os
import random
import statistics
import time
from collections import defaultdict

import torch

from splitserve.bench.kernels import (
    Ceilings,
    TimedKernels,
    Work,
    Workload,
    chunks_of,
    elements_of,
    make_runner,
)
from splitserve.bench.models import open_weights
from splitserve.config import SMALL_STEP_TOKENS
from splitserve.kernels.cpu.library import usable_instruction_sets

# Each load is a list of steps.
LOADS = {
    "One stream, short context": [Workload("", sequences=1, new_tokens=1, context=96)],
    "One stream, 4,096-token context": [Workload("", sequences=1, new_tokens=1, context=4096)],
    "16 streams": [Workload("", sequences=16, new_tokens=1, context=96)],
    "Prefill, 512 tokens": [Workload("", sequences=1, new_tokens=512, context=0)],
    "Prefill, 4,096 tokens": [
        Workload("", sequences=1, new_tokens=SMALL_STEP_TOKENS, context=context)
        for context in range(0, 4096, SMALL_STEP_TOKENS)
    ],
}


class ProfiledKernels(TimedKernels):
    """Tells the dense products apart by their format, and times attention too."""

    def _dense(self, product, x, weight):
        y = super()._dense(product, x, weight)
        done = self.work.pop("dense")
        self._add(f"dense {weight.form.format_name}", done.seconds, done.bytes, done.operations)
        return y

    def absorbed_attention(self, q_latent, q_rope, cache, metadata, scale):
        start = time.perf_counter()
        out = super().absorbed_attention(q_latent, q_rope, cache, metadata, scale)
        seconds = time.perf_counter() - start
        _, heads, latent = q_latent.shape
        products = count_pairs(metadata) * heads * (cache.shape[2] + latent)
        self._add("attention", seconds, sum(metadata.lengths) * cache[0, 0].nbytes, 2 * products)
        return out

    def expanded_attention(self, q, key_up, value_up, cache, metadata, scale):
        start = time.perf_counter()
        out = super().expanded_attention(q, key_up, value_up, cache, metadata, scale)
        seconds = time.perf_counter() - start
        _, heads, key_width = q.shape
        keys = sum(metadata.lengths)
        products = count_pairs(metadata) * heads * (key_width + value_up.outputs)
        products += keys * (elements_of(key_up) + elements_of(value_up))
        self._add("attention", seconds, keys * cache[0, 0].nbytes, 2 * products)
        return out

    def _add(self, part: str, seconds: float, byte_count: int, operations: int) -> None:
        self.work[part].seconds += seconds
        self.work[part].bytes += byte_count
        self.work[part].operations += operations


def count_pairs(metadata) -> int:
    return int((metadata.positions + 1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint with MLA, such as the folder of `bench`")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    instruction_set = usable_instruction_sets()[-1]
    kernels = ProfiledKernels(instruction_set, torch.bfloat16, len(os.sched_getaffinity(0)))
    config, read = open_weights(options.model)
    all_steps = [step for steps in LOADS.values() for step in steps]
    runner = make_runner(config, kernels, read, all_steps, options.quantization)
    ceilings = Ceilings(instruction_set)

    generator = random.Random(0)
    profiles: dict[str, dict[str, list[Work]]] = defaultdict(lambda: defaultdict(list))
    bandwidths = []
    peaks = []
    for _ in range(options.rounds):
        for load, steps in LOADS.items():
            # This wakes the threads.
            runner.run(chunks_of(steps[0], config.vocab_size, generator))
            kernels.work.clear()
            for step in steps:
                runner.run(chunks_of(step, config.vocab_size, generator))
            for part, work in kernels.work.items():
                profiles[load][part].append(work)
            kernels.work.clear()
        bandwidths.append(ceilings.bytes_per_s())
        peaks.append(ceilings.operations_per_s())

    print(f"Reading: {statistics.median(bandwidths) / 1e9:.1f} GB/s")
    print(f"float32 arithmetic: {statistics.median(peaks) / 1e9:.0f} G operations a second")
    for load, parts in profiles.items():
        print(f"\n{load:34}{'ms':>10}{'MB':>10}{'G operations':>14}")
        for part, works in sorted(parts.items()):
            work = sorted(works, key=lambda each: each.seconds)[len(works) // 2]
            sizes = f"{work.bytes / 1e6:10.1f}{work.operations / 1e9:14.2f}"
            print(f"  {part:32}{1000 * work.seconds:10.2f}{sizes}")


if __name__ == "__main__":
    main()
