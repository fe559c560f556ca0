"""Samples a whole step on the device, by the rules of `host_sampler`. Nothing waits for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.sampling_params import SampledToken, SampleRequest, Samples, SamplingParams
from splitserve.executor.device_penalties import DevicePenalties, copy_samples
from splitserve.kernels.memory import upload
from splitserve.kernels.runtime import Runtime
from splitserve.kernels.sizes import ceil_div

# `_kernel_settings` gives this many for each row.
_SETTINGS = 4


class _Logprobs(NamedTuple):
    chosen: Tensor
    top_values: Tensor
    top_tokens: Tensor


class DeviceSampler:
    """Every tensor-parallel rank samples, so each has the tokens that the next step takes in."""

    def __init__(self, runtime: Runtime, sequences: int, vocab_size: int) -> None:
        assert runtime.sampling_kernel
        assert runtime.penalty_kernel
        device = runtime.device
        self._kernel = runtime.sampling_kernel
        self._device = device
        self._penalties = DevicePenalties(runtime.penalty_kernel, device, sequences, vocab_size)
        self._latest = torch.zeros(1, dtype=torch.int64, device=device)

    def start(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], Samples]:
        scores = _masked(self._penalties.apply(logits, requests, self._latest), requests)
        tokens = self._choose(scores, requests)
        self._latest = tokens
        host_tokens = _to_host(tokens)
        # To amax, NaN is the largest value.
        is_valid = _to_host(scores.amax(1).isfinite())
        logprobs = _logprobs(logits, tokens, requests)
        return lambda: _collect(requests, host_tokens, is_valid, logprobs)

    def fill_pending(self, tokens: Tensor, rows: dict[int, int]) -> None:
        copy_samples(tokens, rows, self._latest)

    def chooser(self, params: list[SamplingParams]) -> Callable[[Tensor, Tensor], Tensor]:
        settings, seeds = self._upload_params(params)

        def choose(scores: Tensor, positions: Tensor) -> Tensor:
            return self._kernel(scores, settings, torch.stack([seeds, positions], 1))

        return choose

    def _upload_params(self, params: list[SamplingParams]) -> tuple[Tensor, Tensor]:
        """The kernel's settings and the seeds."""
        settings = [setting for each in params for setting in _kernel_settings(each)]
        seeds = np.array([each.seed for each in params], np.uint64).view(np.int64)
        return (
            upload(settings, np.float32, self._device).view(len(params), _SETTINGS),
            upload(seeds, np.int64, self._device),
        )

    def _choose(self, scores: Tensor, requests: list[SampleRequest]) -> Tensor:
        choose = self.chooser([request.params for request in requests])
        positions = [request.position for request in requests]
        tokens = choose(scores, upload(positions, np.int64, self._device))
        given = {row: each.given for row, each in enumerate(requests) if each.given is not None}
        if given:
            rows, values = upload([list(given), list(given.values())], np.int64, self._device)
            tokens.index_copy_(0, rows, values)
        return tokens


def _kernel_settings(params: SamplingParams) -> tuple[float, float, int, float]:
    temperature = 0 if params.is_greedy else params.temperature
    return temperature, params.min_p, params.top_k, params.top_p


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _logprobs(logits: Tensor, tokens: Tensor, requests: list[SampleRequest]) -> _Logprobs | None:
    counts = [each.params.logprobs for each in requests if each.params.logprobs is not None]
    if not counts:
        return None
    logprobs = logits.log_softmax(1)
    top = logprobs.topk(min(max(counts), logits.shape[1]))
    chosen = logprobs.gather(1, tokens[:, None]).squeeze(1)
    return _Logprobs(_to_host(chosen), _to_host(top.values), _to_host(top.indices))


def _collect(
    requests: list[SampleRequest], tokens: Tensor, is_valid: Tensor, logprobs: _Logprobs | None
) -> Samples:
    samples: Samples = [
        SampledToken(token) if valid else None
        for token, valid in zip(tokens.tolist(), is_valid.tolist(), strict=True)
    ]
    if logprobs is None:
        return samples
    chosen, top_values, top_tokens = (tensor.tolist() for tensor in logprobs)
    for row, (request, token) in enumerate(zip(requests, samples, strict=True)):
        count = request.params.logprobs
        if token and count is not None:
            likeliest = tuple(zip(top_tokens[row], top_values[row], strict=True))[:count]
            samples[row] = SampledToken(token.id, chosen[row], likeliest)
    return samples


def _masked(scores: Tensor, requests: list[SampleRequest]) -> Tensor:
    if all(request.allowed is None for request in requests):
        return scores
    vocab_size = scores.shape[1]
    mask_bytes = ceil_div(vocab_size, 8)
    allow_all = b"\xff" * mask_bytes
    masks = bytearray().join((each.allowed or allow_all)[:mask_bytes] for each in requests)
    packed = upload(np.frombuffer(masks, np.uint8), np.uint8, scores.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=scores.device)
    bits = (packed.view(-1, mask_bytes, 1) >> shifts) & 1
    return scores.masked_fill(bits.flatten(1)[:, :vocab_size] == 0, -torch.inf)
