"""A sequence's place in the engine, and the plan of one step."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from splitserve.engine.prompt_lookup import PromptLookup
from splitserve.engine.sampling_params import Guide, SampleRequest, SamplingParams, Token
from splitserve.kvcache.blocks import BlockHashes


class State(Enum):
    WAITING = auto()  # holds no blocks
    RECEIVING = auto()  # holds blocks that a hand-off is filling
    RUNNING = auto()
    PINNED = auto()  # prefill only: computed, and held for its reader
    FINISHED = auto()


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()
    CANCELLED = auto()
    NOT_A_NUMBER = auto()
    NO_ROOM = auto()  # it needs blocks that a stuck transfer holds


class Window(NamedTuple):
    first: int  # the index, among its sequence's blocks, of blocks[0]
    blocks: list[int]

    def since(self, index: int) -> "Window":
        return Window(max(self.first, index), self.blocks[max(0, index - self.first) :])


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    hashes: BlockHashes
    sampling: SamplingParams | None  # None computes the cache and nothing more
    prompt_length: int
    # Wait for a hand-off if at least this many tokens are uncached. None computes them here.
    hand_off_from: int | None = None
    guide: Guide | None = None
    prompt_scores: list[Token] | None = None  # a list asks for them
    successor: int = 0  # prefill only: the token after the last, for an MTP layer

    state: State = State.WAITING
    finish: Finish | None = None
    blocks: list[int] = field(default_factory=list)
    window: Window | None = None
    reuse_points: tuple[int, ...] = ()  # block counts after which later prompts may well go on
    computed: int = 0
    published: int = 0  # leading blocks that have been offered to the prefix cache
    in_flight: int = 0  # tokens after those, in steps that have not come back
    draw_row: int = 0  # among the draws of the latest step that it drew in
    cached_tokens: int | None = None  # the prefix hit when it first got blocks
    unsent: list[Token] = field(default_factory=list)
    drafts: tuple[int, ...] = ()
    lookup: PromptLookup = field(default_factory=PromptLookup)

    @property
    def needs_its_tokens(self) -> bool:
        """Its next draw cannot be set up until the host has seen the last."""
        return self.guide is not None or bool(self.sampling and self.sampling.has_penalties)

    @property
    def is_scoring(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence: all that a rank needs to compute them."""

    tokens: list[int]  # ~i stands for the token that draw i of the step before is making
    start: int
    blocks: list[int]
    draw: SampleRequest | None  # for the successor of its last token
    scored: tuple[
        SampleRequest, ...
    ] = ()  # for the successors of its first tokens, which are known
    drafted: int = 0  # its last tokens are guesses, which the draws in `scored` check
    successor: int = 0  # of its last token, if it has no draw
    window: Window | None = None  # None means the same numbers as `blocks`

    def accepted(self, made: list[Token | None]) -> list[Token | None]:
        """Of the tokens drawn after the last known one, those that followed right guesses."""
        guesses = self.tokens[len(self.tokens) - self.drafted :]
        pairs = enumerate(zip(guesses, made, strict=False))
        wrong = (i for i, (guess, token) in pairs if token is None or token.id != guess)
        return made[: next(wrong, self.drafted) + 1]

    @property
    def draws(self) -> tuple[SampleRequest, ...]:
        return (*self.scored, self.draw) if self.draw else self.scored


@dataclass(frozen=True)
class Step:
    sequences: list[Sequence]
    chunks: list[Chunk]
