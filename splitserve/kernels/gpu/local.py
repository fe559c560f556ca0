"""The Triton backend on whatever this process has, for checks and benchmarks."""

from dataclasses import replace

import torch
import triton

from splitserve.kernels.gpu.compiler import Compiler
from splitserve.kernels.gpu.devices import describe_gpu
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher, interpret
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import Target, find_target

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)


def local_target() -> Target:
    if IS_INTERPRETED:
        # With two processors, a long context is still split, but into few pieces.
        return replace(find_target("sm_90"), processors=2)
    gpu = describe_gpu(0)
    return replace(find_target(gpu.target), processors=gpu.processors)


def local_kernels(dtype: torch.dtype, target: Target | None = None) -> TritonKernels:
    """`target` may change the kernels' choices. They are compiled for the real card even so."""
    target = target or local_target()
    if IS_INTERPRETED:
        return TritonKernels(target, dtype, torch.device("cpu"), KernelLauncher(interpret))
    launch = KernelLauncher(Compiler(local_target(), KernelStore()).load)
    return TritonKernels(target, dtype, torch.device("cuda", 0), launch)
