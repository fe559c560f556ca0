"""Starts a worker's ranks on this host, as torchrun would, and stops them all if one ends."""

import signal
import sys
from typing import NoReturn

from splitserve.config import DEFAULT_HOST
from splitserve.distributed.environment import RANK_VARIABLES, STORE_SOCKET_VARIABLE
from splitserve.errors import UserError
from splitserve.launch.launcher import Launcher
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.network import listen


def supervise_ranks(
    role: str, ranks: int, arguments: list[str], supervisor: Supervisor
) -> NoReturn:
    loaded: dict[str, float] = {}

    def show_progress(name: str, fraction: float) -> None:
        loaded[name] = fraction
        supervisor.progress(sum(loaded.values()) / ranks)

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))  # unwinds, and so waits for the ranks to end
    with Launcher(show_progress) as launcher:
        with listen(DEFAULT_HOST, 0, "--host") as store:
            shared = {
                "MASTER_ADDR": DEFAULT_HOST,
                "MASTER_PORT": str(store.getsockname()[1]),
                STORE_SOCKET_VARIABLE: str(store.fileno()),
            }
            for rank in range(ranks):
                own = dict(zip(RANK_VARIABLES, map(str, [rank, ranks, rank, ranks]), strict=True))
                name = f"{role} worker's rank {rank}"
                launcher.start(
                    role, arguments, name, shared | own, [] if rank else [store.fileno()]
                )
        launcher.wait_until_ready()
        first = launcher.children[0]
        supervisor.ready(first.address or "", first.summary)
        signal.signal(signal.SIGTERM, lambda *_: first.process.terminate())  # it drains them all
        dead = launcher.wait_for_death()
        if dead.process.wait() != 0:
            raise UserError(dead.cause_of_death())
    supervisor.leave()
