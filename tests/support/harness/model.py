"""A made-up model, whose answers depend on every cache entry that it reads.

A token's cache entry is a hash of the token and of the entry before it, so it records the whole
prefix. The logits after a token are drawn from a hash of all the entries up to it. A block that is
wrong, reused, misplaced or missing therefore changes every later logprob.
"""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np
import xxhash

from splitserve.engine.sampling_params import SampledToken
from tests.support.checkpoints import VOCABULARY

# A scripted token gets this much added to its score, which outweighs any other.
_SCRIPT_BONUS = 1000
_LOGIT_SPREAD = 2
# A test that checks an answer needs the same random numbers as the worker that has just made it.
_REMEMBERED_DRAWS = 4096


class Weights(NamedTuple):
    # Another seed gives other logits.
    seed: int
    # An empty one stands for a worker that sends none.
    fingerprint: str


WEIGHTS = Weights(0, "made-up")


def entries_after(previous_entry, tokens):
    """The cache entries of some tokens. Before a sequence's first token, the entry counts as 0."""
    entries = []
    for token in tokens:
        previous_entry = xxhash.xxh3_64_intdigest(token.to_bytes(4), seed=previous_entry)
        entries.append(previous_entry)
    return np.array(entries, np.uint64)


def logprobs_after(entries, weights):
    """The distribution of the token that follows these cache entries."""
    return _logprobs_from(xxhash.xxh3_64_intdigest(entries, seed=weights.seed))


@functools.lru_cache(_REMEMBERED_DRAWS)
def _logprobs_from(digest):
    logits = np.random.default_rng(digest).normal(scale=_LOGIT_SPREAD, size=VOCABULARY)
    return logits - np.log(np.exp(logits).sum())


def answer_logprobs(prompt, answer, weights=WEIGHTS):
    """Row i is the distribution at the position of `answer[i]`, computed with no cache."""
    entries = entries_after(0, prompt + answer)
    return [
        logprobs_after(entries[:position], weights) for position in range(len(prompt), len(entries))
    ]


def sample(logprobs, request, script):
    """Chooses a token, following `script` where the request allows. None means that none may come.

    It ignores top-p, min-p and the repetition penalty, which are tested with the real sampler.
    """
    token = request.given
    if token is None:
        scores = _scores(logprobs, request, script)
        if scores.max() == -np.inf:
            return None
        token = _choose(scores, request)
    if request.params.logprobs is None:
        return SampledToken(token)
    count = request.params.logprobs
    likeliest = np.argsort(-logprobs)[:count].tolist() if count else []
    alternatives = tuple((other, float(logprobs[other])) for other in likeliest)
    return SampledToken(token, float(logprobs[token]), alternatives)


def _scores(logprobs, request, script):
    params = request.params
    scores = logprobs.copy()
    answer_length = request.position - request.prompt_length
    if answer_length < len(script):
        scores[script[answer_length]] += _SCRIPT_BONUS
    if params.logit_bias:
        scores[params.logit_bias.tokens] += params.logit_bias.values
    for token, count in Counter(request.earlier_tokens()[request.prompt_length :]).items():
        scores[token] -= params.presence_penalty + count * params.frequency_penalty
    if request.is_before_min_tokens:
        scores[list(params.stop_tokens)] = -np.inf
    if request.allowed is not None:
        mask = np.frombuffer(request.allowed, np.uint8)
        is_allowed = np.unpackbits(mask, count=VOCABULARY, bitorder="little")
        scores[is_allowed == 0] = -np.inf
    return scores


def _choose(scores, request):
    params = request.params
    if 0 < params.top_k < VOCABULARY:
        scores[scores < np.sort(scores)[-params.top_k]] = -np.inf
    temperature = 0 if params.is_greedy else params.temperature
    return draw(scores, temperature, params.seed, request.position)


def draw(scores, temperature, seed, position):
    if not temperature:
        return int(scores.argmax())
    # Adding Gumbel noise and taking the largest score is the same as sampling from the softmax.
    return int((scores / temperature + _noise(seed, position)).argmax())


@functools.lru_cache(_REMEMBERED_DRAWS)
def _noise(seed, position):
    return np.random.default_rng([seed, position]).gumbel(size=VOCABULARY)
