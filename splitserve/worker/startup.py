"""Brings a worker's ranks together and loads the real model on them. This imports torch."""

import asyncio
import secrets
import threading
from collections.abc import Callable
from functools import partial

from splitserve.config import WorkerConfig
from splitserve.distributed.collectives import PeerLostError
from splitserve.distributed.environment import RankEnvironment
from splitserve.distributed.world import JOIN_TIME, World
from splitserve.engine.executor import ExecutorTraits
from splitserve.errors import UserError
from splitserve.executor.block_copies import BlockCopier
from splitserve.executor.drain import SharedDrain
from splitserve.executor.loading import LoadedRank, RankLoader
from splitserve.executor.lockstep import Lockstep, group_of_first_ranks
from splitserve.executor.replica_executor import ReplicaExecutor, follow
from splitserve.executor.watchdog import Watchdog
from splitserve.kvcache.spec import ALL_HEADS
from splitserve.kvtransfer.choose import choose_transport, tcp_warning
from splitserve.layout import RankCoords
from splitserve.planner.plan import Plan, able_to_decode
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.network import is_loopback
from splitserve.worker.address import advertised_host
from splitserve.worker.preflight import Preflight
from splitserve.worker.replica import LoadedReplica
from splitserve.worker.signature import agree_on_identity

# Meeting has its own time limit. This longer one catches a rank that is lost just after it.
_MEETING_SECONDS = JOIN_TIME.total_seconds() + 60


async def start_replica(
    config: WorkerConfig, gpu: int | None, check: Callable[[], Preflight], supervisor: Supervisor
) -> LoadedReplica:
    """Returns on a replica's first rank. The others follow that one until the process ends.

    `check` may download the model, so it comes once the ranks have met. They then wait for each
    other for as long as all are alive.
    """
    environment = RankEnvironment.read(config.layout)
    coords = RankCoords(config.layout, environment.rank)
    drain = SharedDrain(has_requests=coords.leads)
    try:
        async with asyncio.timeout(_MEETING_SECONDS):
            world = await asyncio.to_thread(World, coords, gpu, config.ports)
            watchdog = await asyncio.to_thread(
                Watchdog, world, config.role, config.runtime.rank_timeout, drain, supervisor
            )
    except (TimeoutError, PeerLostError):
        raise UserError(f"Rank {coords.rank} lost another rank while they were meeting.") from None

    is_on_a_network = not is_loopback(world.address or "localhost")
    if environment.spans_hosts and is_on_a_network and is_loopback(config.host):
        raise UserError(
            "This worker spans hosts, so it cannot listen on loopback: add --host 0.0.0.0."
        )
    host = await asyncio.to_thread(advertised_host, config, world.address)
    checked = await asyncio.to_thread(check)

    # From here on, the watchdog names the rank at fault when one is lost.
    try:
        return await _load(config, checked, world, watchdog, drain, host, supervisor)
    except PeerLostError as error:
        await asyncio.to_thread(watchdog.lost_peer, error)
        raise


async def _load(
    config: WorkerConfig,
    checked: Preflight,
    world: World,
    watchdog: Watchdog,
    drain: SharedDrain,
    host: str,
    supervisor: Supervisor,
) -> LoadedReplica:
    coords = world.coords
    transport = choose_transport(config.runtime.transport, config.host, _own_ucx_devices(config))
    identity = await asyncio.to_thread(agree_on_identity, config, checked, world, transport.kind)
    worker_ids = await asyncio.to_thread(world.gather, f"{config.role}-{secrets.token_hex(4)}")
    worker_id = worker_ids[0]
    plan, why_not_decode = await asyncio.to_thread(_plan_for_either_role, checked.plan, world)

    open_transport = partial(
        transport.open,
        f"{worker_id}/{coords.rank}",
        host=config.host,
        advertised_host=host,
        ports=config.ports,
    )
    loader = RankLoader(config, plan, checked.checkpoint, checked.expert_load, world, watchdog)
    loaded = await asyncio.to_thread(loader.load, open_transport, supervisor.progress)
    links = list(world.link("replica", coords.replica_ranks).values())
    tp = coords.layout.tp
    # Of ranks that all hold the same bytes, only the first copies them to and from the tiers.
    copying = slice(None, None, tp if loaded.sources[0].heads == ALL_HEADS else 1)
    copy_links = []
    if coords.rank in coords.replica_ranks[copying]:
        copy_links = list(world.link("blocks", coords.replica_ranks[copying]).values())
    lockstep_group = group_of_first_ranks(world) if plan.footprint.exchange else None
    watchdog.is_serving = True

    if not coords.leads:
        for link in copy_links:
            threading.Thread(target=loaded.copier.follow, args=[link], daemon=True).start()
        supervisor.on_terminate(drain.request)
        if config.runtime.tiers.disk_cache:
            # The first rank needs this one until it has written its last blocks.
            supervisor.on_interrupt(drain.request)
        supervisor.ready(host, f"{worker_id}, rank {coords.rank}")
        await asyncio.to_thread(follow, loaded.rank, links[0])
        raise PeerLostError("its replica's first rank hung up")

    lockstep = None if lockstep_group is None else Lockstep(world, lockstep_group, watchdog)
    other_copiers = loaded.sources[copying][1:]
    executor = ReplicaExecutor(
        loaded.rank,
        links,
        tp,
        loaded.sources,
        _traits(plan, loaded),
        lockstep,
        plan.engine_config.max_num_seqs,
        BlockCopier(loaded.copier, dict(zip(copy_links, other_copiers, strict=True))),
    )
    return LoadedReplica(
        worker_id=worker_id,
        advertised_host=host,
        model_name=checked.model_name,
        fingerprint=identity.fingerprint,
        text=checked.text,
        vocab_size=plan.config.vocab_size,
        context_length=plan.context_length,
        signature=identity.signature,
        engine_config=plan.engine_config,
        cache=plan.cache,
        blocks=loaded.blocks,
        executor=executor,
        drain=drain,
        kernels=loaded.kernels,
        transport=transport.kind,
        ranks=loaded.statuses,
        tcp_warning=tcp_warning(config.runtime.transport, plan.backend.gpu_index is not None),
        why_not_decode=why_not_decode,
    )


def _plan_for_either_role(plan: Plan, world: World) -> tuple[Plan, str | None]:
    """Graphs cannot be captured between steps, so prefill captures them now if it has the room."""
    if plan.engine_config.role == "decode":
        return plan, None
    either = able_to_decode(plan)
    if problem := next(filter(None, world.gather(either.problem)), None):
        remedy = "A worker that starts as decode, or with --enforce-eager, can take either role."
        return plan, f"To decode, {problem}. {remedy}"
    return either, None


def _traits(plan: Plan, loaded: LoadedRank) -> ExecutorTraits:
    return ExecutorTraits(
        pipeline_stages=plan.layout.pp,
        # Sampling on the host leaves the tokens on one tensor-parallel rank only.
        supports_overlap=plan.backend.samples_on_device or plan.layout.tp == 1,
        plans_early=loaded.queues_steps,
        shares_cores=loaded.shares_cores,
        uses_mtp=plan.config.uses_mtp,
        trial_steps=loaded.trial_steps,
    )


def _own_ucx_devices(config: WorkerConfig) -> str | None:
    """A list with one device for each local rank is divided among them. Any other is shared."""
    if not config.ucx_devices:
        return None
    environment = RankEnvironment.read(config.layout)
    devices = config.ucx_devices.split(",")
    if len(devices) == environment.local_world_size:
        return devices[environment.local_rank]
    return config.ucx_devices
