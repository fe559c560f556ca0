"""The step loop, and the only part of the engine that services call.

The scheduler lives on the event loop, so it needs no locks. Steps run on the executor's threads.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from splitserve.config import EngineConfig
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import Executor
from splitserve.engine.loans import Loans
from splitserve.engine.masks import MaskMaker
from splitserve.engine.policy import SchedulingPolicy
from splitserve.engine.roster import SchedulerStats
from splitserve.engine.sampling_params import Samples
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Step, work_of
from splitserve.engine.step_clock import StepClock
from splitserve.kvcache.block_pool import PoolCounts
from splitserve.kvcache.blocks import BlockHashes, BlockTable
from splitserve.kvcache.manager import CacheManager, Quarantine

# An observer gets the block hashes that were stored (true) and evicted (false) since its last call.
Observer = Callable[[dict[bytes, bool]], None]


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        cache: CacheManager,
        executor: Executor,
        policy: SchedulingPolicy,
    ) -> None:
        self._cache = cache
        self._executor = executor
        self._scheduler = Scheduler(config, cache, policy, executor.traits)
        self._masks = MaskMaker(config.max_num_seqs, self._on_mask)
        self._has_work = asyncio.Event()
        self.loans = Loans(cache, on_release=self._has_work.set)
        self._watchers: dict[Sequence, asyncio.Event] = {}
        self._observers: list[Observer] = []
        self._abandoned_reads: set[asyncio.Future[Any]] = set()
        self._clock = StepClock(self._scheduler.cost_model, executor.traits, self._has_work.set)
        self._steps_with_prompts = 0
        executor.when_peers_need_step(self._has_work.set)

    def new_hashes(self, salt: str) -> BlockHashes:
        """Makes the block hashes for a new sequence."""
        return self._cache.new_hashes(salt)

    @contextmanager
    def running(self, sequence: Sequence) -> Iterator[None]:
        """Keeps a sequence in the engine for a `with` block. Its blocks are freed on any exit."""
        self._watchers[sequence] = asyncio.Event()
        self._scheduler.add(sequence)
        self._masks.start(sequence)
        self._has_work.set()
        try:
            yield
        finally:
            del self._watchers[sequence]
            self._masks.cancel(sequence)
            self._scheduler.remove(sequence)
            self._has_work.set()

    async def until(self, sequence: Sequence, condition: Callable[[], object]) -> None:
        """Waits for a condition, which is checked whenever the sequence has changed."""
        changed = self._watchers[sequence]
        while not condition():
            changed.clear()
            await changed.wait()

    def begin_fill(self, sequence: Sequence, tokens: int) -> dict[str, BlockTable]:
        """The blocks, by group, that a RECEIVING sequence lacks of its first `tokens` tokens."""
        assert sequence.allocation
        return self._cache.prepare_fill(sequence.allocation, tokens)

    def end_fill(self, sequence: Sequence, valid_tokens: int) -> None:
        """The sequence takes its next fill, or the engine computes what follows `valid_tokens`."""
        self._scheduler.end_fill(sequence, valid_tokens)
        self._has_work.set()

    @property
    def has_answers(self) -> bool:
        """Whether any sequence here is an answer, and not a prompt for another worker."""
        return any(sequence.sampling for sequence in self._watchers)

    def dismiss_answers(self) -> int:
        """Ends the answers here, so that they go on elsewhere. Returns how many were ended."""
        self._has_work.set()
        return self._scheduler.dismiss_answers()

    def reset_prefix_cache(self) -> None:
        self._cache.reset()
        self._has_work.set()

    def quarantine(
        self, group: str, blocks: list[int], read: asyncio.Future[Any], stuck_after: float
    ) -> None:
        """Keeps blocks from reuse until an abandoned read of them has ended.

        After `stuck_after` seconds, sequences that cannot fit without those blocks are failed.
        """
        quarantine = self._cache.quarantine(group, blocks)
        # The event loop keeps only a weak reference to a task.
        self._abandoned_reads.add(read)
        timer = asyncio.get_running_loop().call_later(stuck_after, self._mark_stuck, quarantine)

        def lift(_: object) -> None:
            timer.cancel()
            self._abandoned_reads.remove(read)
            self._cache.lift(quarantine)
            self._has_work.set()

        read.add_done_callback(lift)

    def stats(self) -> SchedulerStats:
        return self._scheduler.stats()

    def activity(self) -> object:
        """This stays equal for as long as the same streams decode, and nothing else happens."""
        return (self._steps_with_prompts, len(self._watchers), self._cache.counts())

    @property
    def costs(self) -> StepCosts:
        return self._scheduler.costs

    def begun_prompt_seconds(self) -> float:
        return self._scheduler.begun_prompt_seconds()

    def step_seconds_left(self) -> float:
        return self._clock.seconds_left()

    def block_counts(self) -> PoolCounts:
        return self._cache.counts()

    def cached_hashes(self) -> list[bytes]:
        return self._cache.cached_hashes()

    def observe(self, observer: Observer) -> None:
        """Has `observer` called whenever the load or the prefix cache may have changed."""
        self._observers.append(observer)

    async def run(self) -> None:
        """Schedules steps, starts them and applies their results, until it is cancelled."""
        in_flight: deque[tuple[Step, asyncio.Future[Samples]]] = deque()
        while True:
            self._has_work.clear()
            while in_flight and in_flight[0][1].done():
                finished, samples = in_flight.popleft()
                self._scheduler.update(finished, samples.result())
                for sequence in finished.sequences:
                    self._masks.start(sequence)
            await self._masks.wait_for_quick_ones()

            is_time = not self._clock.is_too_early_to_plan
            can_schedule = is_time and self._scheduler.can_schedule(len(in_flight))
            step = self._scheduler.schedule() if can_schedule else None
            self._scheduler.admit_fills()
            if step is None and can_schedule and self._executor.peers_need_step:
                step = Step(self._cache)
            # Watchers run only once this task waits, so the next step overlaps their sending.
            self._notify()
            if step is None:
                await self._has_work.wait()
                continue

            work = work_of(step.chunks)
            if work.prompt_tokens:
                self._steps_with_prompts += 1
            if started := await self._executor.start(step.chunks):
                self._clock.follow(work, started)
                in_flight.append((step, started))

    def _notify(self) -> None:
        for sequence in self._scheduler.take_changed():
            if sequence in self._watchers:
                self._watchers[sequence].set()
        changes = self._cache.take_changes()
        for observer in self._observers:
            observer(changes)

    def _on_mask(self, sequence: Sequence) -> None:
        self._has_work.set()
        if sequence.guide_error and sequence in self._watchers:
            self._watchers[sequence].set()

    def _mark_stuck(self, quarantine: Quarantine) -> None:
        quarantine.is_stuck = True
        self._has_work.set()
