"""Stops the whole worker, naming the rank and the cause, when any rank dies or hangs.

Every rank exchanges heartbeats with rank 0, and watches its own step for progress. Whoever finds
a fault tells its links before it exits, so all ranks report the same cause.
"""

import contextlib
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from splitserve.distributed.world import World
from splitserve.executor.drain import SharedDrain
from splitserve.rpc.lifecycle import Supervisor

# Time is counted in ticks, so a worker that was frozen as a whole blames nobody when it wakes.
_TICK_SECONDS = 0.25
_SILENCE_SECONDS = 6
# Loading a library can hold the interpreter for long.
_START_UP_SILENCE_SECONDS = 120
# A rank in a collective waits this many times as long, so that a peer that hangs reports first.
_COLLECTIVE_TIMEOUT_FACTOR = 2
# The heartbeats get this long to name the rank at fault, before its peers blame themselves.
_BLAME_SECONDS = 2


class Activity(NamedTuple):
    """What a rank that is in a step is doing."""

    # This count moves for as long as the step does.
    progress: int
    # The collective that it waits in, if any.
    waiting_in: str | None


class _Heartbeat(NamedTuple):
    is_draining: bool
    is_idle: bool
    # A rank sends its own progress, and rank 0 sends the sum of all.
    progress: int


class _Stop(NamedTuple):
    # The message to fail with. None means that the worker has drained.
    error: str | None


class Watchdog:
    def __init__(
        self,
        world: World,
        role: str,
        step_timeout: float,
        drain: SharedDrain,
        supervisor: Supervisor,
    ) -> None:
        self.is_serving = False
        self._activity: Callable[[], Activity | None] = lambda: None
        self._role = role
        self._rank = world.coords.rank
        self._step_timeout = step_timeout
        self._drain = drain
        self._supervisor = supervisor
        self._sending = threading.RLock()
        self._processes = world.gather(f"pid {os.getpid()} on {socket.gethostname()}")
        self._links = world.link("watchdog", list(range(world.coords.layout.ranks)))
        self._silent_ticks: Counter[int] = Counter()
        self._peer_progress: dict[int, int] = {}
        self._busy_peers = set(self._links)
        self._last_state: object = None
        self._stuck_seconds = 0.0
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def watch_steps(self, activity: Callable[[], Activity | None]) -> None:
        """`activity` is called from the watchdog's thread, and gives None between steps."""
        self._activity = activity

    def fail(self, reason: str, rank: int | None = None) -> NoReturn:
        """Stops the worker, blaming `rank`, or else this one."""
        rank = self._rank if rank is None else rank
        culprit = f"rank {rank} ({self._processes[rank]})"
        self._stop(_Stop(f"The {self._role} worker stopped: {culprit} {reason}."))

    def lost_peer(self, error: Exception) -> NoReturn:
        time.sleep(_BLAME_SECONDS)
        self.fail(f"lost its peers: {error}")

    def _stop(self, stop: _Stop) -> NoReturn:
        with self._sending:
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.send(stop)
            if stop.error is None:
                self._supervisor.leave()
            self._supervisor.abort(stop.error)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._check_peers()
            is_drained = self._drain.is_requested and self._drain.is_idle and not self._busy_peers
            if self._rank == 0 and is_drained:
                self._stop(_Stop(error=None))
            self._check_own_step()

    def _check_peers(self) -> None:
        limit = _SILENCE_SECONDS if self.is_serving else _START_UP_SILENCE_SECONDS
        for rank in self._links:
            self._silent_ticks[rank] += 1
            try:
                self._receive_heartbeats(rank)
                self._send_heartbeat(rank)
            except (EOFError, OSError):
                self.fail("died", rank)
            if self._silent_ticks[rank] * _TICK_SECONDS > limit:
                self.fail(f"has not answered for {limit} s: it is frozen or cut off", rank)

    def _receive_heartbeats(self, rank: int) -> None:
        link = self._links[rank]
        while link.poll():
            message: _Heartbeat | _Stop = link.recv()
            if isinstance(message, _Stop):
                self._stop(message)
            self._silent_ticks[rank] = 0
            self._peer_progress[rank] = message.progress
            if message.is_draining:
                self._drain.request()
            if message.is_idle:
                self._busy_peers.discard(rank)

    def _send_heartbeat(self, rank: int) -> None:
        activity = self._activity()
        progress = activity.progress if activity else 0
        if self._rank == 0:
            progress += sum(self._peer_progress.values())
        heartbeat = _Heartbeat(self._drain.is_requested, self._drain.is_idle, progress)
        with self._sending:
            self._links[rank].send(heartbeat)

    def _check_own_step(self) -> None:
        activity = self._activity()
        if activity is None:
            self._last_state = None
            return
        limit = self._step_timeout
        peer_progress = 0
        if activity.waiting_in:
            # A rank in a collective is stuck only if no other rank moves either.
            limit *= _COLLECTIVE_TIMEOUT_FACTOR
            peer_progress = sum(self._peer_progress.values())
        state = (activity, peer_progress)
        self._stuck_seconds = (
            self._stuck_seconds + _TICK_SECONDS if state == self._last_state else 0
        )
        self._last_state = state
        if self._stuck_seconds > limit:
            where = activity.waiting_in or "one layer of a step"
            self.fail(
                f"has hung for {self._stuck_seconds:.0f} s in {where} "
                "(raise --rank-timeout if steps are that slow)"
            )
