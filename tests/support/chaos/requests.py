"""Seeded requests, and the one right answer to each."""

import random
from dataclasses import dataclass, field

import numpy as np

from tests.support.checkpoints import EOS, VOCABULARY
from tests.support.harness import Harness, model

_TOKENS = range(EOS + 1, VOCABULARY)
_SHARED_PREFIXES = 12
_HTTP_SHARE = 0.1
_CANCELLED_SHARE = 0.06
_LATEST_CANCEL_SECONDS = 0.3
# The router gives a request's answers seeds that are this far apart.
_SEED_STEP = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Request:
    id: str
    prompt: list[int]
    max_tokens: int
    answers: int
    temperature: float
    seed: int
    uses_http: bool
    is_streamed: bool
    # The client leaves after this many seconds, or at its first token if that comes sooner.
    cancel_after: float | None

    @property
    def options(self):
        """These have the same names over HTTP and gRPC."""
        return {
            "max_tokens": self.max_tokens,
            "n": self.answers,
            "temperature": self.temperature,
            "seed": self.seed,
            "ignore_eos": True,
            "logprobs": 0,
        }


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


@dataclass
class Outcome:
    """What a client has received for one request."""

    answers: dict[int, Answer] = field(default_factory=dict)
    # These two come with the last reply. The usage is the prompt's tokens and the answers'.
    usage: tuple[int, int] | None = None
    trace: dict | None = None
    # A gRPC client resumed the stream this many times.
    resumes: int = 0

    def add(self, index, tokens, logprobs, text, finish_reason):
        answer = self.answers.setdefault(index, Answer())
        answer.tokens += tokens
        answer.logprobs += logprobs
        answer.text += text
        answer.finish_reason = finish_reason


def make_requests(seed):
    """Yields requests without end. Many share a prefix, and a few are long."""
    source = random.Random(f"requests {seed}")
    prefixes = [source.choices(_TOKENS, k=source.randint(1, 64)) for _ in range(_SHARED_PREFIXES)]
    number = 0
    while True:
        number += 1
        is_long = source.random() < 0.04
        ending = source.choices(_TOKENS, k=source.randint(1, 200 if is_long else 16))
        is_cancelled = source.random() < _CANCELLED_SHARE
        yield Request(
            id=f"chaos-{number}",
            prompt=source.choice(prefixes) + ending,
            max_tokens=source.randint(1, 20 if is_long or is_cancelled else 3),
            answers=2 if source.random() < 0.05 else 1,
            temperature=source.choice([0, 1]),
            seed=number,
            uses_http=source.random() < _HTTP_SHARE,
            is_streamed=source.random() < 0.75,
            cancel_after=source.random() * _LATEST_CANCEL_SECONDS if is_cancelled else None,
        )


def find_error(request, outcome, tokenizer):
    """Says what is wrong, if anything. A request that was cancelled must be right so far."""
    is_complete = outcome.usage is not None
    if is_complete:
        if outcome.usage != (len(request.prompt), request.answers * request.max_tokens):
            return f"its usage is {outcome.usage}"
        if sorted(outcome.answers) != list(range(request.answers)):
            return f"it has the answers {sorted(outcome.answers)}"
    for index, answer in outcome.answers.items():
        tokens, logprobs = _right_answer(request, index, len(answer.tokens))
        if answer.tokens != tokens:
            return f"answer {index} has the tokens {answer.tokens}, and not {tokens}"
        pairs = zip(answer.logprobs, logprobs, strict=True)
        if not all(abs(served - right) <= Harness.tolerance for served, right in pairs):
            return f"answer {index} has the logprobs {answer.logprobs}, and not {logprobs}"
        if is_complete and (len(tokens), answer.finish_reason) != (request.max_tokens, "length"):
            return f"answer {index} ends after {len(tokens)} tokens, by {answer.finish_reason}"
        text = tokenizer.decode(tokens)
        if answer.text != (text if answer.finish_reason else text[: len(answer.text)]):
            return f"answer {index} has the text {answer.text!r}, and not {text!r}"
    return None


def _right_answer(request, index, length):
    """Computes tokens and their logprobs with no cache, and with none of the services."""
    seed = (request.seed + index * _SEED_STEP) % 2**64
    entries = model.entries_after(0, request.prompt)
    tokens = []
    logprobs = []
    for _ in range(length):
        scores = model.logprobs_after(entries, model.WEIGHTS)
        token = model.draw(scores, request.temperature, seed, position=len(entries))
        tokens.append(token)
        logprobs.append(float(scores[token]))
        entries = np.append(entries, model.entries_after(int(entries[-1]), [token]))
    return tokens, logprobs
