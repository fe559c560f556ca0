"""What `bench serve` sends, and when. Made-up prompts are token ids, so lengths are exact."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from splitserve.bench.datasets import TRACE_BLOCK_TOKENS, read_sharegpt, read_trace
from splitserve.errors import UserError

WorkloadName = Literal["random", "shared-prefix", "mixed", "sharegpt", "mooncake"]

FIRST_TOKEN = 20  # special tokens often come before it

_CHARACTERS_PER_TOKEN = 4
_MIXED_SECONDS, _LONG_PROMPT_EVERY = 80, 20


@dataclass(frozen=True)
class Request:
    prompt: list[int] | str  # text is sent as a chat
    output_tokens: int
    at: float | None = None  # seconds into the run, if it arrives at a set time
    kind: str = ""


@dataclass(frozen=True)
class Lane:
    """Requests that are sent in order, each at its time or once a place is free."""

    requests: Iterable[Request]
    concurrency: int | None = None


@dataclass(frozen=True)
class Workload:
    name: WorkloadName = "random"
    file: Path | None = None
    requests: int | None = None
    duration: float | None = None
    concurrency: int | None = None
    rate: float | None = None
    input_len: int | None = None
    output_len: int | None = None
    length_spread: float = 0
    prefix_len: int = 1024
    prefixes: int = 4
    time_scale: float = 1
    length_scale: float = 1
    vocab_size: int = 30000
    seed: int = 0

    @property
    def seconds(self) -> float | None:
        """When to stop sending."""
        return self.duration or (_MIXED_SECONDS if self.name == "mixed" else None)

    @property
    def count(self) -> int | None:
        return self.requests or (None if self.seconds or self.name == "mooncake" else 64)

    def lanes(self) -> list[Lane]:
        if (self.file is None) == (self.name in ("sharegpt", "mooncake")):
            raise UserError("--file goes with --workload sharegpt and mooncake, and they need it.")
        source = random.Random(self.seed)
        requests: Iterable[Request] = itertools.islice(self._requests(source), self.count)
        if self.rate:
            requests = _poisson(requests, self.rate, source)
        is_timed = self.rate or self.name == "mooncake"
        usual = 12 if self.name == "mixed" else 16
        lanes = [Lane(requests, self.concurrency or (None if is_timed else usual))]
        if self.name == "mixed":
            times = range(_LONG_PROMPT_EVERY // 2, math.ceil(self.seconds or 0), _LONG_PROMPT_EVERY)
            long = [Request(self._tokens(2048, source), 16, at, "long prompt") for at in times]
            lanes.append(Lane(long))
        return lanes

    def _requests(self, source: random.Random) -> Iterator[Request]:
        if self.file and self.name == "mooncake":
            return self._replay(self.file)
        if self.file:
            pairs = read_sharegpt(self.file)
            source.shuffle(pairs)
            return (
                Request(question, self.output_len or 1 + len(answer) // _CHARACTERS_PER_TOKEN)
                for question, answer in itertools.cycle(pairs)
            )
        return self._made_up(source)

    def _made_up(self, source: random.Random) -> Iterator[Request]:
        def vary(length: int) -> int:
            return max(1, round(length * (1 + source.uniform(-1, 1) * self.length_spread)))

        prefix_len = self.prefix_len * (self.name == "shared-prefix")
        prefixes = [self._tokens(prefix_len, source) for _ in range(self.prefixes)]
        input_len = self.input_len or (32 if self.name == "mixed" else 128)
        while True:
            prompt = source.choice(prefixes) + self._tokens(vary(input_len), source)
            yield Request(
                prompt, vary(self.output_len or 128), kind="chat" * (self.name == "mixed")
            )

    def _replay(self, file: Path) -> Iterator[Request]:
        trace, scale = read_trace(file), self.length_scale
        size = max(1, round(TRACE_BLOCK_TOKENS * scale))

        def prompt(blocks: list[bytes], length: int) -> list[int]:
            sources = (random.Random(b"%d %s" % (self.seed, name)) for name in blocks)
            tokens = [token for source in sources for token in self._tokens(size, source)]
            return tokens[: max(1, length * size // TRACE_BLOCK_TOKENS)]

        return (
            Request(
                prompt(arrival.blocks, arrival.prompt_tokens),
                self.output_len or max(1, round(arrival.output_tokens * scale)),
                (arrival.seconds - trace[0].seconds) * self.time_scale,
            )
            for arrival in trace
        )

    def _tokens(self, count: int, source: random.Random) -> list[int]:
        return source.choices(range(FIRST_TOKEN, self.vocab_size), k=count)


def _poisson(requests: Iterable[Request], rate: float, source: random.Random) -> Iterator[Request]:
    at = 0.0
    for request in requests:
        yield replace(request, at=at)
        at += source.expovariate(rate)
