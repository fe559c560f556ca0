"""The GPU engine in this process. It needs only torch and Triton, as `make gpu-check` uses it."""

import contextlib

import torch

from splitserve.checkpoint.weights import CheckpointReader
from splitserve.engine.sampling_params import SamplingParams
from splitserve.engine.scheduler import Limits, Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.executor.device_runner import DeviceModelRunner
from splitserve.executor.graphs import DecodeGraphs, capture_on
from splitserve.executor.variants import list_variants
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import BlockHashes
from splitserve.kvcache.storage import KvCache
from splitserve.layout import RankCoords
from splitserve.models.build import whole_model

BLOCKS = 32


def device_runner(checkpoint, kernels, options, capture=None):
    config = checkpoint.config
    kernels.launch.add(list_variants(config, RankCoords(), options, kernels.target))
    kernels.launch.is_sealed = True
    model = whole_model(config, kernels, CheckpointReader(checkpoint), 512)
    spec = config.cache_spec(options.cache_dtype(config), 16)
    cache = KvCache(spec, range(config.num_hidden_layers), BLOCKS + 1, kernels.device)
    cache.region.fill_(0xFF)  # NaN
    runner = DeviceModelRunner(model, cache)
    if sizes := options.graph_sizes:
        runner.graphs = DecodeGraphs(
            model, cache, sizes, 512, capture or capture_on(kernels.device)
        )
    return runner


@contextlib.contextmanager
def no_waiting_for(device):
    is_gpu = device.type == "cuda"
    is_gpu and torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        is_gpu and torch.cuda.set_sync_debug_mode("default")


def generate(runner, options, prompts, lengths):
    """Each step is started before the last is collected, as in a worker."""
    limits = Limits(16, options.max_num_seqs, options.max_num_batched_tokens, looks_ahead=True)
    scheduler, out = Scheduler(BlockPool(BLOCKS), limits), []
    sequences = [
        Sequence(list(prompt), BlockHashes(16), SamplingParams(length, logprobs=1), len(prompt))
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    scheduler.waiting.extend(sequences)
    while scheduler.waiting or scheduler.active:
        if scheduler.has_room(len(out)) and (step := scheduler.schedule()):
            with no_waiting_for(runner.device):
                out.append((step, runner.start(step.chunks)))
        else:
            step, collect = out.pop(0)
            scheduler.update(step, collect())
    assert [len(sequence.unsent) for sequence in sequences] == lengths
    return [sequence.unsent for sequence in sequences]
