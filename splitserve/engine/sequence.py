"""One answer, or one prompt for another worker, as the engine tracks it.

    WAITING -> RUNNING -> FINISHED        decode computes the prompt itself
    WAITING -> RECEIVING -> RUNNING       fills bring entries from a tier or from another worker
    WAITING -> RUNNING -> PINNED          prefill computes a prompt and holds it for its reader

Preemption and a failed fill lead back to WAITING. Every state can lead to FINISHED.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from splitserve.engine.sampling_params import Guide, SampledToken, SamplingParams
from splitserve.kvcache.blocks import BlockHashes
from splitserve.kvcache.manager import Allocation


class State(Enum):
    WAITING = auto()
    RECEIVING = auto()
    RUNNING = auto()
    PINNED = auto()
    FINISHED = auto()


class FinishReason(Enum):
    STOP = auto()
    LENGTH = auto()
    CANCELLED = auto()
    NOT_A_NUMBER = auto()
    # The sequence needs blocks that a stuck transfer holds.
    NO_ROOM = auto()
    # The worker is leaving, and the answer should go on elsewhere.
    DISMISSED = auto()


class Precedence(NamedTuple):
    """What decides a request's place in every queue, before its length does."""

    # A lower priority goes first.
    priority: int = 0
    tenant: str = ""
    # Tenants of one priority share a worker in proportion to their weights.
    weight: float = 1


DEFAULT_PRECEDENCE = Precedence()


# A fill comes from a tier, by that tier's name, or from one of these two.
HANDOFF = "handoff"
PEER = "peer"


@dataclass(frozen=True)
class FillOffer:
    """Another source can supply a sequence's cache entries, so that they need not be computed."""

    # The source has the entries of this many leading tokens.
    end: int
    # With fewer uncached tokens than this, computing them is quicker.
    min_uncached_tokens: int = 0
    source: str = HANDOFF


@dataclass(eq=False)
class Sequence:
    # The service that makes the sequence sets these.
    tokens: list[int]
    hashes: BlockHashes
    # Without sampling parameters, the engine computes the tokens' entries and nothing more.
    sampling: SamplingParams | None
    prompt_length: int
    # Each of these that is worth taking is tried once, in order. The scheduler removes them.
    fill_offers: list[FillOffer] = field(default_factory=list)
    guide: Guide | None = None
    # An empty list asks for the logprobs of the prompt's tokens, and collects them.
    prompt_scores: list[SampledToken] | None = None
    # An MTP layer needs the token after the last of a sequence that samples none.
    next_token: int = 0
    precedence: Precedence = DEFAULT_PRECEDENCE

    # The scheduler sets these, and services only read them.
    state: State = State.WAITING
    finish_reason: FinishReason | None = None
    # A sequence that came to the scheduler later has a higher number.
    arrival: int = 0
    allocation: Allocation | None = None
    # The number of the admission that gave it those blocks.
    admission: int | None = None
    # This many leading tokens have valid cache entries.
    computed: int = 0
    # This many tokens after those are in steps that have not come back.
    in_flight: int = 0
    # The prefix hit when the sequence first got blocks.
    cached_tokens: int | None = None
    # The prefix hit when it last got blocks or, while it waits, the one that it is likely to get.
    expected_hit: int = 0
    # Another sequence needs its blocks, so it takes no more steps, and its transfer must end.
    must_yield: bool = False
    was_displaced: bool = False
    # The index of its last sample among those of the latest step that it was in.
    sample_index: int = 0
    mtp_drafts: tuple[int, ...] = ()
    # Sampled tokens wait here for `take_output`.
    output: list[SampledToken] = field(default_factory=list)

    # `MaskMaker` sets these. The mask is the guide's, for the token at that position.
    mask: bytes | None = None
    mask_position: int = 0
    # After its guide has raised this, the sequence samples no more, and its service must end it.
    guide_error: BaseException | None = None

    @property
    def is_prefill_only(self) -> bool:
        return self.sampling is None

    @property
    def may_have_a_reader(self) -> bool:
        return self.is_prefill_only and self.state is not State.RECEIVING

    @property
    def max_length(self) -> int:
        if self.sampling is None:
            return self.prompt_length
        return self.prompt_length + self.sampling.max_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is left to compute, which gives the next one."""
        return (
            self.state is State.RUNNING
            and self.sampling is not None
            and self.computed == len(self.tokens) - 1
        )

    @property
    def next_position(self) -> int:
        """The first token that has no entry, and that no step in flight is computing."""
        if self.state is State.WAITING:
            return self.expected_hit
        return self.computed + self.in_flight

    @property
    def tokens_left(self) -> int:
        return len(self.tokens) - self.next_position

    @property
    def is_prompt(self) -> bool:
        """Whether it needs blocks, a transfer or more chunks before it can decode or be lent."""
        if self.state is State.RUNNING:
            is_all_scheduled = self.computed + self.in_flight >= len(self.tokens)
            return not (is_all_scheduled or self.is_decoding)
        return self.state in (State.WAITING, State.RECEIVING)

    @property
    def has_pending_token(self) -> bool:
        """Whether a step in flight is sampling its next token, and another may follow that."""
        return (
            self.state is State.RUNNING
            and self.computed + self.in_flight == len(self.tokens)
            and len(self.tokens) + 1 < self.max_length
        )

    @property
    def awaits_mask(self) -> bool:
        """Whether it cannot sample until its guide has said which tokens may come next."""
        return (
            self.guide is not None
            and self.state is not State.FINISHED
            and self.mask_position < len(self.tokens)
        )

    @property
    def is_scoring_prompt(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1

    @property
    def input_tokens(self) -> int:
        """The leading tokens whose entries are needed before it can sample, or be lent."""
        return len(self.tokens) if self.is_prefill_only else len(self.tokens) - 1

    @property
    def reusable_tokens(self) -> int:
        """The leading tokens that may come from a cache. The others' logits are needed."""
        if self.is_scoring_prompt:
            return len(self.prompt_scores or ())
        return self.input_tokens

    def next_fill(self, cached_tokens: int) -> FillOffer | None:
        """The first offer that is worth taking once this many tokens have entries."""
        uncached_tokens = len(self.tokens) - cached_tokens
        for offer in self.fill_offers:
            brings_more = min(offer.end, self.reusable_tokens) > cached_tokens
            if brings_more and uncached_tokens >= offer.min_uncached_tokens:
                return offer
        return None

    def block_hashes(self) -> list[bytes]:
        return self.hashes.of(self.tokens)

    def reusable_hashes(self) -> list[bytes]:
        return self.hashes.of_first(self.reusable_tokens, self.tokens)

    def append(self, sampled: list[SampledToken]) -> FinishReason | None:
        """Adds sampled tokens, up to the first that ends the answer."""
        assert self.sampling
        for token in sampled:
            self.tokens.append(token.id)
            self.output.append(token)
            self.mtp_drafts = token.drafts
            if token.id in self.sampling.stop_tokens:
                return FinishReason.STOP
            if len(self.tokens) >= self.max_length:
                return FinishReason.LENGTH
        return None

    def take_output(self) -> list[SampledToken]:
        """The tokens that were sampled since the last call."""
        output = self.output
        self.output = []
        return output
