"""What `bench serve` sends, and when. Made-up prompts are token ids, so their lengths are exact."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from splitserve.bench.datasets import TRACE_BLOCK_TOKENS, Arrival, read_sharegpt, read_trace
from splitserve.errors import UserError

WorkloadName = Literal["random", "shared-prefix", "mixed", "agent", "sharegpt", "mooncake"]

# Made-up prompts use no id below this one, because special tokens often come first.
FIRST_TOKEN = 20

_DEFAULT_REQUESTS = 64
_DEFAULT_CONCURRENCY = 16
_DEFAULT_PROMPT_TOKENS = 128
_DEFAULT_ANSWER_TOKENS = 128
# The length of a ShareGPT answer is estimated from its text.
_CHARACTERS_PER_TOKEN = 4

# The mixed workload is a steady load of short chats, with a long prompt every so often.
_MIXED_SECONDS = 80
_MIXED_CONCURRENCY = 12
_MIXED_CHAT_PROMPT_TOKENS = 32
_LONG_PROMPT_INTERVAL_SECONDS = 20
_LONG_PROMPT_TOKENS = 2048
_LONG_PROMPT_ANSWER_TOKENS = 16

# The agent workload's requests are conversations, which begin with instructions and tools.
_AGENT_CONVERSATIONS = 16
_AGENT_FIRST_PROMPT_TOKENS = 1024
FIRST_TURN = "first turn"
LATER_TURN = "later turn"


@dataclass(frozen=True)
class Request:
    # Token ids are sent as a completion, and text as a chat.
    prompt: list[int] | str
    output_tokens: int
    # A request that arrives at a set time is due this many seconds into the run.
    at: float | None = None
    # The report gives the latencies of each kind of request apart.
    kind: str = ""
    # In a conversation, these are the tokens that each later turn adds to the history.
    later_turns: tuple[list[int], ...] = ()

    def next_turn(self, answer: list[int]) -> "Request":
        """Resends the prompt and its answer, with the next turn's new tokens."""
        assert isinstance(self.prompt, list)
        added, *others = self.later_turns
        prompt = self.prompt + answer + added
        return Request(prompt, self.output_tokens, kind=LATER_TURN, later_turns=tuple(others))


@dataclass(frozen=True)
class Lane:
    """Requests that are sent in order, each at its time and within the limit on concurrency.

    The lanes of a workload run side by side, and do not wait for each other.
    """

    requests: Iterable[Request]
    concurrency: int | None = None


@dataclass(frozen=True)
class Workload:
    """Each field but the name is a flag of `bench serve`, and all are stored in its reports."""

    name: WorkloadName = "random"
    file: Path | None = None
    requests: int | None = None
    duration: float | None = None
    concurrency: int | None = None
    rate: float | None = None
    input_len: int | None = None
    output_len: int | None = None
    length_spread: float = 0
    long_share: float = 0
    long_len: int = _LONG_PROMPT_TOKENS
    prefix_len: int = 1024
    prefixes: int = 4
    time_scale: float = 1
    length_scale: float = 1
    vocab_size: int = 30000
    seed: int = 0
    turns: int = 8
    turn_len: int = 256

    @property
    def seconds(self) -> float | None:
        """The time after which no request is sent."""
        if self.duration:
            return self.duration
        return _MIXED_SECONDS if self.name == "mixed" else None

    @property
    def count(self) -> int | None:
        """The number of requests or conversations, unless the duration or the trace decides it."""
        if self.requests:
            return self.requests
        if self.seconds or self.name == "mooncake":
            return None
        return _AGENT_CONVERSATIONS if self.name == "agent" else _DEFAULT_REQUESTS

    @property
    def total_requests(self) -> int | None:
        """Like `count`, but with every turn of a conversation."""
        return self.count and self.count * (self.turns if self.name == "agent" else 1)

    def lanes(self) -> list[Lane]:
        needs_file = self.name in ("sharegpt", "mooncake")
        has_file = self.file is not None
        if has_file != needs_file:
            raise UserError("--file goes with --workload sharegpt and mooncake, and they need it.")
        if self.long_share and self.name not in ("random", "shared-prefix"):
            raise UserError("--long-share goes with --workload random and shared-prefix.")

        rng = random.Random(self.seed)
        requests: Iterable[Request] = itertools.islice(self._requests(rng), self.count)
        if self.rate:
            requests = _with_poisson_arrivals(requests, self.rate, rng)
        lanes = [Lane(requests, self.concurrency or self._default_concurrency())]
        if self.name == "mixed":
            lanes.append(Lane(self._long_prompts(rng)))
        return lanes

    def _default_concurrency(self) -> int | None:
        """Requests that arrive at set times have no limit, which makes the load open-loop."""
        if self.rate or self.name == "mooncake":
            return None
        return _MIXED_CONCURRENCY if self.name == "mixed" else _DEFAULT_CONCURRENCY

    def _requests(self, rng: random.Random) -> Iterator[Request]:
        if self.name == "agent":
            return self._conversations(rng)
        # A file is read at once, so that a bad one is reported before anything is sent.
        if self.file is None:
            return self._made_up_requests(rng)
        if self.name == "mooncake":
            return self._trace_requests(read_trace(self.file))
        conversations = read_sharegpt(self.file)
        rng.shuffle(conversations)
        return (
            Request(question, self.output_len or 1 + len(answer) // _CHARACTERS_PER_TOKEN)
            for question, answer in itertools.cycle(conversations)
        )

    def _varied(self, length: int, rng: random.Random) -> int:
        return max(1, round(length * (1 + rng.uniform(-1, 1) * self.length_spread)))

    def _conversations(self, rng: random.Random) -> Iterator[Request]:
        lengths = [
            self.input_len or _AGENT_FIRST_PROMPT_TOKENS,
            *[self.turn_len] * (self.turns - 1),
        ]
        while True:
            first, *later = (self._random_tokens(self._varied(each, rng), rng) for each in lengths)
            answer_tokens = self._varied(self.output_len or _DEFAULT_ANSWER_TOKENS, rng)
            yield Request(first, answer_tokens, kind=FIRST_TURN, later_turns=tuple(later))

    def _made_up_requests(self, rng: random.Random) -> Iterator[Request]:
        is_mixed = self.name == "mixed"
        default_prompt_tokens = _MIXED_CHAT_PROMPT_TOKENS if is_mixed else _DEFAULT_PROMPT_TOKENS
        prefix_len = self.prefix_len if self.name == "shared-prefix" else 0
        prefixes = [self._random_tokens(prefix_len, rng) for _ in range(self.prefixes)]
        short_kind = "chat" if is_mixed or self.long_share else ""
        for number in itertools.count():
            is_long = self._is_long(number)
            prompt_tokens = self.long_len if is_long else self.input_len or default_prompt_tokens
            prefix = rng.choice(prefixes)
            suffix = self._random_tokens(self._varied(prompt_tokens, rng), rng)
            answer_tokens = self._varied(self.output_len or _DEFAULT_ANSWER_TOKENS, rng)
            kind = "long prompt" if is_long else short_kind
            yield Request(prefix + suffix, answer_tokens, kind=kind)

    def _is_long(self, number: int) -> bool:
        """Long prompts are evenly spaced, so that even a short run has its share of them."""
        before = math.floor(number * self.long_share + 0.5)
        return math.floor((number + 1) * self.long_share + 0.5) > before

    def _long_prompts(self, rng: random.Random) -> list[Request]:
        interval = _LONG_PROMPT_INTERVAL_SECONDS
        return [
            Request(
                prompt=self._random_tokens(self.long_len, rng),
                output_tokens=_LONG_PROMPT_ANSWER_TOKENS,
                at=at,
                kind="long prompt",
            )
            for at in range(interval // 2, math.ceil(self.seconds or 0), interval)
        ]

    def _trace_requests(self, trace: list[Arrival]) -> Iterator[Request]:
        for arrival in trace:
            scaled_answer_tokens = max(1, round(arrival.output_tokens * self.length_scale))
            yield Request(
                prompt=self._trace_prompt(arrival),
                output_tokens=self.output_len or scaled_answer_tokens,
                at=(arrival.seconds - trace[0].seconds) * self.time_scale,
            )

    def _trace_prompt(self, arrival: Arrival) -> list[int]:
        """Each block's hash seeds its tokens, so prompts share the prefixes that the trace says."""
        block_tokens = max(1, round(TRACE_BLOCK_TOKENS * self.length_scale))
        tokens = []
        for block_hash in arrival.blocks:
            rng = random.Random(b"%d %s" % (self.seed, block_hash))
            tokens += self._random_tokens(block_tokens, rng)
        length = max(1, arrival.prompt_tokens * block_tokens // TRACE_BLOCK_TOKENS)
        return tokens[:length]

    def _random_tokens(self, count: int, rng: random.Random) -> list[int]:
        return rng.choices(range(FIRST_TOKEN, self.vocab_size), k=count)


def _with_poisson_arrivals(
    requests: Iterable[Request], rate: float, rng: random.Random
) -> Iterator[Request]:
    at = 0.0
    for request in requests:
        yield replace(request, at=at)
        at += rng.expovariate(rate)
