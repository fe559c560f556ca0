"""Runs a worker from the command line, starting its ranks on this host as torchrun would.

A worker of one rank runs in the process that was started, and so does a rank that torchrun
started. Otherwise that process becomes a launcher: it starts the same command once for each of
this host's ranks, reports their progress as its own, and stops them all when one ends.
"""

import asyncio
import logging
import signal
import sys
import time
from contextlib import ExitStack
from itertools import count
from typing import NoReturn

from splitserve.config import DEFAULT_HOST, WorkerConfig
from splitserve.distributed.environment import RankEnvironment, has_rank
from splitserve.errors import UserError
from splitserve.launch.launcher import Launcher
from splitserve.launch.rank_process import MeetingPlace, start_rank
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.network import address_facing, listen
from splitserve.rpc.probes import serving_probes

log = logging.getLogger(__name__)

_NAME_SECONDS = 300


async def run_worker_or_its_ranks(config: WorkerConfig, supervisor: Supervisor) -> None:
    # The imports are slow, so each waits until this process is known to need it.
    if not has_rank():
        config.nodes.check(config.layout)
    if config.runtime.ray and not has_rank():
        from splitserve.launch.ray.worker import supervise_on_ray

        supervise_on_ray(config, supervisor)
    elif config.layout.ranks == 1 or has_rank():
        from splitserve.worker.run import run_worker

        await run_worker(config, supervisor)
    else:
        # The first rank takes this port over.
        async with serving_probes(config.host, config.metrics_port):
            await asyncio.to_thread(_prepare_for_ranks, config)
        _supervise_ranks(config, supervisor)


def _prepare_for_ranks(config: WorkerConfig) -> None:
    if config.nodes.master_addr and config.nodes.nnodes > 1:
        _wait_for_name(config.nodes.master_addr)
        return
    from splitserve.worker.preflight import find_host, preflight

    # This downloads the model, or refuses it, once for all the ranks.
    preflight(config, find_host(config))


def _wait_for_name(host: str) -> None:
    """Under Kubernetes, the first pod's name is known only some time after the others start."""
    deadline = time.monotonic() + _NAME_SECONDS
    for attempt in count():
        try:
            address_facing(host)
            return
        except (OSError, UnicodeError) as error:
            problem = f"--master-addr {host} cannot be reached ({error})."
        if time.monotonic() > deadline:
            raise UserError(problem)
        if not attempt:
            log.warning("%s Trying on for %d s.", problem, _NAME_SECONDS)
        time.sleep(1)


def _supervise_ranks(config: WorkerConfig, supervisor: Supervisor) -> NoReturn:
    progress_by_rank: dict[str, float] = {}

    def show_progress(name: str, fraction: float) -> None:
        progress_by_rank[name] = fraction
        supervisor.progress(sum(progress_by_rank.values()) / len(launcher.children))

    # SystemExit unwinds through the launcher, which waits for the ranks to end.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))

    with Launcher(show_progress) as launcher:
        _start_ranks(launcher, config)
        launcher.wait_until_ready()
        first_rank = launcher.children[0]
        supervisor.ready(first_rank.address, first_rank.summary)

        # SIGTERM is passed on to the first rank, which drains the whole worker.
        signal.signal(signal.SIGTERM, lambda *_: first_rank.process.terminate())
        dead = launcher.wait_for_death()
        if dead.process.wait() != 0:
            raise UserError(dead.cause_of_death())
    supervisor.leave()


def _start_ranks(launcher: Launcher, config: WorkerConfig) -> None:
    nodes = config.nodes
    local_ranks = config.layout.ranks // nodes.nnodes
    with ExitStack() as stack:
        meeting = MeetingPlace(nodes.master_addr or DEFAULT_HOST, nodes.master_port)
        if nodes.nnodes == 1:
            meeting = MeetingPlace.at(stack.enter_context(listen(DEFAULT_HOST, 0, "--host")))
        for local_rank in range(local_ranks):
            rank = nodes.node_rank * local_ranks + local_rank
            environment = RankEnvironment(rank, config.layout.ranks, local_rank, local_ranks)
            start_rank(launcher, config, environment, meeting)
