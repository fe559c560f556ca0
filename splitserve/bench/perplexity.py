"""Measures what each type of KV cache does to a model's predictions."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from splitserve.bench.models import ModelAndText
from splitserve.config import CacheDType
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.errors import UserError
from splitserve.executor.runner import ModelRunner
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.models.decoder import Decoder

_BLOCK_SIZE = 16
_STEP_TOKENS = 256


@dataclass(frozen=True)
class CacheResult:
    cache_dtype: CacheDType
    token_bytes: int
    perplexity: float


def compare_cache_types(loaded: ModelAndText) -> Iterator[CacheResult]:
    for cache_dtype in ("float32", "bfloat16", "fp8"):
        # A family that has no FP8 cache refuses that type, which is then left out.
        with contextlib.suppress(UserError):
            token_bytes = loaded.model.config.cache_spec(cache_dtype, _BLOCK_SIZE).token_bytes
            value = perplexity(loaded.model, cache_dtype, loaded.tokens, loaded.context_length)
            yield CacheResult(cache_dtype, token_bytes, value)


def perplexity(
    model: Decoder, cache_dtype: CacheDType, tokens: list[int], context_length: int
) -> float:
    """Scores the text in pieces of `context_length`, each of which starts from an empty cache."""
    blocks = list(range(blocks_for(context_length, _BLOCK_SIZE)))
    spec = model.config.cache_spec(cache_dtype, _BLOCK_SIZE)
    layers = range(model.config.num_hidden_layers)
    runner = ModelRunner(model, KvCache(spec, layers, len(blocks), model.kernels.runtime.allocate))

    # Every token but the first is predicted, so neighbouring pieces overlap by one token.
    predicted_tokens = len(tokens) - 1
    loss = 0.0
    for first in range(0, predicted_tokens, context_length):
        piece = tokens[first : first + context_length + 1]
        for start in range(0, len(piece) - 1, _STEP_TOKENS):
            targets = piece[start + 1 : start + 1 + _STEP_TOKENS]
            chunk = Chunk(piece[start : start + len(targets)], start, blocks, None)
            loss += _summed_loss(model, runner, chunk, targets)
    return math.exp(loss / predicted_tokens)


def _summed_loss(model: Decoder, runner: ModelRunner, chunk: Chunk, targets: list[int]) -> float:
    """Runs one step that has logits at every position, and returns its total cross-entropy."""
    batch = replace(
        runner.make_batch([chunk]),
        logit_rows=torch.arange(len(targets)),
        step_shape=StepShape(len(targets), has_prompts=True, wants_logits=True),
    )
    logits = model.forward(batch, runner.cache)
    assert logits is not None
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum"))
