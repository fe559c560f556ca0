"""The step loop. The scheduler lives on the event loop, so it needs no locks; steps run off it."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from splitserve.engine.sampling_params import Token
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Chunk, Sequence, Step

Answers = asyncio.Future[list[Token | None]]


class Executor(Protocol):
    @property
    def is_awaited(self) -> bool:
        """Other replicas need this one to step, even with nothing to compute."""

    async def start(self, chunks: list[Chunk]) -> Answers | None:
        """Returns once the step has begun; None if no replica had anything to compute."""


def _guided(step: Step) -> list[Chunk]:
    chunks = []
    for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
        if sequence.guide and chunk.draw:
            allowed = sequence.guide.allowed(sequence.tokens[sequence.prompt_length :])
            chunk = replace(chunk, draw=replace(chunk.draw, allowed=allowed))
        chunks.append(chunk)
    return chunks


class Engine:
    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler = scheduler
        self.on_change: Callable[[], None] = lambda: None
        self._executor = executor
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
        in_flight: deque[tuple[Step, Answers]] = deque()
        while True:
            self._wake.clear()
            while in_flight and in_flight[0][1].done():
                step, finished = in_flight.popleft()
                self.scheduler.update(step, finished.result())
            has_room = self.scheduler.has_room(len(in_flight))
            step = (self.scheduler.schedule() if has_room else None) or Step([], [])
            # Watchers run only once this task waits, so the next step overlaps their sending.
            self._tell_watchers()
            if step.chunks or (has_room and self._executor.is_awaited):
                is_guided = any(sequence.guide for sequence in step.sequences)
                chunks = await asyncio.to_thread(_guided, step) if is_guided else step.chunks
                if answers := await self._executor.start(chunks):
                    answers.add_done_callback(lambda _: self.wake())
                    in_flight.append((step, answers))
            else:
                await self._wake.wait()

    def _tell_watchers(self) -> None:
        for sequence in self.scheduler.take_changed():
            if watcher := self._watchers.get(sequence):
                watcher.set()
        self.on_change()
