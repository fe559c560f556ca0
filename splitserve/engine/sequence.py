"""A sequence's place in the engine, and the plan of one step."""

from dataclasses import dataclass, field
from enum import Enum, auto

from splitserve.blocks import BlockHashes
from splitserve.engine.sampling import Draw, Guide, Sampling, Token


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


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    hashes: BlockHashes
    sampling: Sampling | None  # None computes the cache and nothing more
    prompt_length: int
    # Wait for a hand-off if at least this many tokens are uncached. None computes them here.
    hand_off_from: int | None = None
    guide: Guide | None = None
    prompt_scores: list[Token] | None = None  # a list asks for them

    state: State = State.WAITING
    finish: Finish | None = None
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    published: int = 0  # leading blocks that have been offered to the prefix cache
    in_flight: int = 0  # tokens after those, in steps that have not come back
    draw_row: int = 0  # among the draws of the latest step that it drew in
    cached_tokens: int | None = None  # the prefix hit when it first got blocks
    unsent: list[Token] = field(default_factory=list)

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
    draw: Draw | None  # for the successor of its last token
    scored: tuple[Draw, ...] = ()  # for the successors of its first tokens, which are known

    @property
    def draws(self) -> tuple[Draw, ...]:
        return (*self.scored, self.draw) if self.draw else self.scored


@dataclass(frozen=True)
class Step:
    sequences: list[Sequence]
    chunks: list[Chunk]
