"""Four processes that run a model's steps together over Gloo, with no services around them."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.config import EngineConfig
from splitserve.distributed.all_to_all_exchange import AllToAllExchange
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.exchange_route import Route
from splitserve.distributed.exchange_size import ExchangeSize
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout, lay_out
from splitserve.executor.graphs import DecodeGraphs
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.reference.kernels import ReferenceKernels
from splitserve.kernels.sizes import GIB, ceil_div
from splitserve.kvcache.storage import KvCache
from splitserve.layout import Layout, RankCoords
from splitserve.models.build import make_model
from splitserve.models.build_context import BuildContext
from splitserve.planner.plan import make_plan

RANKS = 4
GRAPH_SIZE = 6
STEP_TOKENS = 24

_BLOCK_SIZE = 16
_SAMPLE = SampleRequest(SamplingParams(max_tokens=1), 0, 0, [])


@dataclass(frozen=True)
class ChosenRoute(ExchangeSize):
    """So few ranks and tokens would never get a pool, or a route that can overflow."""

    pool: int = 1
    capacity: int | None = None

    def route(self, tokens):
        tokens = ceil_div(tokens, self.layout.tp)
        capacity = min(self.capacity or self.pool * tokens, self.pool * tokens)
        return Route(self.layout.stage_ranks, tokens, self.pool, capacity)


class Case(NamedTuple):
    folder: Path
    layout: str
    # These are each replica's sequences. Each has a block, and all are equally long.
    sequences: list
    # The last of their tokens are decoded in this many replayed steps, after one eager step.
    decoded: int
    pool: int = 1
    capacity: int | None = None
    uses_triton: bool = False


class Outcome(NamedTuple):
    # These are [steps, sequences, vocabulary], on each replica's rank that gets logits.
    logprobs: torch.Tensor | None
    # This says whether each replay that was checked had overflowed.
    overflows: list
    sent_types: set


def run_on_ranks(cases, folder):
    """Returns each case's outcomes, by rank."""
    (folder / "cases").write_bytes(pickle.dumps(cases))
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, folder, str(rank)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(RANKS)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    by_rank = [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(RANKS)]
    return {name: [Outcome(*each[name]) for each in by_rank] for name in cases}


class _WatchedExchange(AllToAllExchange):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.overflows = []
        self.sent_types = set()

    def has_overflowed(self):
        self.overflows.append(super().has_overflowed())
        return self.overflows[-1]

    def _fields(self, packed, like):
        self.sent_types.add(like.values.dtype)
        return super()._fields(packed, like)


def _open_kernels(case):
    if not case.uses_triton:
        return ReferenceKernels(torch.float32)
    from splitserve.kernels.gpu.local import local_kernels, local_target

    return local_kernels(torch.float32, replace(local_target(), most_widened_rows=0, processors=1))


def _load(case, coords):
    checkpoint = open_checkpoint(case.folder)
    config = checkpoint.config
    engine_config = EngineConfig(dtype="float32", block_size=_BLOCK_SIZE)
    plan = make_plan(config, coords.layout, engine_config, TritonBackend(80 * GIB))
    shard = plan.shard(coords, {})
    kernels = _open_kernels(case)
    collectives = Collectives(coords, kernels.device)
    size = replace(plan.footprint.exchange, step_tokens=STEP_TOKENS, decode_rows=GRAPH_SIZE)
    size = ChosenRoute(**vars(size), pool=case.pool, capacity=case.capacity)
    exchange = _WatchedExchange(collectives, kernels.token_rows, size)
    build = BuildContext(config, shard, kernels, collectives, CheckpointReader(checkpoint))
    heads = plan.cache.head_share(shard.coords.layout.tp, shard.coords.tp_index)
    cache = KvCache(plan.cache, shard.layers, GRAPH_SIZE + 1, kernels.runtime.allocate, heads)
    return make_model(build, _BLOCK_SIZE, exchange), cache


@torch.inference_mode()
def _run(case, rank):
    coords = RankCoords(Layout.parse(case.layout), rank)
    model, cache = _load(case, coords)
    graphs = DecodeGraphs(model, cache, [GRAPH_SIZE], _BLOCK_SIZE)
    most = max(map(len, case.sequences))
    length = len(case.sequences[0][0])
    prompt_length = length - case.decoded

    def chunks_of(start, stop):
        own = enumerate(case.sequences[coords.replica])
        return [Chunk(tokens[start:stop], start, [block], _SAMPLE) for block, tokens in own]

    shape = StepShape(most * prompt_length, has_prompts=True, wants_logits=True)
    batch = lay_out(chunks_of(0, prompt_length), model).batch(
        shape, cache.spec, torch.device("cpu")
    )
    steps = [model.forward(batch, cache)]
    shape = StepShape(most, has_prompts=False, wants_logits=True)
    for position in range(prompt_length, length):
        chunks = chunks_of(position, position + 1)
        graphs.load(chunks, shape)
        logits = graphs.replay(BatchLayout(chunks), shape)
        steps.append(None if logits is None else logits.clone())
    logprobs = None if steps[0] is None else torch.stack(steps).log_softmax(-1)
    # A stage's last send must end before its model is dropped.
    dist.barrier()
    return logprobs, model.exchange.overflows, model.exchange.sent_types


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    cases = pickle.loads((folder / "cases").read_bytes())
    outcomes = {name: _run(case, rank) for name, case in cases.items()}
    (folder / f"rank{rank}").write_bytes(pickle.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
