"""Chooses a rank's backend. This is the only place that tells the backends apart."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from splitserve.config import DType, KernelChoice
from splitserve.errors import UserError
from splitserve.kernels.backend import Backend
from splitserve.kernels.cpu.backend import NativeBackend
from splitserve.kernels.cpu.library import BUILD_REMEDY, usable_instruction_sets
from splitserve.kernels.gpu.backend import InterpretedTritonBackend, TritonBackend
from splitserve.kernels.gpu.devices import Gpu
from splitserve.kernels.reference.backend import ReferenceBackend

if TYPE_CHECKING:
    from splitserve.kernels.interface import Kernels


@dataclass(frozen=True)
class Resources:
    """What a host gives one rank."""

    host_memory: int
    threads: int
    # All the cores of the host, some of which the rank may borrow.
    host_cores: int
    # The worker's GPUs on this host, of which the rank takes the one at `local_rank`.
    gpus: list[Gpu] = field(default_factory=list)
    local_rank: int = 0


def select_backend(choice: KernelChoice, resources: Resources) -> Backend:
    if resources.gpus:
        smallest = min(gpu.memory for gpu in resources.gpus)
        return TritonBackend(smallest, resources.gpus[resources.local_rank])
    memory = resources.host_memory
    if choice == "triton":
        return InterpretedTritonBackend(memory)
    if choice == "reference":
        return ReferenceBackend(memory, resources.threads)
    if usable_instruction_sets():
        return NativeBackend(memory, resources.threads, resources.host_cores)
    if choice == "native":
        raise UserError(f"The native CPU kernels were not built. {BUILD_REMEDY}")
    return ReferenceBackend(memory, resources.threads, is_fallback=True)


def backend_to_plan_for(devices: Literal["gpu", "cpu"], memory: int) -> Backend:
    """The usual backend of a machine that need not be this one."""
    return TritonBackend(memory) if devices == "gpu" else NativeBackend(memory)


def select_kernels(choice: KernelChoice, dtype: DType, threads: int) -> "Kernels[Any]":
    """Opens CPU kernels outside a worker, where no memory is planned."""
    resources = Resources(host_memory=0, threads=threads, host_cores=threads)
    return select_backend(choice, resources).open(dtype)
