"""Chooses tokens from logits, in NumPy, which sorts and scans a row faster than torch on CPUs."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.engine.sampling_params import SampledToken, SampleRequest, Samples, SamplingParams

Row = NDArray[np.float32]


class HostSampler:
    def __init__(self) -> None:
        self._latest: Samples = []

    def start(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], Samples]:
        rows = zip(logits.numpy(), requests, strict=True)
        samples = [sample(row, request.resolved(self._latest)) for row, request in rows]
        self._latest = samples
        return lambda: samples

    def fill_pending(self, tokens: Tensor, rows: dict[int, int]) -> None:
        ids = tokens.numpy()
        for row, index in rows.items():
            token = self._latest[index]
            # After a failed sample the placeholder stays, and the scheduler drops the result.
            if token:
                ids[row] = token.id

    def chooser(self, params: list[SamplingParams]) -> Callable[[Tensor, Tensor], Tensor]:
        draft_params = list(map(_draft_params, params))

        def choose(logits: Tensor, positions: Tensor) -> Tensor:
            rows = zip(logits.numpy(), draft_params, positions.tolist(), strict=True)
            guesses = [sample(row, SampleRequest(each, at, 0, [])) for row, each, at in rows]
            return torch.tensor([guess.id if guess else 0 for guess in guesses])

        return choose


def _draft_params(params: SamplingParams) -> SamplingParams:
    return SamplingParams(
        max_tokens=1,
        seed=params.seed,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
    )


def sample(logits: Row, request: SampleRequest) -> SampledToken | None:
    """Returns None if the logits are not all numbers, or if no token is allowed."""
    # To argmax, NaN is the largest value.
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return None
    params = request.params
    scores = _adjusted(logits, request)
    if request.allowed is not None and scores.max() == -np.inf:
        return None
    if request.given is not None:
        token = request.given
    elif not params.is_greedy:
        token = _random_choice(scores, request)
    else:
        token = best if scores is logits else int(scores.argmax())
    if params.logprobs is None:
        return SampledToken(token)
    logprobs = logits - logits[best]
    logprobs -= np.log(np.exp(logprobs).sum())
    likeliest = tuple((i, float(logprobs[i])) for i in _largest(logprobs, params.logprobs))
    return SampledToken(token, float(logprobs[token]), likeliest)


def _adjusted(logits: Row, request: SampleRequest) -> Row:
    """Applies the mask, the logit bias, the penalties and min_tokens, in that order."""
    params = request.params
    if request.allowed is not None:
        mask = np.frombuffer(request.allowed, np.uint8)
        is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        logits = np.where(is_allowed, logits, np.float32(-np.inf))
    if not request.adjusts_logits:
        return logits
    scores = logits.copy()
    if params.logit_bias:
        scores[params.logit_bias.tokens] += params.logit_bias.values
    if params.has_penalties:
        history = np.array(request.earlier_tokens())
        seen = scores[history]
        penalty = params.repetition_penalty
        scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
        generated, counts = np.unique(history[request.prompt_length :], return_counts=True)
        scores[generated] -= params.presence_penalty + params.frequency_penalty * counts
    if request.is_before_min_tokens:
        scores[list(params.stop_tokens)] = -np.inf
    return scores


def _random_choice(scores: Row, request: SampleRequest) -> int:
    """Runs an exponential race, in which a token's noise depends on the seed, position and its id.

    Unlike a point on the cumulative distribution, the winner does not move with the rounding
    that batching or a different cache history brings.
    """
    params = request.params
    weights = np.exp((scores - scores.max()) / np.float32(params.temperature))
    random = np.random.default_rng([params.seed, request.position])
    # The noise is float64. In float32, one in 2^23 is zero, which lets any token win.
    noise = random.standard_exponential(len(weights))
    least = _least_weight(weights, params)
    if least > 0:
        weights = np.where(weights >= least, weights, np.float32(0))
    return int((weights / np.maximum(noise, 1e-300)).argmax())


def _least_weight(weights: Row, params: SamplingParams) -> float:
    """The cut made by min-p, then top-k, then top-p. The largest weight is 1."""
    if not params.top_k and params.top_p >= 1:
        return params.min_p
    kept = np.sort(weights[weights >= params.min_p])[::-1][: params.top_k or None]
    if params.top_p >= 1:
        # The smallest weights add nothing to a rounded sum, and are still to be kept.
        return float(kept[-1])
    mass = kept.cumsum(dtype=np.float64)
    return float(kept[np.searchsorted(mass, params.top_p * mass[-1])])


def _largest(values: Row, count: int) -> list[int]:
    """The indices of the `count` largest values, largest first."""
    count = min(count, len(values))
    if not count:
        return []
    indices = np.argpartition(values, -count)[-count:]
    return [int(index) for index in indices[np.argsort(-values[indices], kind="stable")]]
