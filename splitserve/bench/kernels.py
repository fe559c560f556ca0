"""Times whole model steps on each backend, and the matrix products inside the native one's."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitserve.config import Quantisation
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.cpu import library
from splitserve.kernels.cpu.kernels import CpuKernels
from splitserve.kernels.cpu.weight import PackedWeight
from splitserve.kernels.interface import Kernels
from splitserve.kernels.memory import allocate_huge_pages
from splitserve.kernels.reference.kernels import ReferenceKernels
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.models.build import whole_model
from splitserve.models.config import ModelConfig
from splitserve.models.weight_reader import WeightReader

BLOCK_SIZE = 16
# The ceilings are measured by reading this many bytes, and by this many rounds of arithmetic.
_BANDWIDTH_BYTES = 1 << 30
_ARITHMETIC_ROUNDS = 1_000_000


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    new_tokens: int
    context: int

    @property
    def blocks_per_sequence(self) -> int:
        return blocks_for(self.context + self.new_tokens, BLOCK_SIZE)


WORKLOADS = (
    Workload("1 stream", sequences=1, new_tokens=1, context=128),
    Workload("16 streams", sequences=16, new_tokens=1, context=128),
    Workload("prefill, 512 tokens", sequences=1, new_tokens=512, context=0),
)


@dataclass
class Work:
    """What the matrix products of one kind did in a step."""

    seconds: float = 0
    bytes: int = 0
    operations: int = 0


class TimedKernels(CpuKernels):
    """Adds up what the matrix products take and what they could not avoid reading and doing."""

    def __init__(self, instruction_set: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(instruction_set, dtype, threads)
        self.work: defaultdict[str, Work] = defaultdict(Work)

    def linear(self, x: Activations, weight: PackedWeight) -> Tensor:
        return self._dense(super().linear, unquantised(x), weight)

    def linear_per_head(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self._dense(super().linear_per_head, x, weight)

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        expected_choices: int | None = None,
    ) -> None:
        start = time.perf_counter()
        super().add_experts(out, x, chosen, weights, gate_up, down)
        work = self.work["experts"]
        work.seconds += time.perf_counter() - start
        experts = down.matrix.groups
        used = len(set(chosen.flatten().tolist()))
        work.bytes += (bytes_of(gate_up) + bytes_of(down)) * used // experts
        work.operations += (
            2 * chosen.numel() * (elements_of(gate_up) + elements_of(down)) // experts
        )

    def _dense(
        self, product: Callable[[Tensor, PackedWeight], Tensor], x: Tensor, weight: PackedWeight
    ) -> Tensor:
        start = time.perf_counter()
        y = product(x, weight)
        work = self.work["dense"]
        work.seconds += time.perf_counter() - start
        work.bytes += bytes_of(weight)
        work.operations += 2 * x.shape[0] * elements_of(weight)
        return y


def bytes_of(weight: PackedWeight) -> int:
    """A product leaves a quarter of a compact group's memory unread."""
    group_bytes = len(weight.memory) // weight.form.groups
    return len(weight.memory) - sum(weight.is_compact) * group_bytes // 4


def elements_of(weight: PackedWeight) -> int:
    matrix = weight.matrix
    rows = 2 * matrix.outputs if matrix.gated else matrix.outputs
    return int(matrix.groups * rows * matrix.inputs)


def _rate(action: Callable[[], int]) -> float:
    """The action returns how much it did, and this returns how much that was in a second."""
    start = time.perf_counter()
    return action() / (time.perf_counter() - start)


def chunks_of(workload: Workload, vocabulary: int, generator: random.Random) -> list[Chunk]:
    length = workload.context + workload.new_tokens
    blocks = workload.blocks_per_sequence
    return [
        Chunk(
            [generator.randrange(vocabulary) for _ in range(workload.new_tokens)],
            workload.context,
            list(range(index * blocks, (index + 1) * blocks)),
            SampleRequest(SamplingParams(max_tokens=1), length, length, []),
        )
        for index in range(workload.sequences)
    ]


def make_runner(
    config: ModelConfig,
    kernels: Kernels[Any],
    read: WeightReader,
    workloads: Iterable[Workload] = WORKLOADS,
    quantisation: Quantisation | None = None,
) -> ModelRunner:
    blocks = max(workload.sequences * workload.blocks_per_sequence for workload in workloads)
    cache = KvCache(
        config.cache_spec("bfloat16", BLOCK_SIZE),
        range(config.num_hidden_layers),
        blocks,
        kernels.runtime.allocate,
    )
    cache.region.view(torch.bfloat16).normal_()
    model = whole_model(config, kernels, read, config.context_length(None), quantisation)
    return ModelRunner(model, cache)


class Ceilings:
    """Measures what the machine can do at best, on the threads of the latest kernels."""

    def __init__(self, instruction_set: str) -> None:
        self._library = library.load(instruction_set)
        self._memory = allocate_huge_pages(_BANDWIDTH_BYTES).fill_(1)

    def bytes_per_s(self) -> float:
        return _rate(lambda: self._library.read_memory(self._memory.data_ptr(), len(self._memory)))

    def operations_per_s(self) -> float:
        return _rate(lambda: self._library.multiply_add(_ARITHMETIC_ROUNDS))


def measure(
    config: ModelConfig, read: WeightReader, instruction_set: str, threads: int, rounds: int
) -> dict[str, Any]:
    """Backends and ceilings take turns in every round, and each figure is the median round."""
    timed = TimedKernels(instruction_set, torch.bfloat16, threads)
    backends: dict[str, Kernels[Any]] = {
        "reference bfloat16": ReferenceKernels(torch.bfloat16),
        "reference float32": ReferenceKernels(torch.float32),
        "native": CpuKernels(instruction_set, torch.bfloat16, threads),
        "timed": timed,
    }
    runners = {name: make_runner(config, kernels, read) for name, kernels in backends.items()}
    ceilings = Ceilings(instruction_set)
    generator = random.Random(0)
    bandwidths = []
    peaks = []
    steps: dict[tuple[str, str], list[float]] = defaultdict(list)
    products: dict[tuple[str, str], list[Work]] = defaultdict(list)
    for _ in range(rounds):
        for name, runner in runners.items():
            torch.set_num_threads(threads if name.startswith("reference") else 1)
            for workload in WORKLOADS:
                # The first run wakes the threads, and is not counted.
                for _ in range(2):
                    timed.work.clear()
                    chunks = chunks_of(workload, config.vocab_size, generator)
                    start = time.perf_counter()
                    runner.run(chunks)
                    seconds = time.perf_counter() - start
                steps[workload.name, name].append(seconds)
                for kind, work in timed.work.items():
                    products[workload.name, kind].append(work)
        bandwidths.append(ceilings.bytes_per_s())
        peaks.append(ceilings.operations_per_s())

    bandwidth = statistics.median(bandwidths)
    peak = statistics.median(peaks)
    return {
        "instruction_set": instruction_set,
        "threads": threads,
        "ceilings": {"gb_per_s": bandwidth / 1e9, "gflop_per_s": peak / 1e9},
        "steps": [_step_row(workload, steps) for workload in WORKLOADS],
        "products": [
            _product_row(workload, kind, works, bandwidth, peak)
            for (workload, kind), works in products.items()
        ],
    }


def _step_row(workload: Workload, steps: dict[tuple[str, str], list[float]]) -> dict[str, Any]:
    rates = {
        backend: workload.sequences * workload.new_tokens / statistics.median(times)
        for (name, backend), times in steps.items()
        if name == workload.name and backend != "timed"
    }
    best_reference = max(rate for backend, rate in rates.items() if backend != "native")
    return {
        "work": workload.name,
        "tokens_per_s": rates,
        "speedup": rates["native"] / best_reference,
    }


def _product_row(
    workload: str, kind: str, works: list[Work], bandwidth: float, peak: float
) -> dict[str, Any]:
    read = statistics.median(work.bytes / work.seconds for work in works)
    computed = statistics.median(work.operations / work.seconds for work in works)
    return {
        "work": workload,
        "products": kind,
        "gb_per_s": read / 1e9,
        "gflop_per_s": computed / 1e9,
        "bound": "bandwidth" if read / bandwidth > computed / peak else "arithmetic",
        "of_ceiling": max(read / bandwidth, computed / peak),
    }
