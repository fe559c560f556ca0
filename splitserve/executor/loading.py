"""Makes a rank ready, in the order that finds each fault soonest.

Kernels are compiled first. Then the rank takes the memory for communication, loads its weights,
and only then allocates the cache. A worst-case trial step proves that the rest is enough, and a few
typical ones are timed.
"""

import ctypes
import gc
import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from splitserve.checkpoint.folder import Checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.config import WorkerConfig
from splitserve.distributed.all_to_all_exchange import AllToAllExchange
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.environment import RankEnvironment
from splitserve.distributed.world import World
from splitserve.engine.cost_model import TimedStep
from splitserve.engine.step import work_of
from splitserve.errors import UserError
from splitserve.executor.batches import shape_of
from splitserve.executor.block_copies import RankCopier
from splitserve.executor.drafter import MtpDrafter
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.rank import Rank
from splitserve.executor.rehearsal import ModelRehearsal
from splitserve.executor.runner import ModelRunner
from splitserve.executor.shared_weights import shared_weights
from splitserve.executor.trial_steps import typical_steps, worst_case_step
from splitserve.executor.watchdog import Watchdog
from splitserve.kernels.backend import RankSetup
from splitserve.kernels.interface import Kernels
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.storage import KvCache
from splitserve.kvtransfer.endpoint import Source
from splitserve.kvtransfer.transport import Transport
from splitserve.models.build import make_model
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.decoder import Decoder
from splitserve.planner.expert_load import Counts
from splitserve.planner.plan import Plan
from splitserve.v1.common_pb2 import RankStatus

log = logging.getLogger(__name__)

# These are the numbers of glibc's mallopt settings.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# This is more objects than two steps of 256 sequences make.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


@dataclass(frozen=True)
class LoadedRank:
    rank: Rank
    copier: RankCopier
    kernels: str
    # The number of blocks that sequences can be given, by cache group.
    blocks: dict[str, int]
    # These list all the ranks of this rank's replica.
    sources: list[Source]
    statuses: list[RankStatus]
    # The host queues a step on the device, and is then free to prepare the next.
    queues_steps: bool
    shares_cores: bool
    trial_steps: tuple[TimedStep, ...]


@dataclass(frozen=True)
class RankLoader:
    """All of a worker's ranks must call `load` together."""

    config: WorkerConfig
    plan: Plan
    checkpoint: Checkpoint
    expert_load: Counts
    world: World
    watchdog: Watchdog

    def load(self, open_transport: Callable[[Tensor], Transport], progress: Progress) -> LoadedRank:
        plan = self.plan
        coords = self.world.coords
        kernels = self._open_kernels()
        shares_logits = plan.backend.samples_on_device or plan.config.uses_mtp
        collectives = Collectives(coords, kernels.device, shares_logits)
        collectives.warm_up()
        size = plan.footprint.exchange
        exchange = AllToAllExchange(collectives, kernels.token_rows, size) if size else None

        shard = plan.shard(coords, self.expert_load)
        reader = CheckpointReader(self.checkpoint)
        quantisation = plan.engine_config.quantization
        build = BuildContext(
            self.checkpoint.config, shard, kernels, collectives, reader, quantisation
        )
        began_at = time.monotonic()
        shared = shared_weights(self.config.runtime.weights, plan, self.checkpoint, shard)
        with kernels.runtime.loading_weights(shared):
            model = make_model(build, plan.context_length, exchange, progress)
        log.debug("Rank %d loaded its weights in %.2f s.", coords.rank, time.monotonic() - began_at)

        # Hosts may differ in free memory, and all ranks must have the same blocks.
        blocks = plan.blocks | {FULL: min(self.world.gather(plan.blocks[FULL]))}
        pool_sizes = {group: count + plan.padding_blocks(group) for group, count in blocks.items()}
        heads = plan.cache.head_share(coords.layout.tp, coords.tp_index)
        cache = KvCache(plan.cache, shard.layers, pool_sizes, kernels.runtime.allocate, heads)
        transport = open_transport(cache.region)

        _keep_freed_memory()
        rank = Rank(self._make_runner(model, cache), transport, self.watchdog)
        trial_steps = self._run_trial_steps(rank, cache)
        model.reset_expert_counts()
        kernels.runtime.finish_loading()
        keep_collections_out_of_steps()

        source = Source(transport.peer, shard.layers, cache.offsets, heads)
        status = RankStatus(
            rank=coords.rank,
            pid=os.getpid(),
            layers=[shard.layers[0], shard.layers[-1]],
            weight_bytes=model.weight_bytes,
            communication_bytes=exchange.nbytes if exchange else 0,
            kv_bytes=cache.region.nbytes,
        )
        return LoadedRank(
            rank=rank,
            copier=RankCopier(cache, kernels.runtime),
            kernels=kernels.name,
            blocks=blocks,
            sources=self._gather_in_replica(source),
            statuses=self._gather_in_replica(status),
            queues_steps=kernels.runtime.is_asynchronous,
            shares_cores=kernels.runtime.shares_cores,
            trial_steps=trial_steps,
        )

    def _open_kernels(self) -> Kernels[Any]:
        plan = self.plan
        coords = self.world.coords
        environment = RankEnvironment.read(coords.layout)
        rank_plan = plan.ranks[coords.rank]
        setup = RankSetup(
            rank=coords.rank,
            local_rank=environment.local_rank,
            local_ranks=environment.local_world_size,
            planned_bytes=rank_plan.fixed_bytes + plan.blocks[FULL] * rank_plan.block_bytes,
            rehearsal=ModelRehearsal(plan.config, coords, plan.engine_config),
            kernel_cache=self.config.runtime.kernel_cache,
            busy_flag=self.config.busy_flag,
        )
        return plan.backend.open(plan.engine_config.weight_dtype(plan.config.dtype), setup)

    def _make_runner(self, model: Decoder, cache: KvCache) -> ModelRunner:
        engine_config = self.plan.engine_config
        # The drafter comes first, because the graphs must leave it each step's final states.
        drafter = None
        if model.mtp_layer:
            drafter = MtpDrafter(
                model, cache, engine_config.speculative_tokens, engine_config.step_tokens
            )
        graphs = None
        sizes = self.plan.footprint.graph_sizes
        if sizes:
            graphs = DecodeGraphs(model, cache, sizes, self.plan.context_length)
        return ModelRunner(model, cache, graphs, drafter, engine_config.max_num_seqs)

    def _run_trial_steps(self, rank: Rank, cache: KvCache) -> tuple[TimedStep, ...]:
        chunks = worst_case_step(self.plan.engine_config)
        _clear_first_blocks(cache)
        samples = rank.step(chunks, shape_of(chunks)).result().samples
        if any(self.world.gather(None in samples)):
            raise UserError(
                f"The weights in {self.checkpoint.folder} give NaN, so they are damaged. "
                "Download or copy the checkpoint again."
            )
        # The worst case has warmed the rank up, so these take as long as they will while serving.
        timed = []
        for chunks in typical_steps(self.plan.engine_config, self.plan.context_length):
            began_at = time.monotonic()
            rank.step(chunks, shape_of(chunks)).result()
            timed.append(TimedStep(work_of(chunks), time.monotonic() - began_at))
        # The trials' chunks raced for the same slots, so ranks may hold different bytes there.
        _clear_first_blocks(cache)
        return tuple(timed)

    def _gather_in_replica(self, value: Any) -> list[Any]:
        everyone = self.world.gather(value)
        return [everyone[rank] for rank in self.world.coords.replica_ranks]


def _clear_first_blocks(cache: KvCache) -> None:
    for pool in cache.pools.values():
        pool[0] = 0


def keep_collections_out_of_steps() -> None:
    """A full garbage collection walks all of torch's objects, and every sequence's tokens.

    Steps would bring one on every few seconds, if their objects lived through the young ones.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _keep_freed_memory() -> None:
    """Stops glibc from returning each step's activations, only to fault them in again."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
