"""A rank's life. Each replica's first rank listens, joins the routers and schedules; the others
follow it."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import asdict

from splitserve.distributed.collectives import PeerLostError
from splitserve.distributed.world import JOIN_TIME, World
from splitserve.engine.engine import Engine
from splitserve.engine.scheduler import Limits, Scheduler
from splitserve.errors import UserError
from splitserve.executor.loading import LoadedRank, start_rank
from splitserve.executor.lockstep import Lockstep, group_of_first_ranks
from splitserve.executor.replica_executor import ReplicaExecutor, follow
from splitserve.executor.watchdog import Watchdog
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.windows import Windows
from splitserve.layout import RankCoords
from splitserve.planner.plan import Plan
from splitserve.rpc.lifecycle import DRAIN_SECONDS, Supervisor, run_together
from splitserve.rpc.network import is_loopback, is_wildcard, join_address
from splitserve.rpc.server import Server
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ModelText, ReplicaInfo
from splitserve.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from splitserve.worker.preflight import Preflight
from splitserve.worker.replica import Replica, WorkerService
from splitserve.worker.reporter import Reporter
from splitserve.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1  # long enough for every router's next probe to hear of a drain

AddService = Callable[[Replica, Server], None]


async def serve_rank(
    settings: WorkerSettings, checked: Preflight, add_service: AddService, supervisor: Supervisor
) -> None:
    coords = RankCoords(settings.layout, settings.launch.rank)
    server = None
    if coords.leads:
        port = settings.grpc_port and settings.grpc_port + coords.replica
        server = Server(settings.host, port, [settings.role.title(), "Worker"], settings.security)
        settings.security.warn_if_open(settings.host, "--secret")
    try:
        async with asyncio.timeout(JOIN_TIME.total_seconds() + 60):  # then the watchdog takes over
            world = await asyncio.to_thread(
                World, coords, settings.gpu.index if settings.gpu else None
            )
            host = _advertised_host(settings, world)
            watchdog = await asyncio.to_thread(
                Watchdog, world, settings.role, settings.rank_timeout, supervisor
            )
    except (TimeoutError, PeerLostError):
        raise UserError(f"Rank {coords.rank} lost another rank while they were meeting.") from None
    try:
        started = await asyncio.to_thread(
            start_rank, settings, checked, world, watchdog, host, supervisor.progress
        )
        links = list(world.link("team", coords.replica_ranks).values())
        group = group_of_first_ranks(world) if checked.plan.footprint.exchange else None
        watchdog.is_serving = True
        supervisor.on_terminate(watchdog.drain)
        if server is None:
            supervisor.ready(host, f"{started.worker_id}, rank {coords.rank}")
            await asyncio.to_thread(follow, started.rank, links[0])
            raise PeerLostError("its replica's first rank hung up")
        lockstep = None if group is None else Lockstep(world, group)
        executor = ReplicaExecutor(started.rank, links, coords.layout.tp, started.sources, lockstep)
        info = _describe(settings, checked, started, join_address(host, server.port))
        spec = checked.plan.cache
        replica = Replica(
            info,
            _engine(settings, checked.plan, started, executor),
            executor,
            checked.text,
            settings.security,
            tuple(coords.layout.tp * s.block_bytes for s in (spec, spec.window) if s),
            info.signature["transport"],
        )
        if lockstep:
            lockstep.on_awaited = replica.engine.wake
        add_service(replica, server)
        text = ModelText(**asdict(checked.text))
        add_WorkerServicer_to_server(WorkerService(replica, text, watchdog.drain), server.grpc)
        await run_together(
            _lead(replica, server, text, settings, supervisor), _drain(replica, watchdog)
        )
    except PeerLostError as error:
        await asyncio.to_thread(watchdog.lost_peer, error)


async def _lead(
    replica: Replica,
    server: Server,
    text: ModelText,
    settings: WorkerSettings,
    supervisor: Supervisor,
) -> None:
    info, reporter = replica.info, Reporter(replica, text)
    await server.set_serving(True)
    await server.grpc.start()

    async def announce() -> None:
        await reporter.joined.wait()
        tokens = replica.engine.scheduler.pool.total * info.block_size * info.replicas
        supervisor.ready(
            info.address,
            f"{info.worker_id}: {info.layout}, {info.kernels} kernels, {replica.transport}, "
            f"cache of {tokens:,} tokens",
        )

    await run_together(
        replica.engine.run(), announce(), *map(reporter.stay_joined, settings.routers)
    )


async def _drain(replica: Replica, watchdog: Watchdog) -> None:
    """When asked, turns requests away and waits for its own. Routers move any that outlast it."""
    while not watchdog.is_draining:
        await asyncio.sleep(0.25)
    replica.is_draining, scheduler = True, replica.engine.scheduler
    replica.engine.wake()
    began = busy_at = time.monotonic()
    while (now := time.monotonic()) < min(began + DRAIN_SECONDS, busy_at + _QUIET_SECONDS):
        busy_at = now if scheduler.active or scheduler.waiting else busy_at
        await asyncio.sleep(0.05)
    watchdog.is_drained = True


def _advertised_host(settings: WorkerSettings, world: World) -> str:
    between_hosts = None if is_loopback(world.address or "localhost") else world.address
    if (
        settings.launch.local_ranks < settings.launch.ranks
        and between_hosts
        and is_loopback(settings.host)
    ):
        raise UserError(
            "This worker spans hosts, so it cannot listen on loopback: add --host 0.0.0.0."
        )
    if settings.advertise_host or not is_wildcard(settings.host):
        return settings.advertise_host or settings.host
    return between_hosts or socket.gethostname()


def _describe(
    settings: WorkerSettings, checked: Preflight, started: LoadedRank, address: str
) -> ReplicaInfo:
    block_size = settings.engine_config.block_size
    limit = min(checked.plan.context_length, started.blocks * block_size)
    if settings.launch.rank == 0 and limit < (settings.engine_config.max_model_len or 0):
        log.warning(
            "A replica's cache holds %d tokens, so --max-model-len is lowered to that.", limit
        )
    return ReplicaInfo(
        worker_id=started.worker_id,
        replica=RankCoords(settings.layout, settings.launch.rank).replica,
        replicas=settings.layout.dp,
        role=ROLE_PREFILL if settings.role == "prefill" else ROLE_DECODE,
        address=address,
        layout=str(settings.layout),
        ranks=started.statuses,
        kernels=started.kernels,
        signature=started.signature,
        model_name=settings.model,
        vocab_size=checked.checkpoint.config.vocab_size,
        block_size=block_size,
        max_model_len=limit,
        hash_lookahead=checked.plan.cache.lookahead,
    )


def _engine(
    settings: WorkerSettings, plan: Plan, started: LoadedRank, executor: ReplicaExecutor
) -> Engine:
    engine_config = settings.engine_config
    stages, all_ranks_sample = settings.layout.pp, settings.uses_triton or settings.layout.tp == 1
    limits = Limits(
        engine_config.block_size,
        engine_config.max_num_seqs,
        engine_config.max_num_batched_tokens,
        stages,
        # A pipeline overlaps by itself, and drafts must be checked before the next step is known.
        looks_ahead=all_ranks_sample and stages == 1 and not engine_config.speculative_tokens,
        draft_tokens=engine_config.speculative_tokens,
        model_drafts=plan.footprint.config.uses_mtp,
    )
    windows = None
    if plan.window_blocks:
        windows = Windows(
            BlockPool(plan.window_blocks - 1), plan.window_needs, engine_config.block_size
        )
    return Engine(Scheduler(BlockPool(started.blocks), limits, windows), executor)
