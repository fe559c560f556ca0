"""What a sampler does, and which one a rank gets."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from splitserve.engine.sampling_params import SampleRequest, Samples
from splitserve.executor.device_sampler import DeviceSampler
from splitserve.executor.host_sampler import HostSampler
from splitserve.kernels.runtime import Runtime


class Sampler(Protocol):
    def start(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], Samples]:
        """Samples a row of logits for each request. Call the result once the device is done."""

    def fill_pending(self, tokens: Tensor, rows: dict[int, int]) -> None:
        """Overlap scheduling: sets each of these rows to that sample of the latest `start`."""


def make_sampler(runtime: Runtime) -> Sampler:
    if runtime.sampling_kernel:
        return DeviceSampler(runtime.sampling_kernel, runtime.device)
    return HostSampler()
