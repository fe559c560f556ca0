"""What a sequence asks of the sampler, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, eq=False)
class LogitBias:
    """What to add to some tokens' logits.

    It may cover a whole vocabulary, so it is kept as arrays, which no step has to loop over. A
    request's answers share one, which is then pickled and uploaded once for all of them.
    """

    tokens: NDArray[np.int64]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> Self:
        # These are generators, so that a thread that runs this lets others have the GIL.
        tokens = np.fromiter((token for token in biases), np.int64)
        values = np.fromiter((biases[token] for token in biases), np.float32)
        return cls(tokens, values)


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0
    temperature: float = 0.0
    # A top_k of 0 keeps all tokens.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: LogitBias | None = None
    # This many of the likeliest tokens are reported beside the chosen one. None reports nothing.
    logprobs: int | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @cached_property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @cached_property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


# Every step makes one of these for each sequence, and a frozen class is much slower to make.
@dataclass(slots=True)
class SampleRequest:
    """A request for one token, from one row of logits."""

    params: SamplingParams
    # The new token will have this position in its sequence.
    position: int
    prompt_length: int
    # This is empty unless there are penalties. It is the sequence's own list of tokens, which goes
    # on growing, so only the first `known_tokens` of it count.
    history: list[int]
    # A bit mask of the tokens that may be chosen, lowest bit first. None allows all.
    allowed: bytes | None = None
    # For prompt logprobs, the token to score in place of choosing one.
    given: int | None = None
    # With penalties, these tokens lie between the known ones and the new one. They are drafts or,
    # with overlap scheduling, a placeholder for that sample of the previous step.
    tail: tuple[int, ...] = ()
    pending_sample: int | None = None
    # This is the `admission` of the request's chunk.
    admission: int | None = None

    @property
    def known_tokens(self) -> int:
        return self.position - len(self.tail)

    @property
    def adjusts_logits(self) -> bool:
        """Whether it has penalties, a logit bias, or stop tokens that are still banned."""
        params = self.params
        return params.has_penalties or params.logit_bias is not None or self.is_before_min_tokens

    def earlier_tokens(self) -> list[int]:
        """All the tokens that penalties count. A pending one must have been resolved."""
        assert self.pending_sample is None
        return self.history[: self.known_tokens] + list(self.tail)

    def resolved(self, latest: "Samples") -> Self:
        """Puts in the token that was pending, from the previous step's samples."""
        if self.pending_sample is None:
            return self
        token = latest[self.pending_sample]
        # After a failed sample the placeholder stays, and the scheduler drops the result.
        return replace(self, tail=(token.id,) if token else self.tail, pending_sample=None)

    @property
    def is_before_min_tokens(self) -> bool:
        """Whether the answer is still too short to stop."""
        return self.position - self.prompt_length < self.params.min_tokens


@dataclass(frozen=True)
class SampledToken:
    id: int
    logprob: float | None = None
    # The likeliest tokens, each with its logprob.
    alternatives: tuple[tuple[int, float], ...] = ()
    # The MTP layer's guesses at the tokens after this one.
    drafts: tuple[int, ...] = ()


# A step's answers to its sample requests, in order. None means that the row's logits were NaN, or
# that its mask allowed no token.
Samples = list[SampledToken | None]


class Guide(Protocol):
    """Guided decoding: limits which token may come next."""

    def allowed_after(self, new_tokens: Sequence[int]) -> bytes | None:
        """Takes the answer's tokens since the last call, and returns the mask for the next one.

        It may take a while. An exception ends this one answer.
        """
