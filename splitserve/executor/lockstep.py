"""DP attention: keeps replicas that share experts stepping together.

The replicas exchange only the shape of each step. While any has tokens, all go from one step
straight to the next. Once none has, they wait on a key of the ranks' store, which the first to get
work sets.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from splitserve.distributed.collectives import COLLECTIVE_TIME, PeerLostError
from splitserve.distributed.step_shape import StepShape
from splitserve.distributed.world import World
from splitserve.executor.watchdog import Watchdog


def group_of_first_ranks(world: World) -> Any:
    """Makes the process group of the replicas' first ranks. All ranks must call this together."""
    layout = world.coords.layout
    ranks = [layout.rank(0, replica, 0) for replica in range(layout.dp)]
    return dist.new_group(ranks, COLLECTIVE_TIME, backend="gloo")


class Lockstep:
    def __init__(self, world: World, group: Any, watchdog: Watchdog) -> None:
        self.peers_need_step = False
        self.on_peers_need_step: Callable[[], None] = lambda: None
        self._group = group
        self._watchdog = watchdog
        self._store = world.store
        # A wait keeps its connection busy, so it needs one of its own.
        self._waiting_store = world.store.clone()
        self._deletes_keys = world.coords.replica == 0
        self._threads = ThreadPoolExecutor(2, "lockstep")
        self._loop = asyncio.get_running_loop()
        self._idle_periods = 0
        self._idle_wait: Future[None] | None = None
        self._begin_idle_wait()

    async def agree(self, ours: StepShape) -> StepShape:
        """Returns the largest of all the replicas' shapes for the next step."""
        idle_wait = self._idle_wait
        self._idle_wait = None
        shape = await asyncio.wrap_future(self._threads.submit(self._agree, ours, idle_wait))
        self.peers_need_step = shape.tokens > 0
        if not self.peers_need_step:
            self._begin_idle_wait()
        return shape

    def _agree(self, ours: StepShape, idle_wait: Future[None] | None) -> StepShape:
        values = torch.tensor(ours)
        try:
            if idle_wait:
                self._store.set(self._wake_key, "")
                idle_wait.result()
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
            # Every replica has joined the all-reduce, so none is waiting on the key any more.
            if idle_wait and self._deletes_keys:
                self._store.delete_key(self._wake_key)
        except RuntimeError as error:
            self._watchdog.lost_peer(PeerLostError(f"agreeing on a step failed: {error}"))
        tokens, *flags = values.tolist()
        return StepShape(tokens, *map(bool, flags))

    @property
    def _wake_key(self) -> str:
        return f"wake/{self._idle_periods}"

    def _begin_idle_wait(self) -> None:
        self._idle_periods += 1
        self._idle_wait = self._threads.submit(self._wait_for_key, self._wake_key)
        self._idle_wait.add_done_callback(
            lambda wait: self._loop.call_soon_threadsafe(self._end_idle_wait, wait)
        )

    def _wait_for_key(self, key: str) -> None:
        while True:
            # The store raises this error when a wait times out.
            with contextlib.suppress(dist.DistStoreError):
                self._waiting_store.wait([key], COLLECTIVE_TIME)
                return

    def _end_idle_wait(self, wait: Future[None]) -> None:
        # A wait that this replica ended itself is no longer the current one.
        if wait is self._idle_wait:
            self.peers_need_step = True
            self.on_peers_need_step()
