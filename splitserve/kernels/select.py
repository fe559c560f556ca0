"""Chooses the backend of a process that computes on CPUs."""

import logging
from typing import Any

import torch

from splitserve.errors import UserError
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.cpu.library import usable_instruction_sets
from splitserve.kernels.interface import Kernels
from splitserve.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

_REMEDY = "Install a C compiler (gcc or clang) and reinstall splitserve."


def select_kernels(backend: str, dtype: torch.dtype, threads: int) -> Kernels[Any]:
    """Also sets torch's thread count, for the calling thread and those started later."""
    instruction_sets = usable_instruction_sets()
    if backend != "reference" and instruction_sets:
        torch.set_num_threads(1)  # or torch's spinning pool would take the kernels' cores
        return CpuKernels(instruction_sets[-1], dtype, threads)
    if backend == "native":
        raise UserError(f"The native CPU kernels were not built. {_REMEDY}")
    if backend == "auto":
        log.warning(
            "The native CPU kernels were not built, so the slow reference backend is in use. %s",
            _REMEDY,
        )
    torch.set_num_threads(threads)
    return ReferenceKernels(dtype)
