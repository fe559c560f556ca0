"""Makes a rank ready, in the order that finds each fault soonest.

The ranks compare their settings, then take the memory for communication, then load weights, and
only then allocate the cache. A worst-case step proves that the rest is enough.
"""

import contextlib
import ctypes
import json
import os
import secrets
import sys
from dataclasses import asdict, dataclass
from typing import Any

import torch
import xxhash

from splitserve.checkpoint.weights import CheckpointReader, Progress
from splitserve.config import EngineConfig
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.distributed.world import World
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.sequence import Chunk
from splitserve.errors import UserError
from splitserve.executor.batches import shape_of
from splitserve.executor.drafter import MtpDrafter
from splitserve.executor.graphs import DecodeGraphs, capture_on
from splitserve.executor.rank import Rank, Source
from splitserve.executor.runner import ModelRunner
from splitserve.executor.triton_setup import open_triton
from splitserve.executor.watchdog import Watchdog
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.interface import Kernels
from splitserve.kernels.select import select_kernels
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.kvtransfer.choose import choose_transport
from splitserve.layout import split
from splitserve.models.build import make_model
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Decoder
from splitserve.planner.plan import Plan
from splitserve.rpc.signature import PROTOCOL_VERSION, first_difference
from splitserve.v1.common_pb2 import RankStatus
from splitserve.worker.preflight import Preflight
from splitserve.worker.settings import WorkerSettings


@dataclass(frozen=True)
class LoadedRank:
    rank: Rank
    worker_id: str
    signature: dict[str, str]
    kernels: str
    blocks: int
    # Of this rank's replica.
    sources: list[Source]
    statuses: list[RankStatus]


def start_rank(
    settings: WorkerSettings,
    checked: Preflight,
    world: World,
    watchdog: Watchdog,
    advertised_host: str,
    progress: Progress,
) -> LoadedRank:
    coords, plan, config = world.coords, checked.plan, checked.checkpoint.config
    choice = choose_transport(settings.transport, settings.host, settings.own_ucx_devices)
    signature = _agree_on_signature(settings, checked, world, choice.kind)
    worker_id = world.gather(f"{settings.role}-{secrets.token_hex(4)}")[0]
    kernels: Kernels[Any]
    if triton := open_triton(settings, plan, coords) if settings.uses_triton else None:
        kernels = triton
    else:
        dtype = getattr(torch, settings.engine_config.weight_dtype(config))
        kernels = select_kernels(settings.kernels, dtype, plan.footprint.device.threads)

    collectives = Collectives(coords, kernels.device)
    collectives.warm_up()
    exchange = ExpertExchange(collectives, size) if (size := plan.footprint.exchange) else None

    shard = checked.shard(coords)
    build = BuildContext(config, shard, kernels, collectives, CheckpointReader(checked.checkpoint))
    model = make_model(build, plan.context_length, exchange, progress)
    blocks = min(world.gather(plan.blocks))
    spare = int(
        bool(triton and settings.engine_config.graph_sizes)
    )  # for the rows that pad a graph
    cache = KvCache(plan.cache, shard.layers, blocks + spare, kernels.device, plan.window_blocks)
    name = f"{worker_id}/{coords.rank}"
    transport = choice.open(name, cache.region, settings.host, advertised_host)

    _keep_freed_memory()
    runner = _runner(model, cache, plan, bool(triton))
    neighbours = None
    if settings.seat and isinstance(kernels, CpuKernels):
        with contextlib.suppress(OSError):  # without /proc, it keeps to its own cores
            threads = plan.footprint.device.threads
            neighbours = CoreLending(settings.seat, threads, kernels.set_threads)
    rank = Rank(runner, transport, watchdog, neighbours)
    _clear_trial_blocks(cache)
    trial = _worst_case(settings.engine_config)
    if any(world.gather(None in rank.step(trial, shape_of(trial)).result().tokens)):
        raise UserError(
            f"The weights in {checked.checkpoint.folder} give NaN, so they are damaged. "
            "Download or copy the checkpoint again."
        )
    _clear_trial_blocks(cache)  # its streams raced for the same slots
    for counts in model.expert_counts().values():
        counts.zero_()
    if triton:
        triton.launch.is_sealed = True
    if cache.memory.is_cuda:
        torch.cuda.synchronize()

    status = RankStatus(
        rank=coords.rank,
        pid=os.getpid(),
        layers=[shard.layers[0], shard.layers[-1]],
        weight_bytes=model.weight_bytes,
        communication_bytes=exchange.nbytes if exchange else 0,
        kv_bytes=cache.region.nbytes,
    )
    everyone = world.gather((Source(transport.peer, shard.layers, cache.memory.nbytes), status))
    sources, statuses = zip(*(everyone[member] for member in coords.replica_ranks), strict=True)
    return LoadedRank(
        rank, worker_id, signature, kernels.name, blocks, list(sources), list(statuses)
    )


def _runner(model: Decoder, cache: KvCache, plan: Plan, uses_triton: bool) -> ModelRunner:
    engine_config, sizes = plan.footprint.engine_config, plan.footprint.graph_sizes
    runner, capture = ModelRunner(model, cache), capture_on(model.kernels.device)
    if uses_triton:
        from splitserve.executor.device_runner import DeviceModelRunner  # which imports Triton

        runner, sizes = DeviceModelRunner(model, cache), engine_config.graph_sizes
    elif isinstance(model.kernels, CpuKernels):
        capture = model.kernels.capture
    if model.mtp_layer:
        runner.drafter = MtpDrafter(
            runner, engine_config.speculative_tokens, engine_config.max_num_batched_tokens
        )
    if sizes:
        runner.graphs = DecodeGraphs(model, cache, sizes, plan.context_length, capture)
    return runner


def _clear_trial_blocks(cache: KvCache) -> None:
    for pool in cache.pools:
        pool[0] = 0


def _agree_on_signature(
    settings: WorkerSettings, checked: Preflight, world: World, transport: str
) -> dict[str, str]:
    """What other workers must share. This one's own ranks must share more."""
    config, plan = checked.checkpoint.config, checked.plan
    fields = asdict(config)
    del fields["max_position_embeddings"], fields["dtype"], fields["num_nextn_predict_layers"]
    fields["speculative-tokens with an MTP layer"] = fields.pop("uses_mtp")
    rope = fields.pop("rope_parameters")
    rope["long_factor"] = rope["short_factor"] = config.longrope_factors(plan.context_length)
    fields |= {f"rope_parameters.{name}": value for name, value in rope.items()}
    signature = {name: json.dumps(value) for name, value in fields.items()} | {
        "protocol": PROTOCOL_VERSION,
        "tokenizer": xxhash.xxh3_64_hexdigest(checked.text.tokenizer_json.encode()),
        "block_size": str(plan.cache.block_size),
        "kv_cache_dtype": settings.engine_config.cache_dtype(config),
        "transport": transport,
    }
    # One rank on each host reads the files for this; the others read only their own slices.
    is_reader = settings.launch.local_rank == 0
    hosts = world.gather(checked.checkpoint.fingerprint() if is_reader else "")
    signature["weights"] = hosts[world.coords.rank] or hosts[0]
    internal = asdict(settings.engine_config) | {
        "role": settings.role,
        "layout": settings.layout,
        "device": settings.gpu.target if settings.gpu else "cpu",
        "triton kernels": settings.uses_triton,
        "native kernels": plan.footprint.device.native_kernels,
        "expert load": xxhash.xxh3_64_hexdigest(str(sorted(checked.expert_load.items())).encode()),
    }
    everyone = world.gather(signature | {name: str(value) for name, value in internal.items()})
    for rank, theirs in enumerate(everyone):
        if difference := first_difference(everyone[0], theirs):
            raise UserError(
                f"Rank {rank} differs from rank 0 in {difference}. "
                "Give every host the same checkpoint, flags and installation."
            )
    return signature


def _worst_case(engine_config: EngineConfig) -> list[Chunk]:
    """The most tokens and logits, in short chunks behind a prefix: absorbing needs most memory."""
    size, streams = engine_config.block_size, engine_config.step_streams
    chunks = []
    for stream in range(streams):
        length = len(split(engine_config.max_num_batched_tokens, streams, stream))
        start = 2 * length
        draw = SampleRequest(SamplingParams(max_tokens=1), start + length, 1, [])
        chunks.append(Chunk([0] * length, start, [0] * blocks_for(start + length, size), draw))
    return chunks


def _keep_freed_memory() -> None:
    """Stops glibc from returning each step's activations, only to fault them in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
