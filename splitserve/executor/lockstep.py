"""Keeps replicas that share experts stepping together. They exchange only the size of each step.

While any replica has tokens, all go from one round straight to the next. After a round in which
none had, they sleep on a key of the store, which the first to get work sets.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from splitserve.distributed.collectives import COLLECTIVE_TIME, PeerLostError
from splitserve.distributed.world import World
from splitserve.models.batch import StepShape


def group_of_first_ranks(world: World) -> Any:
    """All ranks must call this together."""
    layout = world.coords.layout
    ranks = [layout.rank(0, replica, 0) for replica in range(layout.dp)]
    return dist.new_group(ranks, COLLECTIVE_TIME, backend="gloo")


class Lockstep:
    def __init__(self, world: World, group: Any) -> None:
        self.is_awaited = False
        self.on_awaited: Callable[[], None] = lambda: None
        self._group = group
        self._store = world.store
        self._sleeping_store = world.store.clone()  # a wait keeps its connection busy
        self._tidies_up = world.coords.replica == 0
        self._threads = ThreadPoolExecutor(2, "lockstep")
        self._loop = asyncio.get_running_loop()
        self._naps = 0
        self._nap: Future[None] | None = None
        self._fall_asleep()

    async def agree(self, ours: StepShape) -> StepShape:
        nap, self._nap = self._nap, None
        step_shape = await asyncio.wrap_future(self._threads.submit(self._agree, ours, nap))
        self.is_awaited = step_shape.tokens > 0
        if not self.is_awaited:
            self._fall_asleep()
        return step_shape

    def _agree(self, ours: StepShape, nap: Future[None] | None) -> StepShape:
        values = torch.tensor(ours)
        try:
            if nap:
                self._store.set(self._key, "")
                nap.result()
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
            if nap and self._tidies_up:  # every replica is past its wait by now
                self._store.delete_key(self._key)
        except RuntimeError as error:
            raise PeerLostError(f"agreeing on a step failed: {error}") from None
        tokens, has_prompts, wants_logits = values.tolist()
        return StepShape(tokens, bool(has_prompts), bool(wants_logits))

    @property
    def _key(self) -> str:
        return f"wake/{self._naps}"

    def _fall_asleep(self) -> None:
        self._naps += 1
        self._nap = self._threads.submit(self._sleep, self._key)
        self._nap.add_done_callback(lambda nap: self._loop.call_soon_threadsafe(self._wake, nap))

    def _sleep(self, key: str) -> None:
        while True:
            with contextlib.suppress(dist.DistStoreError):  # the wait timed out
                self._sleeping_store.wait([key], COLLECTIVE_TIME)
                return

    def _wake(self, nap: Future[None]) -> None:
        if nap is self._nap:
            self.is_awaited = True
            self.on_awaited()
