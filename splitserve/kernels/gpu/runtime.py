"""CUDA graphs, streams and events for the Triton kernels."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from splitserve.errors import UserError
from splitserve.kernels.gpu.launch import KernelLauncher, Size
from splitserve.kernels.gpu.source.penalties import penalise
from splitserve.kernels.runtime import GENERATED, IS_STOP, Runtime, SamplingKernel, Work
from splitserve.kernels.sizes import ceil_div

_PENALISED_TOKENS_PER_PROGRAM = 1024
# torch's collective watchdog looks for finished work every 0.1 s, so this spans three rounds.
_WATCHDOG_SECONDS = 0.3


class TritonRuntime(Runtime):
    """Under the interpreter or on tensors with no data, there is no device to wait for."""

    is_asynchronous = True

    def __init__(
        self, device: torch.device, launcher: KernelLauncher, sampling_kernel: SamplingKernel
    ) -> None:
        super().__init__(device)
        self.sampling_kernel = sampling_kernel
        self.penalty_kernel = self._penalise
        self._launcher = launcher

    @property
    def late_compiles(self) -> int:
        return self._launcher.late_compiles

    def finish_loading(self) -> None:
        self._launcher.is_sealed = True

    def _penalise(
        self, logits: Tensor, marks: Tensor, biases: Tensor, requests: Tensor, penalties: Tensor
    ) -> Tensor:
        rows, vocabulary = logits.shape
        out = torch.empty_like(logits)
        self._launcher(
            penalise,
            grid=(rows, ceil_div(vocabulary, _PENALISED_TOKENS_PER_PROGRAM)),
            logits=logits,
            out=out,
            vocabulary=Size(vocabulary),
            marks=marks,
            biases=biases,
            requests=requests,
            request_width=requests.shape[1],
            penalties=penalties.flatten(),
            IS_STOP=IS_STOP,
            GENERATED=GENERATED,
            STEP=_PENALISED_TOKENS_PER_PROGRAM,
        )
        return out


class CudaRuntime(TritonRuntime):
    """ROCm's builds of torch have the same API."""

    queues_collectives = True

    def __init__(
        self, device: torch.device, launcher: KernelLauncher, sampling_kernel: SamplingKernel
    ) -> None:
        super().__init__(device, launcher, sampling_kernel)
        self._side_stream = torch.cuda.Stream(device)
        self._capture_stream = torch.cuda.Stream(device)

    @cached_property
    def _graph_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def allocate_pinned(self, size: int) -> Tensor:
        """torch's own pinned memory is not used, as its size is rounded up to a power of two."""
        memory = super().allocate_pinned(size)
        with torch.cuda.device(self.device):
            status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0)
        if int(status):
            raise UserError(
                f"The GPU's driver could not pin {size:,} bytes of host memory (error "
                f"{int(status)}). Lower --host-cache."
            )
        return memory

    def capture(self, work: Work) -> Work:
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream(self.device))
        # Libraries set themselves up at first use, which cannot be captured.
        with torch.cuda.stream(stream):
            work()
        self._retire_collectives()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's and UCX's, go on calling the driver meanwhile.
        with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def _retire_collectives(self) -> None:
        """Lets the collective watchdog forget the warm-up's work before the capture begins.

        It queries an event of each such collective. HIP may fail that query during a capture, even
        on another thread, and the watchdog then aborts the process.
        """
        if torch.version.hip and torch.distributed.is_initialized():
            torch.cuda.synchronize(self.device)
            time.sleep(_WATCHDOG_SECONDS)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)

    def beside_steps(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._side_stream)

    def fence(self) -> Callable[[], None]:
        # A blocking event sleeps, where the default would spin a core.
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def finish_loading(self) -> None:
        super().finish_loading()
        torch.cuda.synchronize()
