"""Stops the whole worker, naming the rank and the cause, when any rank dies or hangs.

Every rank exchanges heartbeats with rank 0, and watches its own step for progress. Whoever finds
a fault tells its links before it exits, so all ranks report the same cause. The heartbeats
also carry a drain: any rank may ask for one, and all leave together once every replica is idle.
"""

import contextlib
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NoReturn

from splitserve.distributed.world import World
from splitserve.rpc.lifecycle import Supervisor

# Time is counted in ticks, so a worker that was frozen as a whole blames nobody when it wakes.
_TICK_SECONDS = 0.25
_SILENCE_SECONDS = 6
_START_UP_SILENCE_SECONDS = 120  # loading a library can hold the interpreter for long
# A rank in a collective is stuck only if no other moves, and one that computes reports first.
_COLLECTIVE_PATIENCE = 2
_LEAVE = "leave"

# None while idle; otherwise a count that moves with the step, and the collective that it is in.
Activity = tuple[int, str | None] | None


class Watchdog:
    def __init__(
        self, world: World, name: str, step_timeout: float, supervisor: Supervisor
    ) -> None:
        self.activity: Callable[[], Activity] = lambda: None
        self.is_serving = False
        self.is_draining = False
        self.is_drained = not world.coords.leads  # only a replica's first rank has requests
        self._name = name
        self._rank = world.coords.rank
        self._step_timeout = step_timeout
        self._listener = supervisor
        self._stopping = threading.RLock()
        self._homes = world.gather(f"pid {os.getpid()} on {socket.gethostname()}")
        self._links = world.link("watchdog", list(range(world.coords.layout.ranks)))
        self._pulses: dict[int, int] = {}  # as each link last gave it; rank 0 gives the sum
        self._busy_ranks = set(self._links)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def fail(self, reason: str, rank: int | None = None) -> NoReturn:
        rank = self._rank if rank is None else rank
        self._stop(f"The {self._name} worker stopped: rank {rank} ({self._homes[rank]}) {reason}.")

    def drain(self) -> None:
        self.is_draining = True

    def lost_peer(self, error: Exception) -> NoReturn:
        time.sleep(8 * _TICK_SECONDS)  # time for the heartbeats to name the rank at fault
        self.fail(f"lost its peers: {error}")

    def _stop(self, verdict: str) -> NoReturn:
        with self._stopping:
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.send(verdict)
            if verdict == _LEAVE:
                self._listener.leave()
            self._listener.abort(verdict)

    def _watch(self) -> None:
        silent: Counter[int] = Counter()
        last, stuck = None, 0.0
        while True:
            time.sleep(_TICK_SECONDS)
            limit = _SILENCE_SECONDS if self.is_serving else _START_UP_SILENCE_SECONDS
            for rank in self._links:
                silent[rank] = 0 if self._exchange_beats(rank) else silent[rank] + 1
                if silent[rank] * _TICK_SECONDS > limit:
                    self.fail(f"has not answered for {limit} s: it is frozen or cut off", rank)
            if self._rank == 0 and self.is_draining and self.is_drained and not self._busy_ranks:
                self._stop(_LEAVE)
            now = self.activity()
            state = now, sum(self._pulses.values()) if now and now[1] else 0
            last, stuck = state, stuck + _TICK_SECONDS if now and state == last else 0
            if now and stuck > self._step_timeout * (_COLLECTIVE_PATIENCE if now[1] else 1):
                self.fail(
                    f"has hung for {stuck:.0f} s in {now[1] or 'one layer of a step'} "
                    "(raise --rank-timeout if steps are that slow)"
                )

    def _exchange_beats(self, rank: int) -> bool:
        link, heard = self._links[rank], False
        try:
            while link.poll():
                if isinstance(message := link.recv(), str):
                    self._stop(message)
                is_draining, is_drained, self._pulses[rank] = message
                if is_draining:
                    self.drain()
                if is_drained:
                    self._busy_ranks.discard(rank)
                heard = True
            own, _ = self.activity() or (0, None)
            pulse = own + (sum(self._pulses.values()) if self._rank == 0 else 0)
            with self._stopping:
                link.send((self.is_draining, self.is_drained, pulse))
        except (EOFError, OSError):
            self.fail("died", rank)
        return heard
