"""The model in this process, with no services around it."""

import dataclasses

import torch

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.engine.sequence import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.select import select_kernels
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import StepShape
from splitserve.models.build import whole_model
from splitserve.models.registry import read_config


def load(
    folder,
    backend="native",
    dtype="float32",
    max_model_len=None,
    blocks=64,
    cache_dtype=None,
    **changes,
):
    checkpoint = open_checkpoint(
        folder, dataclasses.replace(read_config(folder / "config.json"), **changes)
    )
    config, kernels = checkpoint.config, select_kernels(backend, getattr(torch, dtype), 2)
    read = CheckpointReader(checkpoint)
    cache = KvCache(config.cache_spec(cache_dtype or dtype, 16), range(config.layer_count), blocks)
    cache.region.fill_(0xFF)  # NaN
    return ModelRunner(
        whole_model(config, kernels, read, config.context_length(max_model_len)), cache
    )


def logprobs_in_chunks(runner, tokens, sizes):
    """For every token, computed in chunks of the given sizes through scattered blocks."""
    blocks, start, rows = list(reversed(range(len(runner.cache.memory)))), 0, []
    for size in sizes:
        batch = runner.make_batch([Chunk(tokens[start : start + size], start, blocks, None)])
        batch = dataclasses.replace(
            batch, logit_rows=torch.arange(size), step_shape=StepShape(size, True, True)
        )
        rows.append(runner.model.forward(batch, runner.cache))
        start += size
    return torch.cat(rows).log_softmax(-1)
