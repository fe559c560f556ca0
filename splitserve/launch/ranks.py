"""Runs a worker from the command line, starting its ranks on this host as torchrun would.

A worker of one rank runs in the process that was started, and so does a rank that torchrun
started. Otherwise that process becomes a launcher: it starts the same command once for each rank,
reports their progress as its own, and stops them all when one ends.
"""

import signal
import sys
from typing import NoReturn

from splitserve.config import DEFAULT_HOST, WorkerConfig
from splitserve.distributed.environment import STORE_SOCKET_VARIABLE, has_rank
from splitserve.errors import UserError
from splitserve.launch.command_line import worker_command
from splitserve.launch.launcher import Launcher
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.network import listen


async def run_worker_or_its_ranks(config: WorkerConfig, supervisor: Supervisor) -> None:
    # The imports are slow, so each waits until this process is known to need it.
    if config.layout.ranks == 1 or has_rank():
        from splitserve.worker.run import run_worker

        await run_worker(config, supervisor)
    else:
        from splitserve.worker.preflight import find_host, preflight

        # This downloads the model, or refuses it, once for all the ranks.
        preflight(config, find_host(config))
        _supervise_ranks(config, supervisor)


def _supervise_ranks(config: WorkerConfig, supervisor: Supervisor) -> NoReturn:
    progress_by_rank: dict[str, float] = {}

    def show_progress(name: str, fraction: float) -> None:
        progress_by_rank[name] = fraction
        supervisor.progress(sum(progress_by_rank.values()) / config.layout.ranks)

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
    command_line = worker_command(config)
    world_size = config.layout.ranks
    # Rank 0 inherits the listening socket of the ranks' store, so nothing else can take its port.
    with listen(DEFAULT_HOST, 0, "--host") as store:
        for rank in range(world_size):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": str(world_size),
                "LOCAL_RANK": str(rank),
                "LOCAL_WORLD_SIZE": str(world_size),
                "MASTER_ADDR": DEFAULT_HOST,
                "MASTER_PORT": str(store.getsockname()[1]),
                STORE_SOCKET_VARIABLE: str(store.fileno()),
            }
            launcher.start(
                command_line,
                name=f"{config.role} worker's rank {rank}",
                rank_variables=variables,
                descriptors=[store.fileno()] if rank == 0 else [],
            )
