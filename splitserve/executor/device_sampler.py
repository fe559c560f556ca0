"""Samples a whole step on the device, by the rules of `host_sampler`. Nothing waits for it."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.sampling_params import SampledToken, SampleRequest, Samples, SamplingParams
from splitserve.kernels.memory import upload
from splitserve.kernels.runtime import SamplingKernel
from splitserve.kernels.sizes import ceil_div


class _Logprobs(NamedTuple):
    chosen: Tensor
    top_values: Tensor
    top_tokens: Tensor


class DeviceSampler:
    """Every tensor-parallel rank samples, so each has the tokens that the next step takes in."""

    def __init__(self, kernel: SamplingKernel, device: torch.device) -> None:
        self._kernel = kernel
        self._device = device
        self._latest = torch.zeros(1, dtype=torch.int64, device=device)

    def start(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], Samples]:
        scores = _masked(_penalised(_biased(logits, requests), requests), requests)
        tokens = self._choose(scores, requests)
        self._latest = tokens
        host_tokens = _to_host(tokens)
        # To amax, NaN is the largest value.
        is_valid = _to_host(scores.amax(1).isfinite())
        logprobs = _logprobs(logits, tokens, requests)
        return lambda: _collect(requests, host_tokens, is_valid, logprobs)

    def fill_pending(self, tokens: Tensor, rows: dict[int, int]) -> None:
        targets, sources = upload([list(rows), list(rows.values())], np.int64, self._device)
        tokens.index_copy_(0, targets, self._latest.index_select(0, sources))

    def _choose(self, scores: Tensor, requests: list[SampleRequest]) -> Tensor:
        settings = [_kernel_settings(request.params) for request in requests]
        seeds = np.array([(each.params.seed, each.position) for each in requests], np.uint64)
        tokens = self._kernel(
            scores,
            upload(settings, np.float32, self._device),
            upload(seeds.view(np.int64), np.int64, self._device),
        )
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


def _biased(logits: Tensor, requests: list[SampleRequest]) -> Tensor:
    """Uploads each distinct bias once, as a row of a table. The table's first row is zeros."""
    biases = [request.params.logit_bias for request in requests]
    distinct = dict.fromkeys(bias for bias in biases if bias)
    if not distinct:
        return logits
    vocab_size = logits.shape[1]
    table_rows = {bias: row for row, bias in enumerate(distinct, start=1)}
    indices = np.concatenate([row * vocab_size + bias.tokens for bias, row in table_rows.items()])
    values = np.concatenate([bias.values for bias in table_rows])
    table = logits.new_zeros(1 + len(table_rows), vocab_size)
    table.view(-1).scatter_(
        0, upload(indices, np.int64, logits.device), upload(values, np.float32, logits.device)
    )
    rows = upload([table_rows[bias] if bias else 0 for bias in biases], np.int64, logits.device)
    return table.index_select(0, rows).add_(logits)


def _penalised(logits: Tensor, requests: list[SampleRequest]) -> Tensor:
    """Applies penalties and min_tokens. Few tokens have any, so the host lists them."""
    flat_indices = []
    penalties = []
    for row, request in enumerate(requests):
        for token, penalty in _penalties(request).items():
            flat_indices.append(row * logits.shape[1] + token)
            penalties.append(penalty)
    if not flat_indices:
        return logits
    indices = upload(flat_indices, np.int64, logits.device)
    factors, costs = upload(penalties, np.float32, logits.device).unbind(1)
    scores = logits.clone()
    affected = scores.view(-1)[indices]
    penalised = torch.where(affected > 0, affected / factors, affected * factors) - costs
    scores.view(-1).scatter_(0, indices, penalised)
    return scores


def _penalties(request: SampleRequest) -> dict[int, tuple[float, float]]:
    """Each affected token's repetition factor and cost to subtract."""
    params = request.params
    seen = set(request.history)
    counts = Counter(request.history[request.prompt_length :])
    banned = params.stop_tokens if request.is_before_min_tokens else frozenset()
    penalties = {}
    for token in {*seen, *banned}:
        cost = 0.0
        if token in banned:
            cost = np.inf
        elif token in counts:
            cost = params.presence_penalty + params.frequency_penalty * counts[token]
        factor = params.repetition_penalty if token in seen else 1
        penalties[token] = (factor, cost)
    return penalties
