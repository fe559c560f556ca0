"""The Triton backend on whatever this process has, for checks and benchmarks."""

from dataclasses import replace

import torch
import triton

from splitserve.kernels.gpu.backend import TritonKernels
from splitserve.kernels.gpu.compiler import Compiler
from splitserve.kernels.gpu.launch import KernelLauncher, interpret
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import Target, find_target

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)


def local_target() -> Target:
    if IS_INTERPRETED:
        return replace(find_target("sm_90"), processors=2)
    card = torch.cuda.get_device_properties(0)
    name = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return replace(find_target(name), processors=card.multi_processor_count)


def local_kernels(dtype: torch.dtype, target: Target | None = None) -> TritonKernels:
    target = target or local_target()
    if IS_INTERPRETED:
        return TritonKernels(target, dtype, torch.device("cpu"), KernelLauncher(interpret))
    launch = KernelLauncher(Compiler(local_target(), KernelStore()).load)
    return TritonKernels(target, dtype, torch.device("cuda", 0), launch)
