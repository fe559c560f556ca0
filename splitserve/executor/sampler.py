"""What a sampler does, and which one a rank gets."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from splitserve.engine.sampling_params import SampleRequest, Samples, SamplingParams
from splitserve.executor.device_sampler import DeviceSampler
from splitserve.executor.host_sampler import HostSampler
from splitserve.kernels.runtime import Runtime


class Sampler(Protocol):
    def start(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], Samples]:
        """Samples a row of logits for each request. Call the result once the device is done."""

    def fill_pending(self, tokens: Tensor, rows: dict[int, int]) -> None:
        """Sets each of these rows to that sample of the latest `start`."""

    def chooser(self, params: list[SamplingParams]) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function from logits and positions to tokens, which ignores any penalties.

        A draft so gets the noise that the real sample will have, and more drafts are accepted.
        """


def make_sampler(runtime: Runtime, sequences: int, vocab_size: int) -> Sampler:
    """At most `sequences` may run at once."""
    if runtime.sampling_kernel:
        return DeviceSampler(runtime, sequences, vocab_size)
    return HostSampler()
