"""Checks and times the Triton kernels at R1's shapes, beside the card's ceilings and plain torch.

`make gpu-check` runs it as a module, since the command line needs libraries that it does without.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from splitserve.bench.gpu_cases import Case, R1Cases, relative_error
from splitserve.kernels.formats.fp8_matrix import FP8
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels
from splitserve.kernels.reference.kernels import ReferenceKernels

# Of the result's norm. Both sides round to bfloat16, whose step is 2^-8, at other places. In FP8,
# that moves a few inputs of a second product by a step of 2^-4.
TOLERANCE, FP8_TOLERANCE = 0.015, 0.04


def seconds(work: Callable[[], object], as_graph: bool = True) -> float:
    """The median of a few runs, each from a cold L2 cache."""
    if IS_INTERPRETED:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def run() -> None:
        work()

    replay = local_kernels(torch.bfloat16).runtime.capture(run) if as_graph else run
    evicting, times = torch.zeros(128 << 20, device="cuda"), []
    for _ in range(9 if as_graph else 3):
        start_mark, end_mark = (torch.cuda.Event(enable_timing=True) for _ in "se")
        evicting.sum()  # reads, as writing would leave lines to be flushed in our time
        start_mark.record()
        replay()
        end_mark.record()
        end_mark.synchronize()
        times.append(start_mark.elapsed_time(end_mark) / 1000)
    return float(statistics.median(times))


class Ceilings:
    def __init__(self, device: torch.device, dtype: torch.dtype, has_fp8: bool, side: int) -> None:
        a, b = (torch.randn(side, side, device=device).to(dtype) for _ in "ab")
        source = a.repeat(8, 1)
        target = torch.empty_like(source)
        self.bytes = 2 * source.nbytes / seconds(lambda: target.copy_(source))
        self.operations = self.fp8_operations = 2 * side**3 / seconds(lambda: a @ b)
        if has_fp8 and not IS_INTERPRETED:
            kind = torch.float8_e4m3fnuz if torch.version.hip else FP8
            x, y, one = a.to(kind), b.to(kind).T, torch.ones((), device=device)
            taken = seconds(lambda: torch._scaled_mm(x, y, one, one, out_dtype=dtype))
            self.fp8_operations = 2 * side**3 / taken

    def least_seconds(self, case: Case) -> float:
        rate = self.fp8_operations if case.is_fp8 else self.operations
        return max(case.moved_bytes / self.bytes, case.operations / rate)


def main() -> int:
    if not (IS_INTERPRETED or torch.cuda.is_available()):
        print("torch sees no GPU.")
        return 1
    torch.manual_seed(0)
    dtype, shrink = (torch.float32, 32) if IS_INTERPRETED else (torch.bfloat16, 1)
    kernels = local_kernels(dtype)
    has_fp8 = kernels.target.fp8 is not None
    plain = ReferenceKernels(dtype, str(kernels.device), fp8_inputs=has_fp8)
    ceilings = Ceilings(kernels.device, dtype, has_fp8, 8192 // shrink)
    card = "A rehearsal on the CPU" if IS_INTERPRETED else torch.cuda.get_device_name()
    print(
        f"{card}. Ceilings: copy {ceilings.bytes / 1e9:.0f} GB/s, GEMM "
        f"{ceilings.operations / 1e12:.0f} TFLOP/s, in FP8 {ceilings.fp8_operations / 1e12:.0f}.\n"
    )
    columns = "error", "µs", "GB/s", "TFLOP/s", "roofline", "goal", "torch µs"
    print(f"{'':44}" + "".join(f"{name:>10}" for name in columns))
    wrong = []
    for case in R1Cases(kernels, shrink):
        ours, theirs = case.bind(kernels), case.bind(plain)
        error, taken = relative_error(ours(), theirs()), seconds(ours)
        if not error <= (FP8_TOLERANCE if case.is_fp8 else TOLERANCE):
            wrong.append(case.name)
        cells = (
            f"{error:.1e}",
            f"{taken * 1e6:.0f}",
            f"{case.moved_bytes / taken / 1e9:.0f}",
            f"{case.operations / taken / 1e12:.1f}",
            f"{ceilings.least_seconds(case) / taken:.0%}",
            f"{case.goal:.0%}" if case.goal else "",
            f"{seconds(theirs, False) * 1e6:.0f}",
        )
        print(f"{case.name:44}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
    print(f"\nWRONG: {'; '.join(wrong)}" if wrong else "\nEvery kernel matches the reference.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
