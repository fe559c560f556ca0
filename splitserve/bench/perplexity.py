"""Measures what each type of cache does to a model's predictions."""

import math
from dataclasses import replace

import torch

from splitserve.config import CacheDType
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.models.decoder import Decoder

_BLOCK_SIZE = 16
_STEP_TOKENS = 256


def perplexity(model: Decoder, cache_dtype: CacheDType, tokens: list[int], window: int) -> float:
    """Each window of the text starts from an empty cache."""
    blocks = list(range(blocks_for(window, _BLOCK_SIZE)))
    spec = model.config.cache_spec(cache_dtype, _BLOCK_SIZE)
    runner = ModelRunner(
        model,
        KvCache(
            spec, range(model.config.num_hidden_layers), len(blocks), model.kernels.runtime.allocate
        ),
    )
    loss = 0.0
    for first in range(0, len(tokens) - 1, window):
        text = tokens[first : first + window + 1]
        for start in range(0, len(text) - 1, _STEP_TOKENS):
            targets = torch.tensor(text[start + 1 : start + 1 + _STEP_TOKENS])
            chunk = Chunk(text[start : start + len(targets)], start, blocks, None)
            batch = runner.make_batch([chunk])
            shape = StepShape(len(targets), has_prompts=True, wants_logits=True)
            logits = model.forward(
                replace(batch, logit_rows=torch.arange(len(targets)), step_shape=shape),
                runner.cache,
            )
            assert logits is not None
            loss += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    return math.exp(loss / (len(tokens) - 1))
