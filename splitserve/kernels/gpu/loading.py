"""Gives a rank its Triton kernels, with every variant compiled before any weight is read."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from splitserve.errors import UserError
from splitserve.kernels.backend import RankSetup, Rehearsal
from splitserve.kernels.gpu.compiler import Compiler
from splitserve.kernels.gpu.devices import Gpu
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher, Variant, interpret
from splitserve.kernels.gpu.sizes import EXPANDED_KEYS
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import Target, find_target
from splitserve.kernels.sizes import readable

log = logging.getLogger(__name__)


def listing_kernels(target: Target, dtype: torch.dtype) -> TritonKernels:
    """Kernels that compute nothing, and only note the variants that they are called for."""
    return TritonKernels(target, dtype, torch.device("meta"), KernelLauncher())


def list_variants(target: Target, rehearsal: Rehearsal) -> list[Variant]:
    kernels = listing_kernels(target, getattr(torch, rehearsal.dtype))
    rehearsal.run(kernels, expanded_keys=EXPANDED_KEYS)
    return list(kernels.launch.variants)


def load_kernels(gpu: Gpu | None, setup: RankSetup) -> TritonKernels:
    """Without a GPU, the kernels run under Triton's interpreter."""
    torch.set_num_threads(1)
    if gpu is None:
        # The interpreter runs each split of a context in turn, so more would only be slower.
        target = replace(find_target("sm_90"), processors=1)
        device = torch.device("cpu")
        launcher = KernelLauncher(interpret)
    else:
        target = replace(find_target(gpu.target), processors=gpu.processors)
        device = torch.device("cuda", gpu.index)
        torch.cuda.set_device(device)
        _check_free_memory(device, setup)
        launcher = KernelLauncher(Compiler(target, KernelStore(setup.kernel_cache)).load)

    variants = list_variants(target, setup.rehearsal)
    if setup.rank == 0:
        log.info("Loading %d kernel variants, and compiling those not cached.", len(variants))
    # Each rank starts elsewhere in the list, so that they compile side by side.
    first = len(variants) * setup.local_rank // setup.local_ranks
    kernels = TritonKernels(target, getattr(torch, setup.rehearsal.dtype), device, launcher)
    cores = max(1, len(os.sched_getaffinity(0)) // setup.local_ranks)
    with ThreadPoolExecutor(cores, initializer=kernels.runtime.enter_thread) as threads:
        launcher.add(variants[first:] + variants[:first], threads)
    return kernels


def _check_free_memory(device: torch.device, setup: RankSetup) -> None:
    free, total = torch.cuda.mem_get_info(device)
    if setup.planned_bytes > free:
        raise UserError(
            f"Rank {setup.rank} needs {readable(setup.planned_bytes)} of GPU {device.index}, which "
            f"has {readable(free)} free. Stop what else uses it, choose another with --devices, or "
            f"lower --gpu-memory-utilization to {int(100 * free / total) / 100}."
        )
