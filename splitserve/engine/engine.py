"""The step loop. The scheduler lives on the event loop, so it needs no locks; steps run off it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from splitserve.engine.sampling import Token
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Chunk, Sequence

Execute = Callable[[list[Chunk]], Awaitable[list[Token | None]]]


class Engine:
    def __init__(self, scheduler: Scheduler, execute: Execute) -> None:
        self.scheduler = scheduler
        self.on_change: Callable[[], None] = lambda: None
        self._execute = execute
        self._wake = asyncio.Event()
        self._watchers: dict[Sequence, asyncio.Event] = {}

    @contextmanager
    def running(self, sequence: Sequence) -> Iterator[None]:
        """The sequence is in the engine for the block, and frees its cache however that ends."""
        self._watchers[sequence] = asyncio.Event()
        self.scheduler.add(sequence)
        self.wake()
        try:
            yield
        finally:
            del self._watchers[sequence]
            self.scheduler.remove(sequence)
            self.wake()

    async def until(self, sequence: Sequence, condition: Callable[[], object]) -> None:
        changed = self._watchers[sequence]
        while not condition():
            changed.clear()
            await changed.wait()

    def wake(self) -> None:
        """Call after changing the scheduler or its pool."""
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            step = self.scheduler.schedule()
            # The next step starts before the last one's tokens are sent, so the two overlap.
            result = self._execute(step.chunks) if step else None
            for sequence in self.scheduler.take_changed():
                if watcher := self._watchers.get(sequence):
                    watcher.set()
            self.on_change()
            if step and result:
                self.scheduler.update(step, await result)
            else:
                await self._wake.wait()
