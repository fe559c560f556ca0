"""A replica whose scheduler and cache are real, and whose steps take the time that costs say."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

from splitserve.config import EngineConfig
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.messages import costs_to_message
from splitserve.engine.policy import SchedulingPolicy
from splitserve.engine.sampling_params import SampledToken
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Step, work_of
from splitserve.engine.step_length import planning_lead
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.manager import CacheManager
from splitserve.simulation.clock import Clock
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.registry_pb2 import ReplicaLoad

_TOKEN = SampledToken(0)
# Contexts grow, so the time of a step is worked out anew after this many repeats.
_MOST_REPEATS = 128

# A watcher is called whenever its sequence has changed.
Watcher = Callable[[], None]


@dataclass(frozen=True)
class ReplicaProfile:
    """All that the simulator knows of a kind of replica."""

    costs: StepCosts
    cache_tokens: int
    config: EngineConfig
    traits: ExecutorTraits


class _Repeats(NamedTuple):
    """Steps in which the same streams decode and nothing else happens."""

    sequences: list[Sequence]
    began_at: float
    step_seconds: float
    steps: int


class SimulatedReplica:
    def __init__(self, profile: ReplicaProfile, policy: SchedulingPolicy, clock: Clock) -> None:
        config = profile.config
        self.profile = profile
        pool = BlockPool(profile.cache_tokens // config.block_size)
        self.cache = CacheManager(config.block_size, pool)
        self.busy_seconds = 0.0
        # Each entry is a time between two tokens, and the number of tokens that waited so long.
        self.token_gaps: list[tuple[float, int]] = []
        self._stages = profile.traits.pipeline_stages
        # A step is planned when it starts. `queueing_seconds` stands in for overlap scheduling.
        self._scheduler = Scheduler(config, self.cache, policy, ExecutorTraits(self._stages))
        self._scheduler.cost_model.costs = profile.costs
        self._clock = clock
        self._watchers: dict[Sequence, Watcher] = {}
        self._last_token_at: dict[Sequence, float] = {}
        self._steps_in_flight = 0
        self._free_at = 0.0
        self._last_done_at = 0.0
        self._overlapped_seconds = 0.0
        self._repeats: _Repeats | None = None
        # A sequence has come, or has ended its transfer, since the last step was planned.
        self._has_news = False

    @property
    def queueing_seconds(self) -> float:
        """With overlap scheduling, a step is planned this long before it starts."""
        return self._overlapped_seconds if self._steps_in_flight or self._repeats else 0

    def add(self, sequence: Sequence, watcher: Watcher) -> None:
        self._end_repeats()
        self._watchers[sequence] = watcher
        self._has_news = True
        self._scheduler.add(sequence)
        self._scheduler.admit_fills()
        self._wake()

    def remove(self, sequence: Sequence) -> None:
        del self._watchers[sequence]
        self._last_token_at.pop(sequence, None)
        self._scheduler.remove(sequence)
        self._clock.after(0, self._start_step)

    def end_fill(self, sequence: Sequence, valid_tokens: int) -> None:
        self._end_repeats()
        self._has_news = True
        if valid_tokens:
            assert sequence.allocation
            self.cache.prepare_fill(sequence.allocation, valid_tokens)
        self._scheduler.end_fill(sequence, valid_tokens)
        self._wake()

    def load(self) -> ReplicaLoad:
        stats = self._scheduler.stats()
        load = ReplicaLoad(
            running=stats.running,
            waiting=stats.waiting,
            kv_blocks=BlockCounts(**asdict(self.cache.counts())),
            costs=costs_to_message(self.profile.costs),
            begun_prompt_seconds=self._scheduler.begun_prompt_seconds(),
            step_seconds_left=max(0, self._free_at - self._clock.now),
        )
        load.counters.computed_tokens = stats.computed_tokens
        return load

    def _wake(self) -> None:
        self._clock.after(0, self._notify)
        self._clock.at(self._free_at, self._start_step)

    def _notify(self) -> None:
        changed = self._scheduler.take_changed()
        for sequence in sorted(changed, key=lambda sequence: sequence.arrival):
            if sequence in self._watchers:
                self._watchers[sequence]()

    def _start_step(self) -> None:
        now = self._clock.now
        is_free = now >= self._free_at and not self._repeats
        if not (is_free and self._scheduler.can_schedule(self._steps_in_flight)):
            return
        step = self._scheduler.schedule()
        self._has_news = False
        self._clock.after(0, self._notify)
        if step is None:
            return
        work = work_of(step.chunks)
        seconds = self.profile.costs.seconds(work)
        traits = self.profile.traits
        is_overlapped = traits.supports_overlap and (work.stream_rows or traits.plans_early)
        lead = planning_lead(seconds, traits)
        self._overlapped_seconds = lead if is_overlapped and self._stages == 1 else 0
        self.busy_seconds += seconds
        self._steps_in_flight += 1
        self._free_at = now + seconds
        # A step spends its time in each stage of a pipeline, and cannot pass the one before it.
        self._last_done_at = max(now + self._stages * seconds, self._last_done_at)
        self._clock.at(self._last_done_at, partial(self._finish_step, step, seconds))
        if self._stages > 1:
            self._clock.at(self._free_at, self._start_step)

    def _finish_step(self, step: Step, seconds: float) -> None:
        self._steps_in_flight -= 1
        self._scheduler.update(step, [_TOKEN] * step.sample_count)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            if chunk.sample and sequence in self._watchers:
                self._note_token(sequence)
        is_steady = not self._has_news and not work_of(step.chunks).prompt_tokens
        if is_steady and self._stages == 1 and seconds:
            self._begin_repeats(step.sequences, seconds)
        self._notify()
        self._clock.after(0, self._start_step)

    def _note_token(self, sequence: Sequence) -> None:
        now = self._clock.now
        if sequence in self._last_token_at:
            self.token_gaps.append((now - self._last_token_at[sequence], 1))
        self._last_token_at[sequence] = now

    def _begin_repeats(self, sequences: list[Sequence], seconds: float) -> None:
        """Skips the scheduler until an answer is about to end or the cache to run out."""
        counts = self.cache.counts()
        blocks_each = (counts.free + counts.cached) // len(sequences)
        tokens_left = min(sequence.max_length - len(sequence.tokens) for sequence in sequences)
        count = min(_MOST_REPEATS, tokens_left - 1, (blocks_each - 1) * self.cache.block_size)
        if count <= 0:
            return
        repeats = _Repeats(sequences, self._clock.now, seconds, count)
        self._repeats = repeats

        def end() -> None:
            if self._repeats is repeats:
                self._end_repeats()
                self._wake()

        self._clock.after(count * seconds, end)

    def _end_repeats(self) -> None:
        """Gives the streams the tokens of the repeats so far, and of the one that is running."""
        repeats = self._repeats
        if repeats is None:
            return
        self._repeats = None
        elapsed = self._clock.now - repeats.began_at
        count = min(repeats.steps, math.ceil(elapsed / repeats.step_seconds))
        self._free_at = repeats.began_at + count * repeats.step_seconds
        self.busy_seconds += count * repeats.step_seconds
        self.token_gaps.append((repeats.step_seconds, count * len(repeats.sequences)))
        for sequence in repeats.sequences:
            assert sequence.allocation
            sequence.tokens += [_TOKEN.id] * count
            sequence.computed += count
            self.cache.grow(sequence.allocation, sequence.computed)
            self._last_token_at[sequence] = self._free_at
