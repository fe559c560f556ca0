"""Chooses tokens from logits, in NumPy, which sorts and scans a row faster than torch on CPUs."""

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.sampling_params import SampleRequest, SamplingParams, Token

Row = NDArray[np.float32]

GREEDY_BELOW = 1e-5


def sample(logits: Row, draw: SampleRequest) -> Token | None:
    """None if the logits are not all numbers, or no token is allowed: such a row must fail."""
    best = int(logits.argmax())  # NaN counts as the largest
    if not np.isfinite(logits[best]):
        return None
    sampling = draw.sampling
    scores = _adjusted(logits, draw)
    if draw.allowed is not None and scores.max() == -np.inf:
        return None
    if draw.given is not None:
        token = draw.given
    elif sampling.temperature >= GREEDY_BELOW:
        token = _random_choice(scores, draw)
    else:
        token = best if scores is logits else int(scores.argmax())
    if sampling.logprobs is None:
        return Token(token)
    logprobs = logits - logits[best]
    logprobs -= np.log(np.exp(logprobs).sum())
    likeliest = _largest(logprobs, sampling.logprobs)
    return Token(token, float(logprobs[token]), tuple((i, float(logprobs[i])) for i in likeliest))


def _adjusted(logits: Row, draw: SampleRequest) -> Row:
    sampling = draw.sampling
    too_early = draw.position - draw.prompt_length < sampling.min_tokens
    if draw.allowed is not None:
        bits = np.unpackbits(
            np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little"
        )
        logits = np.where(bits, logits, np.float32(-np.inf))
    if not (too_early or sampling.logit_bias or sampling.has_penalties):
        return logits
    scores = logits.copy()
    scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if sampling.has_penalties:
        history = np.array(draw.history)
        seen = scores[history]
        penalty = sampling.repetition_penalty
        scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
        made, counts = np.unique(history[draw.prompt_length :], return_counts=True)
        scores[made] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if too_early:
        scores[list(sampling.stop_tokens)] = -np.inf
    return scores


def _random_choice(scores: Row, draw: SampleRequest) -> int:
    """Runs a race in which each token's noise depends only on the seed, the position and its id.

    Unlike a point on the cumulative distribution, the winner does not move with the rounding
    that batching or a different cache history brings.
    """
    weights = np.exp((scores - scores.max()) / np.float32(draw.sampling.temperature))
    random = np.random.default_rng([draw.sampling.seed, draw.position])
    # In float32, one noise in 2^23 is zero, and lets a token win however unlikely it is.
    noise = random.standard_exponential(len(weights))
    weights *= weights >= _least_weight(weights, draw.sampling)
    return int((weights / np.maximum(noise, 1e-300)).argmax())


def _least_weight(weights: Row, sampling: SamplingParams) -> float:
    """The cut made by min-p, then top-k, then top-p. The largest weight is 1."""
    if not sampling.top_k and sampling.top_p >= 1:
        return sampling.min_p
    kept = np.sort(weights[weights >= sampling.min_p])[::-1][: sampling.top_k or None]
    mass = kept.cumsum(dtype=np.float64)
    return float(kept[np.searchsorted(mass, sampling.top_p * mass[-1])])


def _largest(values: Row, count: int) -> list[int]:
    count = min(count, len(values))
    if not count:
        return []
    indices = np.argpartition(values, -count)[-count:]
    return [int(i) for i in indices[np.argsort(-values[indices], kind="stable")]]
