"""Gives a rank its Triton kernels, with every variant loaded before any weight is."""

import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from splitserve.errors import UserError
from splitserve.kernels.gpu.launch import KernelLauncher, interpret
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import find_target
from splitserve.layout import RankCoords
from splitserve.planner.devices import readable
from splitserve.planner.plan import Plan
from splitserve.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from splitserve.kernels.gpu.backend import TritonKernels

log = logging.getLogger(__name__)


def open_triton(settings: WorkerSettings, plan: Plan, coords: RankCoords) -> "TritonKernels":
    gpu, config = settings.gpu, plan.footprint.config
    dtype = getattr(torch, settings.engine_config.weight_dtype(config))
    if gpu is None and dtype != torch.float32:
        raise UserError("Triton's interpreter is wrong in bfloat16: add --dtype float32.")
    os.environ["TRITON_INTERPRET"] = "0" if gpu else "1"  # it is read when Triton is imported
    try:
        from splitserve.executor.variants import list_variants
        from splitserve.kernels.gpu.backend import TritonKernels
        from splitserve.kernels.gpu.compiler import Compiler
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. GPU builds of torch bring it; or use --devices cpu.") from None

    torch.set_num_threads(1)
    if gpu is None:  # with few processors, as the interpreter runs each split in turn
        target, device = replace(find_target("sm_90"), processors=1), torch.device("cpu")
        launch = KernelLauncher(interpret)
    else:
        target = replace(find_target(gpu.target), processors=gpu.processors)
        torch.cuda.set_device(device := torch.device("cuda", gpu.index))
        _check_free_memory(device, plan, coords)
        launch = KernelLauncher(Compiler(target, KernelStore(settings.kernel_cache)).load)
    variants = list_variants(config, coords, settings.engine_config, target)
    if coords.rank == 0:
        log.info("Loading %d kernel variants, and compiling those not cached.", len(variants))
    # Each rank starts elsewhere in the list, so that they compile side by side.
    first = len(variants) * settings.launch.local_rank // settings.launch.local_ranks
    launch.add(variants[first:] + variants[:first])
    return TritonKernels(target, dtype, device, launch)


def _check_free_memory(device: torch.device, plan: Plan, coords: RankCoords) -> None:
    rank, (free, total) = plan.ranks[coords.rank], torch.cuda.mem_get_info(device)
    if (needed := rank.fixed_bytes + plan.blocks * rank.block_bytes) > free:
        raise UserError(
            f"Rank {coords.rank} needs {readable(needed)} of GPU {device.index}, which has "
            f"{readable(free)} free. Stop what else uses it, choose another with --devices, or "
            f"lower --gpu-memory-utilization to {int(100 * free / total) / 100}."
        )
