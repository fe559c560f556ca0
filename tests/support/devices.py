"""The GPU engine in this process. It needs only torch and Triton, as `make gpu-check` uses it."""

import contextlib
import gc
from typing import NamedTuple

import torch

from splitserve.checkpoint.weights import CheckpointReader
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.engine.scheduler import Scheduler, SchedulerStats
from splitserve.engine.sequence import Sequence
from splitserve.executor.drafter import MtpDrafter
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.rehearsal import ModelRehearsal
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.loading import list_variants
from splitserve.kernels.reference.kernels import ReferenceKernels
from splitserve.kvcache.manager import CacheManager
from splitserve.kvcache.storage import KvCache
from splitserve.layout import RankCoords
from splitserve.models.build import whole_model
from tests.support.graph_stand_in import GraphStandIn

BLOCK_SIZE = 16
BLOCKS = 32
CONTEXT = 512
# Each capture runs the model, which takes the interpreter seconds.
INTERPRETED_GRAPH_SIZES = (2, 6, 16)


def device_runner(checkpoint, kernels, engine_config):
    rehearsal = ModelRehearsal(checkpoint.config, RankCoords(), engine_config)
    kernels.launch.add(list_variants(kernels.target, rehearsal))
    kernels.runtime.finish_loading()
    sizes = TritonBackend(memory=0).graph_sizes(engine_config, ranks=1)
    if kernels.device.type == "cpu":
        sizes = [size for size in sizes if size in INTERPRETED_GRAPH_SIZES]
        kernels.runtime.capture = GraphStandIn(kernels.launch).capture
    # Collecting an earlier test's graph in the middle of a capture would spoil that capture.
    gc.collect()
    return _runner(checkpoint, kernels, engine_config, sizes)


def reference_runner(checkpoint, engine_config):
    """Plain torch on the CPU, with no graphs, and with the host's sampler."""
    return _runner(checkpoint, ReferenceKernels(torch.float32), engine_config, sizes=[])


def _runner(checkpoint, kernels, engine_config, sizes):
    """The cache starts full of NaN, so reading an unwritten entry shows."""
    config = checkpoint.config
    model = whole_model(
        config, kernels, CheckpointReader(checkpoint), CONTEXT, engine_config.quantization
    )
    spec = config.cache_spec(engine_config.cache_dtype(config.dtype), BLOCK_SIZE)
    # The rows that pad a graph use one spare block.
    cache = KvCache(spec, range(config.layer_count), BLOCKS + 1, kernels.runtime.allocate)
    cache.region.fill_(0xFF)
    drafter = None
    if config.uses_mtp:
        drafter = MtpDrafter(
            model, cache, engine_config.speculative_tokens, engine_config.step_tokens
        )
    graphs = DecodeGraphs(model, cache, sizes, CONTEXT) if sizes else None
    return ModelRunner(model, cache, graphs, drafter, engine_config.max_num_seqs)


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


class Generated(NamedTuple):
    answers: list
    stats: SchedulerStats
    # This many steps were started while the one before was still in flight.
    overlapped_steps: int

    @property
    def tokens(self):
        return [[token.id for token in answer] for answer in self.answers]


def generate(runner, engine_config, prompts, params):
    """Each step is started before the last is collected, where a worker would do so."""
    blocks = dict.fromkeys(runner.cache.pools, BLOCKS)
    cache = CacheManager.of(runner.cache.spec, blocks, engine_config)
    traits = ExecutorTraits(supports_overlap=True, uses_mtp=runner.model.config.uses_mtp)
    scheduler = Scheduler(engine_config, cache, FirstComeFirstServed(), traits)
    sequences = []
    for prompt, sampling in zip(prompts, params, strict=True):
        sequences.append(Sequence(list(prompt), cache.new_hashes(""), sampling, len(prompt)))
        scheduler.add(sequences[-1])
    in_flight = []
    overlapped_steps = 0
    while in_flight or not all(sequence.finish_reason for sequence in sequences):
        step = scheduler.schedule() if scheduler.can_schedule(len(in_flight)) else None
        if step:
            overlapped_steps += len(in_flight)
            with no_waiting_for(runner.device):
                in_flight.append((step, runner.start(step.chunks)))
        else:
            step, collect = in_flight.pop(0)
            scheduler.update(step, collect())
    answers = [sequence.output for sequence in sequences]
    assert list(map(len, answers)) == [sampling.max_tokens for sampling in params]
    return Generated(answers, scheduler.stats(), overlapped_steps)
