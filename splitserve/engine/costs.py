"""What a step's work costs, in seconds. Schedulers, routers and the simulator all predict by this.

`cost_model.py` fits the prices to the steps that a worker runs.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

# A prompt's chunk has at least this many tokens, whatever they cost, so that it gets somewhere.
MIN_CHUNK_TOKENS = 8
# Every step reads the weights. In one that is this many times as long as that, little is wasted.
_EFFICIENT_STEP_RATIO = 10
# This bounds the search for a chunk's size where no setting does.
_MAX_CHUNK_TOKENS = 1 << 16


class Work(NamedTuple):
    """The counts on which the time of a step depends."""

    # Each decoding sequence has a row, and so has each of its drafts.
    stream_rows: float = 0
    # These are the cache entries that the decoding sequences attend to.
    stream_keys: float = 0
    prompt_tokens: float = 0
    # These are the earlier entries that the prompts' chunks read, once for each chunk.
    prompt_keys: float = 0
    # Each prompt token is paired with every token before it.
    prompt_pairs: float = 0

    def with_chunk(self, start: int, tokens: int) -> "Work":
        """This work and a chunk of a prompt, which begins at position `start`."""
        return Work(
            self.stream_rows,
            self.stream_keys,
            self.prompt_tokens + tokens,
            self.prompt_keys + start,
            self.prompt_pairs + tokens * (start + tokens / 2),
        )

    @property
    def terms(self) -> tuple[float, ...]:
        """The amounts that `StepCosts` has prices for, in the same order."""
        root_of_tokens = math.sqrt(self.stream_rows + self.prompt_tokens)
        return (1, root_of_tokens, *self, min(1, self.prompt_tokens))


NO_WORK = Work()


class StepCosts(NamedTuple):
    """The price of each of a step's terms. None is negative, and all are 0 if nothing is known."""

    step: float = 0
    # More tokens reach more experts, but ever fewer new ones. A square root has that shape.
    root_of_tokens: float = 0
    stream_row: float = 0
    stream_key: float = 0
    prompt_token: float = 0
    prompt_key: float = 0
    prompt_pair: float = 0
    # A step that has any prompt cannot be replayed from a graph.
    prompt_step: float = 0

    def seconds(self, work: Work) -> float:
        return (
            self.step
            + self.root_of_tokens * math.sqrt(work.stream_rows + work.prompt_tokens)
            + self.stream_row * work.stream_rows
            + self.stream_key * work.stream_keys
            + self.prompt_token * work.prompt_tokens
            + self.prompt_key * work.prompt_keys
            + self.prompt_pair * work.prompt_pairs
            + (self.prompt_step if work.prompt_tokens else 0)
        )

    def scaled(self, factor: float) -> "StepCosts":
        return StepCosts(*(price * factor for price in self))

    @property
    def efficient_step_seconds(self) -> float:
        """The length of the shortest step of prompts that wastes little."""
        return _EFFICIENT_STEP_RATIO * self.chunk_seconds(0, 1)

    def chunk_seconds(self, start: int, tokens: int) -> float:
        """The time of a step that has only this chunk of a prompt."""
        return self.seconds(NO_WORK.with_chunk(start, tokens))

    def tokens_within(self, seconds: float, planned: Work, start: int, most: int) -> int:
        """The longest chunk at position `start` that keeps a planned step within `seconds`."""

        def step_seconds(tokens: int) -> float:
            return self.seconds(planned.with_chunk(start, tokens))

        return bisect_right(range(1, most + 1), seconds, key=step_seconds)

    def prompt_seconds(self, start: int, end: int) -> float:
        """The time to compute a prompt from `start` to `end`, alone and in efficient steps."""
        tokens = end - start
        if tokens <= 0:
            return 0
        middle = (start + end) // 2
        chunk = self.tokens_within(self.efficient_step_seconds, NO_WORK, middle, _MAX_CHUNK_TOKENS)
        chunk = min(max(chunk, MIN_CHUNK_TOKENS), tokens)
        return tokens / chunk * self.chunk_seconds(middle - chunk // 2, chunk)

    def is_reading_quicker(self, start: int, end: int, seconds_per_token: float) -> bool:
        """Whether to fetch a prompt's entries from `start` to `end`, and not to compute them."""
        if not seconds_per_token or not any(self):
            return True
        return seconds_per_token * (end - start) <= self.prompt_seconds(start, end)
