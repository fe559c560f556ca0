"""The Ray actor that keeps one rank, as a child process that cannot outlive it."""

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import ray

from splitserve.config import WorkerConfig
from splitserve.distributed.environment import RankEnvironment
from splitserve.launch.launcher import Child, Launcher
from splitserve.launch.rank_process import MeetingPlace, start_rank
from splitserve.rpc.network import listen

_POLL_SECONDS = 0.2
_VISIBLE_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class RankPlace(NamedTuple):
    """Where Ray has put a rank."""

    node_id: str
    address: str
    gpu_ids: list[str]


@dataclass(frozen=True)
class RankOrder:
    config: WorkerConfig
    environment: RankEnvironment
    meeting: MeetingPlace
    # These are the GPUs of all the worker's ranks on the node, which must see each other's.
    gpu_ids: list[str]
    # These two are those of the process that started the worker.
    variables: dict[str, str]
    working_directory: str


class RankNews(NamedTuple):
    output: bytes
    progress: float
    # These two are empty until the rank is ready.
    address: str
    summary: str
    has_ended: bool
    # This is empty unless the rank has failed.
    error: str


class RankKeeper:
    def __init__(self) -> None:
        self._progress = 0.0
        self._launcher = Launcher(self._note_progress)
        self._child: Child | None = None

    def placement(self) -> RankPlace:
        context = ray.get_runtime_context()
        gpu_ids = list(map(str, ray.get_gpu_ids()))
        return RankPlace(context.get_node_id(), ray.util.get_node_ip_address(), gpu_ids)

    def open_meeting_place(self) -> MeetingPlace:
        self._listener = listen(self.placement().address, 0, "--ray")
        return MeetingPlace.at(self._listener)

    def start(self, order: RankOrder) -> None:
        os.environ.update(order.variables)
        for name in _VISIBLE_GPU_VARIABLES:
            if order.gpu_ids and name in os.environ:
                os.environ[name] = ",".join(order.gpu_ids)
        # Relative paths work where the nodes share their files.
        with suppress(OSError):
            os.chdir(order.working_directory)
        config = replace(order.config, host=self.placement().address)
        self._child = start_rank(
            self._launcher, config, order.environment, order.meeting, stderr=subprocess.PIPE
        )
        assert self._child.process.stderr
        os.set_blocking(self._child.process.stderr.fileno(), False)

    def news(self) -> RankNews:
        child = self._child
        assert child and child.process.stderr
        has_ended = self._launcher.read_reports(_POLL_SECONDS) is not None
        error = child.cause_of_death() if has_ended and child.process.wait() else ""
        output = child.process.stderr.read() or b""
        return RankNews(output, self._progress, child.address, child.summary, has_ended, error)

    def send_signal(self, number: signal.Signals) -> None:
        if self._child:
            self._child.process.send_signal(number)

    def stop(self) -> None:
        self._launcher.__exit__()

    def _note_progress(self, name: str, fraction: float) -> None:
        self._progress = fraction
