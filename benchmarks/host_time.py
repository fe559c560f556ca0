"""The host's CPU time for one replayed decode step of a GPU worker. It needs no GPU.

    python benchmarks/host_time.py

The scheduler, the messages between ranks, the runner, the graphs' inputs and the sampler are the
real ones. Only launching a kernel and replaying a graph do nothing. The device's memory is the
host's, so copies that a GPU would make are counted too, and a small vocabulary keeps them short.
"""

import pickle
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitserve.bench.random_model import BENCH_CONFIG, RandomWeights
from splitserve.config import EngineConfig, LatencyTargets
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.fair_policy import default_policy
from splitserve.engine.sampling_params import LogitBias, Samples, SamplingParams
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import FillOffer, Sequence
from splitserve.engine.step import Step
from splitserve.executor.batches import shape_of
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.loading import keep_collections_out_of_steps
from splitserve.executor.runner import ModelRunner
from splitserve.executor.step_codec import StepDecoder, StepEncoder
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.targets import TARGETS
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.manager import CacheManager
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.storage import KvCache
from splitserve.models.build import whole_model

# The model's layers never run, so their sizes do not matter.
CONFIG = replace(BENCH_CONFIG, vocab_size=1024, num_hidden_layers=1, intermediate_size=128)
BLOCK_SIZE = EngineConfig.block_size
# Each stream takes one new block in this many steps.
STEPS_IN_ROUND = BLOCK_SIZE
ROUNDS = 7
_TO_MS = 1000 / STEPS_IN_ROUND
ANSWER_TOKENS = (ROUNDS + 1) * STEPS_IN_ROUND

PLAIN = SamplingParams(ANSWER_TOKENS, temperature=0.6, top_p=0.95)
PENALISED = replace(PLAIN, presence_penalty=0.5, frequency_penalty=0.5, repetition_penalty=1.1)
BIASED = replace(PLAIN, logit_bias=LogitBias.of(dict.fromkeys(range(CONFIG.vocab_size), 1.0)))


class Case(NamedTuple):
    name: str
    streams: int
    context: int
    params: SamplingParams


CASES = [
    *(Case("penalised", 256, context, PENALISED) for context in (256, 4096, 32768)),
    *(Case("plain", 128, context, PLAIN) for context in (256, 4096, 32768)),
    Case("a bias for every token", 128, 4096, BIASED),
]


@dataclass
class Costs:
    first_rank_seconds: float = 0
    # The sampler's time, penalties included, is a part of the first rank's.
    sampler_seconds: float = 0
    follower_seconds: float = 0
    message_bytes: int = 0


def stubbed_runner(engine_config: EngineConfig, context: int) -> ModelRunner:
    kernels = TritonKernels(TARGETS["sm_90"], torch.bfloat16, torch.device("cpu"), KernelLauncher())
    runtime: Any = kernels.runtime

    def sample_zeros(scores: Tensor, settings: Tensor, seeds: Tensor) -> Tensor:
        # Nothing has written to these, so they might not be numbers.
        scores.zero_()
        return kernels.sample(scores, settings, seeds).zero_()

    runtime.sampling_kernel = sample_zeros
    runtime.capture = lambda work: lambda: None
    model = whole_model(CONFIG, kernels, RandomWeights(CONFIG), context)
    cache = KvCache(CONFIG.cache_spec("bfloat16", BLOCK_SIZE), range(1), 1, runtime.allocate)
    sizes = TritonBackend(memory=0).graph_sizes(engine_config, ranks=1)
    graphs = DecodeGraphs(model, cache, sizes, context)
    return ModelRunner(model, cache, graphs, max_num_seqs=engine_config.max_num_seqs)


class Replica:
    """A first rank and a follower, which decode streams that came by hand-off."""

    def __init__(self, case: Case) -> None:
        config = EngineConfig(max_num_seqs=case.streams)
        longest = case.context + STEPS_IN_ROUND + ANSWER_TOKENS
        self._first = stubbed_runner(config, longest)
        sampler: Any = self._first._sampler
        sampler.start = self._timing("sampler_seconds")(sampler.start)
        self._follower = stubbed_runner(config, longest)
        self._encoder = StepEncoder(case.streams)
        self._decoder = StepDecoder()
        blocks = case.streams * (blocks_for(longest, BLOCK_SIZE) + 1)
        cache = CacheManager.of(self._first.cache.spec, {FULL: blocks}, config)
        traits = ExecutorTraits(supports_overlap=True)
        self._scheduler = Scheduler(
            config, cache, default_policy(config, LatencyTargets(), traits), traits
        )
        self._admit(case, cache)
        self._costs = Costs()
        self._in_flight = self._start()
        self._step()

    def run_round(self) -> Costs:
        """The costs of STEPS_IN_ROUND steps, each of which overlaps the one before."""
        self._costs = Costs()
        for _ in range(STEPS_IN_ROUND):
            self._step()
        return self._costs

    def _admit(self, case: Case, cache: CacheManager) -> None:
        sequences = []
        for stream in range(case.streams):
            # The lengths differ, so that every step has some streams that take a block.
            length = case.context + stream % STEPS_IN_ROUND
            tokens = [stream, *(index % CONFIG.vocab_size for index in range(1, length))]
            offers = [FillOffer(length - 1)]
            sequences.append(Sequence(tokens, cache.new_hashes(""), case.params, length, offers))
            self._scheduler.add(sequences[-1])
        self._scheduler.schedule()
        for sequence in sequences:
            self._scheduler.end_fill(sequence, sequence.input_tokens)

    def _step(self) -> None:
        with self._timing("first_rank_seconds"):
            assert self._scheduler.can_schedule(steps_in_flight=1)
        started = self._start()
        with self._timing("first_rank_seconds"):
            self._scheduler.update(*self._in_flight)
            self._scheduler.take_changed()
        self._in_flight = started

    def _start(self) -> tuple[Step, Samples]:
        with self._timing("first_rank_seconds"):
            step = self._scheduler.schedule()
            assert step
            shape = shape_of(step.chunks)
            message = pickle.dumps((self._encoder.encode(step.chunks), shape))
            samples = self._first.run(step.chunks, shape)
        self._costs.message_bytes += len(message)
        with self._timing("follower_seconds"):
            encoded, shape = pickle.loads(message)
            self._follower.start(self._decoder.decode(encoded), shape)
        return step, samples

    @contextmanager
    def _timing(self, cost: str) -> Iterator[None]:
        start = time.thread_time()
        yield
        setattr(self._costs, cost, getattr(self._costs, cost) + time.thread_time() - start)


def main() -> None:
    torch.set_num_threads(1)
    keep_collections_out_of_steps()
    print("| Streams | Context | Sampling | First rank | Its sampler | Follower | Message, bytes |")
    print("|---|---|---|---|---|---|---|")
    replicas = [Replica(case) for case in CASES]
    rounds: list[list[Costs]] = [[] for _ in CASES]
    # The cases take turns, so that a change in the machine's speed falls on them all.
    for _ in range(ROUNDS):
        for replica, costs in zip(replicas, rounds, strict=True):
            costs.append(replica.run_round())
    for case, costs in zip(CASES, rounds, strict=True):
        times = " | ".join(
            f"{statistics.median(getattr(each, cost) for each in costs) * _TO_MS:.1f} ms"
            for cost in ("first_rank_seconds", "sampler_seconds", "follower_seconds")
        )
        message_bytes = costs[-1].message_bytes // STEPS_IN_ROUND
        print(f"| {case.streams} | {case.context:,} | {case.name} | {times} | {message_bytes:,} |")


if __name__ == "__main__":
    main()
