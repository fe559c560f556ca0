"""The GPU engine in this process. It needs only torch and Triton, as `make gpu-check` uses it."""

import contextlib

import torch

from splitserve.checkpoint.weights import CheckpointReader
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.engine.sampling_params import SamplingParams
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.rehearsal import ModelRehearsal
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.loading import list_variants
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.manager import CacheManager
from splitserve.kvcache.storage import KvCache
from splitserve.layout import RankCoords
from splitserve.models.build import whole_model

BLOCK_SIZE = 16
BLOCKS = 32
CONTEXT = 512


def device_runner(checkpoint, kernels, engine_config):
    """The cache starts full of NaN, so reading an unwritten entry shows."""
    config = checkpoint.config
    rehearsal = ModelRehearsal(config, RankCoords(), engine_config)
    kernels.launch.add(list_variants(kernels.target, rehearsal))
    kernels.runtime.finish_loading()
    model = whole_model(config, kernels, CheckpointReader(checkpoint), CONTEXT)
    spec = config.cache_spec(engine_config.cache_dtype(config.dtype), BLOCK_SIZE)
    # The rows that pad a graph use one spare block.
    cache = KvCache(spec, range(config.num_hidden_layers), BLOCKS + 1, kernels.runtime.allocate)
    cache.region.fill_(0xFF)
    sizes = TritonBackend(memory=0).graph_sizes(engine_config, ranks=1)
    graphs = DecodeGraphs(model, cache, sizes, CONTEXT) if sizes else None
    return ModelRunner(model, cache, graphs)


@contextlib.contextmanager
def no_waiting_for(device):
    """Makes any call that waits for a GPU raise an error."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def generate(runner, engine_config, prompts, lengths):
    """Each step is started before the last is collected, as in a worker."""
    cache = CacheManager(BLOCK_SIZE, BlockPool(BLOCKS))
    traits = ExecutorTraits(supports_overlap=True)
    scheduler = Scheduler(engine_config, cache, FirstComeFirstServed(), traits)
    sequences = []
    for prompt, length in zip(prompts, lengths, strict=True):
        params = SamplingParams(length, logprobs=1)
        sequences.append(Sequence(list(prompt), cache.new_hashes(""), params, len(prompt)))
        scheduler.add(sequences[-1])
    in_flight = []
    while in_flight or not all(sequence.finish_reason for sequence in sequences):
        step = scheduler.schedule() if scheduler.can_schedule(len(in_flight)) else None
        if step:
            with no_waiting_for(runner.device):
                in_flight.append((step, runner.start(step.chunks)))
        else:
            step, collect = in_flight.pop(0)
            scheduler.update(step, collect())
    assert [len(sequence.output) for sequence in sequences] == lengths
    return [sequence.output for sequence in sequences]
