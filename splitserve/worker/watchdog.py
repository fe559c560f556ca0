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
from typing import NoReturn

from splitserve.worker.world import World

# Time is counted in ticks, so a worker that was frozen as a whole blames nobody when it wakes.
_TICK_SECONDS = 0.25
_SILENCE_SECONDS = 6
_START_UP_SILENCE_SECONDS = 120  # loading a library can hold the interpreter for long
# A rank in a collective waits for the slowest of the others, which reports itself first.
_COLLECTIVE_PATIENCE = 5

# None while idle; otherwise a count that moves with the step, and the collective that it is in.
Activity = tuple[int, str | None] | None


class Watchdog:
    def __init__(
        self, world: World, name: str, step_timeout: float, abort: Callable[[str], NoReturn]
    ) -> None:
        self.activity: Callable[[], Activity] = lambda: None
        self.is_serving = False
        self._name = name
        self._rank = world.place.rank
        self._step_timeout = step_timeout
        self._abort = abort
        self._stopping = threading.RLock()
        self._homes = world.gather(f"pid {os.getpid()} on {socket.gethostname()}")
        self._links = world.link("watchdog", list(range(world.place.layout.ranks)))
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def fail(self, reason: str, rank: int | None = None) -> NoReturn:
        rank = self._rank if rank is None else rank
        self._stop(f"The {self._name} worker stopped: rank {rank} ({self._homes[rank]}) {reason}.")

    def lost_peer(self, error: Exception) -> NoReturn:
        time.sleep(8 * _TICK_SECONDS)  # time for the heartbeats to name the rank at fault
        self.fail(f"lost its peers: {error}")

    def _stop(self, verdict: str) -> NoReturn:
        with self._stopping:
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.send(verdict)
            self._abort(verdict)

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
            now = self.activity()
            last, stuck = now, stuck + _TICK_SECONDS if now and now == last else 0
            if now and stuck > self._step_timeout * (_COLLECTIVE_PATIENCE if now[1] else 1):
                self.fail(
                    f"has hung for {stuck:.0f} s in {now[1] or 'one layer of a step'} "
                    "(raise --rank-timeout if steps are that slow)"
                )

    def _exchange_beats(self, rank: int) -> bool:
        link, heard = self._links[rank], False
        try:
            while link.poll():
                if verdict := link.recv():
                    self._stop(verdict)
                heard = True
            with self._stopping:
                link.send(None)
        except (EOFError, OSError):
            self.fail("died", rank)
        return heard
