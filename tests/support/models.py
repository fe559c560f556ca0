"""The model in this process, with no services around it."""

import dataclasses

import torch

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.select import select_kernels
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.storage import KvCache
from splitserve.models.build import whole_model
from splitserve.models.registry import read_config

BLOCK_SIZE = 16

_THREADS = 2
# Bytes of all ones are NaN in every float type.
_NAN_BYTE = 0xFF


def load(
    folder,
    backend="native",
    dtype="float32",
    max_model_len=None,
    blocks=64,
    cache_dtype=None,
    quantisation=None,
    **changes,
):
    """Returns a runner whose cache starts full of NaN, so that reading an unwritten entry shows.

    `changes` replace fields of the model's config.
    """
    config = dataclasses.replace(read_config(folder / "config.json"), **changes)
    checkpoint = open_checkpoint(folder, config)
    config = checkpoint.config
    kernels = select_kernels(backend, dtype, _THREADS)
    spec = config.cache_spec(cache_dtype or dtype, BLOCK_SIZE)
    cache = KvCache(spec, range(config.layer_count), blocks, kernels.runtime.allocate)
    cache.region.fill_(_NAN_BYTE)
    context_length = config.context_length(max_model_len)
    model = whole_model(config, kernels, CheckpointReader(checkpoint), context_length, quantisation)
    return ModelRunner(model, cache)


def logprobs_in_chunks(runner, tokens, sizes):
    """The logprobs after every token, computed in chunks of these sizes and in reversed blocks."""
    blocks = list(reversed(range(len(runner.cache.pools[FULL]))))
    start = 0
    logits = []
    for size in sizes:
        batch = runner.make_batch([Chunk(tokens[start : start + size], start, blocks)])
        shape = StepShape(size, has_prompts=True, wants_logits=True)
        batch = dataclasses.replace(batch, logit_rows=torch.arange(size), step_shape=shape)
        logits.append(runner.model.forward(batch, runner.cache))
        start += size
    return torch.cat(logits).log_softmax(-1)
