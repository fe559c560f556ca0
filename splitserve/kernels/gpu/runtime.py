"""CUDA graphs, streams and events for the Triton kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.runtime import Runtime, SamplingKernel, Work


class TritonRuntime(Runtime):
    """Under the interpreter or on tensors with no data, there is no device to wait for."""

    is_asynchronous = True

    def __init__(
        self, device: torch.device, launcher: KernelLauncher, sampling_kernel: SamplingKernel
    ) -> None:
        super().__init__(device)
        self.sampling_kernel = sampling_kernel
        self._launcher = launcher

    @property
    def late_compiles(self) -> int:
        return self._launcher.late_compiles

    def finish_loading(self) -> None:
        self._launcher.is_sealed = True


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

    def capture(self, work: Work) -> Work:
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream(self.device))
        # Libraries set themselves up at first use, which cannot be captured.
        with torch.cuda.stream(stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's and UCX's, go on calling the driver meanwhile.
        with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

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
