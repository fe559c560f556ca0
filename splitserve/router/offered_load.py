"""Measures the requests that a router is offered, whether or not it has room for them."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_LONG_WINDOW_SECONDS = 900
# A rise in a window of so many seconds counts beyond this many standard deviations of its count.
_NOISE_DEVIATIONS = {20: 2.5, 240: 0.75}
# Until an answer has finished, none is expected to be longer than this.
_ASSUMED_ANSWER_TOKENS = 512


class Traffic(NamedTuple):
    """Requests a second, and the means of one request."""

    rate: float = 0
    prompt_seconds: float = 0
    prompt_seconds_squared: float = 0
    prompt_tokens: float = 0
    answers: float = 0
    answer_tokens: float = 0


@dataclass
class _Second:
    """The totals of one second."""

    began_at: int
    requests: int = 0
    # The next six are of the requests that got as far as being measured.
    measured: int = 0
    prompt_seconds: float = 0
    prompt_seconds_squared: float = 0
    prompt_tokens: int = 0
    answers: int = 0
    assumed_answer_tokens: int = 0
    finished_answers: int = 0
    finished_tokens: int = 0


class OfferedLoad:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began_at = clock()
        self._seconds: deque[_Second] = deque(maxlen=_LONG_WINDOW_SECONDS)

    def note_request(
        self, prompt_seconds: float, prompt_tokens: int, answers: int, max_tokens: int
    ) -> None:
        second = self._this_second()
        second.requests += 1
        second.measured += 1
        second.prompt_seconds += prompt_seconds
        second.prompt_seconds_squared += prompt_seconds**2
        second.prompt_tokens += prompt_tokens
        second.answers += answers
        second.assumed_answer_tokens += min(max_tokens, _ASSUMED_ANSWER_TOKENS)

    def note_unread_request(self) -> None:
        """Counts a request that was refused before it was tokenized, as one like the others."""
        self._this_second().requests += 1

    def note_answer(self, tokens: int) -> None:
        second = self._this_second()
        second.finished_answers += 1
        second.finished_tokens += tokens

    def traffic(self) -> Traffic:
        """The long window gives a steady figure, and the short ones catch a rise sooner."""
        now = self._clock()
        seconds = [each for each in self._seconds if each.began_at > now - _LONG_WINDOW_SECONDS]

        def total(field: str) -> float:
            return float(sum(getattr(each, field) for each in seconds))

        def mean(field: str) -> float:
            return total(field) / max(1, total("measured"))

        def least_rate_in(window: int) -> float:
            recent = sum(each.requests for each in seconds if each.began_at > now - window)
            return (recent - _NOISE_DEVIATIONS[window] * math.sqrt(recent)) / window

        age = max(now - self._began_at, min(_NOISE_DEVIATIONS))
        steady_rate = total("requests") / min(age, _LONG_WINDOW_SECONDS)
        answer_tokens = mean("assumed_answer_tokens")
        if finished := total("finished_answers"):
            answer_tokens = total("finished_tokens") / finished
        return Traffic(
            rate=max(steady_rate, *map(least_rate_in, _NOISE_DEVIATIONS)),
            prompt_seconds=mean("prompt_seconds"),
            prompt_seconds_squared=mean("prompt_seconds_squared"),
            prompt_tokens=mean("prompt_tokens"),
            answers=mean("answers"),
            answer_tokens=answer_tokens,
        )

    def _this_second(self) -> _Second:
        now = math.floor(self._clock())
        if not self._seconds or self._seconds[-1].began_at != now:
            self._seconds.append(_Second(now))
        return self._seconds[-1]
