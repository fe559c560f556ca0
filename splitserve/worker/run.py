"""Puts a worker together and runs it. Every rank's process calls `run_worker`.

The first rank of each replica listens, joins the routers and schedules. The others only load
their part of the model and follow it.
"""

import asyncio
import functools
import logging
from contextlib import AsyncExitStack

from splitserve.config import WorkerConfig
from splitserve.decode.service import DecodeService
from splitserve.distributed.environment import RankEnvironment
from splitserve.engine.engine import Engine
from splitserve.engine.fair_policy import default_policy
from splitserve.engine.messages import step_settings
from splitserve.engine.policy import SchedulingPolicy
from splitserve.kvcache.manager import CacheManager
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer.endpoint import TransferStats
from splitserve.kvtransfer.filler import Filler
from splitserve.kvtransfer.lender import Lender
from splitserve.kvtransfer.quarantine import WriteGuard, enforce_quarantine_cap
from splitserve.kvtransfer.reader import Reader
from splitserve.kvtransfer.tiers import Tiers
from splitserve.layout import RankCoords
from splitserve.prefill.service import PrefillService
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import Supervisor, run_until_first
from splitserve.rpc.messages import ROLE_CODES
from splitserve.rpc.multiplex import MultiplexService
from splitserve.rpc.network import join_address
from splitserve.rpc.probes import serving_probes
from splitserve.rpc.security import warn_if_open
from splitserve.rpc.server import Server
from splitserve.telemetry.traces import Tracer, tracing
from splitserve.v1.decode_pb2 import DecodeRequest
from splitserve.v1.decode_pb2_grpc import add_DecodeServicer_to_server
from splitserve.v1.multiplex_pb2_grpc import add_MultiplexServicer_to_server
from splitserve.v1.prefill_pb2_grpc import add_PrefillServicer_to_server
from splitserve.v1.registry_pb2 import ReplicaInfo
from splitserve.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from splitserve.worker.drain import Departure
from splitserve.worker.metrics import replica_metrics
from splitserve.worker.replica import LoadedReplica, ReplicaLoader
from splitserve.worker.reporter import Reporter
from splitserve.worker.role import RoleSwitch
from splitserve.worker.service import WorkerService
from splitserve.worker.tiers import open_tiers

log = logging.getLogger(__name__)


async def load_with_torch(config: WorkerConfig, supervisor: Supervisor) -> LoadedReplica:
    """Loads the real model. Whatever can fail without importing torch fails first."""
    from splitserve.worker.preflight import find_host, preflight

    host = find_host(config)
    check = functools.cache(functools.partial(preflight, config, host))
    # Hosts take different times to download a model, so their ranks meet before that.
    if not host.spans_hosts:
        await asyncio.to_thread(check)

    from splitserve.worker.startup import start_replica

    return await start_replica(config, host.gpu_index, check, supervisor)


async def run_worker(
    config: WorkerConfig,
    supervisor: Supervisor,
    load_replica: ReplicaLoader = load_with_torch,
    policy: SchedulingPolicy | None = None,
) -> None:
    """Serves until the worker has drained, or until it is cancelled."""
    environment = RankEnvironment.read(config.layout)
    coords = RankCoords(config.layout, environment.rank)
    async with AsyncExitStack() as stack:
        metrics_port = config.metrics_port and config.metrics_port + environment.local_rank
        probes = await stack.enter_async_context(serving_probes(config.host, metrics_port))
        if not coords.leads:
            # On these ranks, loading goes on to follow the first rank, and does not return.
            probes.is_ready = lambda: supervisor.is_ready
            await load_replica(config, supervisor)
            return

        # The port is taken first, so that a busy one is not found only after a long load.
        port = config.grpc_port + coords.replica if config.grpc_port else 0
        services = ["Prefill", "Decode", "Worker"]
        server = Server(config.host, port, services, config.security, config.timeouts)
        stack.push_async_callback(server.stop)
        warn_if_open(config.security, config.host, "--secret")
        channels = ChannelPool(config.security, config.timeouts)
        stack.push_async_callback(channels.close)
        tracer = await stack.enter_async_context(tracing("worker", config.logs))

        replica = await load_replica(config, supervisor)
        info = _describe(config, coords, replica, server.port)
        engine_config = replica.engine_config
        cache = CacheManager.of(replica.cache, replica.blocks, engine_config, config.layout.pp)
        policy = policy or default_policy(engine_config, config.targets, replica.executor.traits)
        engine = Engine(engine_config, cache, replica.executor, policy)
        transfers = TransferStats(replica.transport, replica.tcp_warning)
        guard = WriteGuard(engine, config.timeouts)
        stores = await open_tiers(config, replica)
        tiers = Tiers(stores, replica.cache, cache, replica.executor, guard, transfers)
        lender = _add_both_roles(
            server, config, info, replica, engine, tiers, transfers, channels, tracer
        )
        role = RoleSwitch(info, engine, replica.why_not_decode)
        worker = WorkerService(info, replica, engine, transfers, lender, tiers, role)
        add_WorkerServicer_to_server(worker, server.grpc)
        reporter = Reporter(config, worker, engine, tiers)
        worker.on_news = reporter.report_soon
        supervisor.on_terminate(worker.begin_drain)
        departure = Departure(replica.drain, engine, tiers, config.timeouts)
        if config.runtime.tiers.disk_cache:
            supervisor.on_interrupt(departure.hurry)
        await server.set_serving(True)
        await server.grpc.start()
        probes.is_ready = lambda: supervisor.is_ready and not replica.drain.is_requested
        probes.metrics = lambda: replica_metrics(info, worker.load())

        async def announce_and_serve() -> None:
            await reporter.joined.wait()
            supervisor.ready(info.address, _summary(info, replica))
            await asyncio.Event().wait()

        await run_until_first(
            departure.run(on_begin=reporter.report_soon),
            tiers.run(),
            engine.run(),
            role.move_answers_away(),
            enforce_quarantine_cap(cache, config.role, config.timeouts),
            announce_and_serve(),
            *map(reporter.stay_joined, config.routers),
        )


def _add_both_roles(
    server: Server,
    config: WorkerConfig,
    info: ReplicaInfo,
    replica: LoadedReplica,
    engine: Engine,
    tiers: Tiers,
    transfers: TransferStats,
    channels: ChannelPool,
    tracer: Tracer,
) -> Lender:
    memory = replica.executor
    reader = Reader(engine, memory, info.block_size, transfers, channels, config.timeouts)
    filler = Filler(engine, reader, tiers.loaders, info.signature, info.block_size)
    lender = Lender(engine, memory, tiers.loaders, info.block_size, transfers, config.timeouts)
    prefill = PrefillService(info, engine, filler, lender, tracer)
    add_PrefillServicer_to_server(prefill, server.grpc)
    local_prefill_tokens = config.runtime.local_prefill_tokens
    decode = DecodeService(info, engine, filler, replica.text, local_prefill_tokens, tracer)
    add_DecodeServicer_to_server(decode, server.grpc)
    add_MultiplexServicer_to_server(MultiplexService(decode.Decode, DecodeRequest), server.grpc)
    return lender


def _describe(
    config: WorkerConfig, coords: RankCoords, replica: LoadedReplica, port: int
) -> ReplicaInfo:
    max_model_len = min(replica.context_length, _cache_tokens(replica))
    if coords.rank == 0 and max_model_len < (config.engine.max_model_len or 0):
        log.warning(
            "A replica's cache holds %d tokens, so --max-model-len is lowered to that.",
            max_model_len,
        )
    return ReplicaInfo(
        worker_id=replica.worker_id,
        replica=coords.replica,
        replicas=config.layout.dp,
        role=ROLE_CODES[config.role],
        address=join_address(replica.advertised_host, port),
        layout=str(config.layout),
        ranks=replica.ranks,
        kernels=replica.kernels,
        signature=replica.signature,
        model_name=replica.model_name,
        fingerprint=replica.fingerprint,
        vocab_size=replica.vocab_size,
        block_size=replica.cache.block_size,
        max_model_len=max_model_len,
        hash_lookahead=replica.cache.hash_lookahead,
        takes_shared_parts=True,
        step_settings=step_settings(replica.engine_config, replica.executor.traits),
        leaves_handoff_to_router=config.runtime.local_prefill_tokens is None,
        lends=True,
    )


def _summary(info: ReplicaInfo, replica: LoadedReplica) -> str:
    return (
        f"{info.worker_id}: {info.layout}, {info.kernels} kernels, {replica.transport}, "
        f"cache of {_cache_tokens(replica) * info.replicas:,} tokens"
    )


def _cache_tokens(replica: LoadedReplica) -> int:
    return replica.blocks[FULL] * replica.cache.block_size
