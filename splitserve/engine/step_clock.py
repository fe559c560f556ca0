"""Times the steps in flight, and says when they are due and when to plan the next."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from splitserve.engine.cost_model import CostModel
from splitserve.engine.costs import NO_WORK, Work
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.sampling_params import Samples
from splitserve.engine.step_length import planning_lead


class _Started(NamedTuple):
    work: Work
    at: float
    predicted_seconds: float


class StepClock:
    """Steps end in order, and one that was queued behind another counts from that one's end."""

    def __init__(
        self, cost_model: CostModel, traits: ExecutorTraits, wake: Callable[[], None]
    ) -> None:
        """`wake` is called when a step ends, and when it is time to plan the next."""
        self._cost_model = cost_model
        self._traits = traits
        self._wake = wake
        self._in_flight: deque[_Started] = deque()
        self._last_ended_at = 0.0
        self._planning_timer: asyncio.TimerHandle | None = None

    @property
    def is_too_early_to_plan(self) -> bool:
        return self._planning_timer is not None

    def seconds_left(self) -> float:
        """The predicted time until a step that is planned now could start."""
        if not self._in_flight:
            return 0
        now = time.monotonic()
        running, *queued = self._in_flight
        if self._traits.pipeline_stages > 1:
            # A newcomer waits only until the latest step has left the first stage.
            latest = self._in_flight[-1]
            return max(0, latest.at + latest.predicted_seconds - now)
        due_at = self._running_since(running) + running.predicted_seconds
        return max(0, due_at - now) + sum(step.predicted_seconds for step in queued)

    def follow(self, work: Work, result: asyncio.Future[Samples]) -> None:
        """Follows a step that has just been started."""
        predicted_seconds = self._cost_model.costs.seconds(work)
        self._in_flight.append(_Started(work, time.monotonic(), predicted_seconds))
        result.add_done_callback(self._end_step)
        if len(self._in_flight) == 1:
            self._set_planning_timer()

    def _running_since(self, step: _Started) -> float:
        return max(step.at, self._last_ended_at)

    def _end_step(self, _: object) -> None:
        step = self._in_flight.popleft()
        now = time.monotonic()
        # An empty step only keeps other replicas company, and takes as long as theirs.
        if step.work != NO_WORK:
            idle_seconds = max(0, step.at - self._last_ended_at)
            self._cost_model.observe(step.work, now - self._running_since(step), idle_seconds)
        self._last_ended_at = now
        self._allow_planning()
        if self._in_flight:
            self._set_planning_timer()

    def _set_planning_timer(self) -> None:
        """This is called when the first step in flight begins to run."""
        seconds = self._in_flight[0].predicted_seconds
        if wait := seconds - planning_lead(seconds, self._traits):
            self._planning_timer = asyncio.get_running_loop().call_later(wait, self._allow_planning)

    def _allow_planning(self) -> None:
        if self._planning_timer:
            self._planning_timer.cancel()
            self._planning_timer = None
        self._wake()
