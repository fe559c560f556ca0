"""What a sequence asks of the sampler, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class SampleRequest:
    """A request for one token."""

    sampling: SamplingParams
    position: int
    prompt_length: int
    history: list[int]  # all tokens so far; left empty unless there are penalties
    allowed: bytes | None = None  # a bit for each token, lowest first
    given: int | None = None  # a token to score, where none is to be chosen


class Guide(Protocol):
    failure: str | None  # why it allowed no token

    def allowed(self, made: Sequence[int]) -> bytes | None:
        """None allows all. `made` extends that of earlier calls. It may take a while."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    drafts: tuple[int, ...] = ()  # the MTP layer's guesses at the tokens after it
