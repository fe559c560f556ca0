"""Checks and times the Triton kernels at R1's shapes, beside the card's ceilings and plain torch.

`make gpu-check` runs it as a module, since the command line needs libraries that it does without.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from splitserve.bench.gpu_cases import Case, R1Cases
from splitserve.kernels.formats.fp8_matrix import FP8
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels
from splitserve.kernels.interface import Kernels
from splitserve.kernels.reference.kernels import ReferenceKernels

# Errors are shares of the result's norm. Both sides round to bfloat16, whose step is 2^-8, but at
# different places. In FP8, that moves a few inputs of a second product by a step of 2^-4.
TOLERANCE = 0.015
FP8_TOLERANCE = 0.04

# The interpreter rehearses the benchmark at sizes that are this many times smaller.
_SHRINK = 32 if IS_INTERPRETED else 1
_DTYPE = torch.float32 if IS_INTERPRETED else torch.bfloat16
# The ceilings are measured on square matrices of this side.
_CEILING_SIDE = 8192
# Reading this many floats evicts everything else from the L2 cache.
_EVICTING_FLOATS = 128 << 20
_GRAPH_RUNS = 9
_EAGER_RUNS = 3
_COLUMNS = ("error", "µs", "GB/s", "TFLOP/s", "roofline", "goal", "torch µs")


def seconds(work: Callable[[], object], as_graph: bool = True) -> float:
    """The median time of a few runs, each from a cold L2 cache."""
    if IS_INTERPRETED:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def run() -> None:
        work()

    replay = local_kernels(torch.bfloat16).runtime.capture(run) if as_graph else run
    evicting = torch.zeros(_EVICTING_FLOATS, device="cuda")
    times = []
    for _ in range(_GRAPH_RUNS if as_graph else _EAGER_RUNS):
        start_event = torch.cuda.Event(enable_timing=True)
        end_event = torch.cuda.Event(enable_timing=True)
        # This only reads, because written lines would be flushed during the timed work.
        evicting.sum()
        start_event.record()
        replay()
        end_event.record()
        end_event.synchronize()
        times.append(start_event.elapsed_time(end_event) / 1000)
    return float(statistics.median(times))


@dataclass(frozen=True)
class Ceilings:
    """The bytes and operations in a second that the card reaches in torch's copy and GEMM."""

    bytes: float
    operations: float
    fp8_operations: float

    @classmethod
    def measure(cls) -> Self:
        kernels = local_kernels(_DTYPE)
        side = _CEILING_SIDE // _SHRINK
        a = torch.randn(side, side, device=kernels.device).to(_DTYPE)
        b = torch.randn(side, side, device=kernels.device).to(_DTYPE)
        source = a.repeat(8, 1)
        target = torch.empty_like(source)
        copy_seconds = seconds(lambda: target.copy_(source))
        gemm_seconds = seconds(lambda: a @ b)
        has_fp8 = kernels.target.fp8 is not None and not IS_INTERPRETED
        fp8_seconds = _fp8_gemm_seconds(a, b) if has_fp8 else gemm_seconds
        return cls(
            bytes=2 * source.nbytes / copy_seconds,
            operations=2 * side**3 / gemm_seconds,
            fp8_operations=2 * side**3 / fp8_seconds,
        )

    def least_seconds(self, case: Case) -> float:
        rate = self.fp8_operations if case.is_fp8 else self.operations
        return max(case.moved_bytes / self.bytes, case.operations / rate)


def _fp8_gemm_seconds(a: Tensor, b: Tensor) -> float:
    fp8_type = torch.float8_e4m3fnuz if torch.version.hip else FP8
    fp8_a = a.to(fp8_type)
    fp8_b = b.to(fp8_type).T
    scale = torch.ones((), device=a.device)
    return seconds(lambda: torch._scaled_mm(fp8_a, fp8_b, scale, scale, out_dtype=a.dtype))


def _print_row(name: str, cells: Iterable[str]) -> None:
    print(f"{name:46}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def _run_case(
    case: Case, kernels: Kernels[Any], references: list[Kernels[Any]], ceilings: Ceilings
) -> bool:
    """Prints the case's row, and returns whether its result was right."""
    call = case.bind(kernels)
    reference_calls = [case.bind(reference) for reference in references]
    error = min(case.error(call(), reference_call()) for reference_call in reference_calls)
    taken = seconds(call)
    cells = [
        f"{error:.1e}",
        f"{taken * 1e6:.0f}",
        f"{case.moved_bytes / taken / 1e9:.0f}",
        f"{case.operations / taken / 1e12:.1f}",
        f"{ceilings.least_seconds(case) / taken:.0%}",
        f"{case.goal:.0%}" if case.goal else "",
        f"{seconds(reference_calls[0], as_graph=False) * 1e6:.0f}",
    ]
    _print_row(case.name, cells)
    return error <= (FP8_TOLERANCE if case.is_fp8 else TOLERANCE)


def _compile_in_parallel(kernels: TritonKernels) -> None:
    listing = TritonKernels(kernels.target, _DTYPE, kernels.device, KernelLauncher())
    for case in R1Cases(listing, _SHRINK):
        case.bind(listing)()
    with ThreadPoolExecutor(os.cpu_count(), initializer=kernels.runtime.enter_thread) as threads:
        kernels.launch.add(listing.launch.variants, threads)


def main() -> int:
    if not (IS_INTERPRETED or torch.cuda.is_available()):
        print("torch sees no GPU.")
        return 1
    kernels = local_kernels(_DTYPE)
    _compile_in_parallel(kernels)
    torch.manual_seed(0)
    # A product with FP8 weights rounds its inputs to FP8 or not, as suits their number.
    references: list[Kernels[Any]] = [
        ReferenceKernels(_DTYPE, str(kernels.device), fp8_inputs) for fp8_inputs in (False, True)
    ]
    ceilings = Ceilings.measure()
    card = "A rehearsal on the CPU" if IS_INTERPRETED else torch.cuda.get_device_name()
    print(
        f"{card}. Ceilings: copy {ceilings.bytes / 1e9:.0f} GB/s, GEMM "
        f"{ceilings.operations / 1e12:.0f} TFLOP/s, in FP8 {ceilings.fp8_operations / 1e12:.0f}.\n"
    )
    _print_row("", _COLUMNS)
    wrong = []
    for case in R1Cases(kernels, _SHRINK):
        if not _run_case(case, kernels, references, ceilings):
            wrong.append(case.name)
    print(f"\nWRONG: {'; '.join(wrong)}" if wrong else "\nEvery kernel matches the reference.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
