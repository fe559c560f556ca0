"""Starts one rank of a worker, with the variables that torchrun would give it."""

import socket
from typing import NamedTuple, Self

from splitserve.config import WorkerConfig
from splitserve.distributed.environment import STORE_SOCKET_VARIABLE, RankEnvironment
from splitserve.launch.command_line import worker_command
from splitserve.launch.launcher import Child, Launcher


class MeetingPlace(NamedTuple):
    """Where rank 0 keeps the ranks' store."""

    host: str
    port: int
    # Rank 0 inherits this listening socket, if there is one, so nothing else can take its port.
    descriptor: int | None = None

    @classmethod
    def at(cls, listener: socket.socket) -> Self:
        host, port, *_ = listener.getsockname()
        return cls(host, port, listener.fileno())


def start_rank(
    launcher: Launcher,
    config: WorkerConfig,
    environment: RankEnvironment,
    meeting: MeetingPlace,
    stderr: int | None = None,
) -> Child:
    variables = {
        "RANK": str(environment.rank),
        "WORLD_SIZE": str(environment.world_size),
        "LOCAL_RANK": str(environment.local_rank),
        "LOCAL_WORLD_SIZE": str(environment.local_world_size),
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": str(meeting.port),
    }
    descriptors = []
    if meeting.descriptor is not None:
        variables[STORE_SOCKET_VARIABLE] = str(meeting.descriptor)
        descriptors = [meeting.descriptor] if environment.rank == 0 else []
    return launcher.start(
        worker_command(config),
        name=f"{config.role} worker's rank {environment.rank}",
        rank_variables=variables,
        descriptors=descriptors,
        stderr=stderr,
    )
