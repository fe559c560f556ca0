"""Limits a sequence's next token: to a grammar in its answer, and to a budget in its reasoning.

Its state follows from the tokens alone, so it survives preemption and is rebuilt after a failover.
"""

import threading
from collections.abc import Iterable, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from splitserve.errors import InvalidRequestError
from splitserve.text.files import TextFiles
from splitserve.text.parser import THINK_BEGIN, THINK_END, AnswerParser, Part, Thinking
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Guidance


class Vocabulary:
    """Built at first use, as it takes a second or so for a large one."""

    def __init__(self, files: TextFiles, size: int) -> None:
        self.size = size
        self._files = files
        self._building = threading.Lock()
        self._built: tuple[Tokenizer, LLTokenizer] | None = None

    def tokenizers(self) -> tuple[Tokenizer, LLTokenizer]:
        with self._building:
            if self._built is None:
                ours = Tokenizer(self._files)
                ends = sorted(token for token in ours.eos_tokens if token < self.size)
                try:
                    theirs = LLTokenizer(
                        self._files.tokenizer_json, max(self.size, ours.size), ends
                    )
                except ValueError as error:
                    raise InvalidRequestError(f"This tokenizer takes no grammar: {error}") from None
                self._built = ours, theirs
            return self._built


class AnswerGuide:
    def __init__(self, vocabulary: Vocabulary, guidance: Guidance) -> None:
        self.failure: str | None = None
        self._size = vocabulary.size
        self._tokenizer, self._grammar_tokenizer = vocabulary.tokenizers()
        thinking: Thinking = guidance.thinking or "closed"  # type: ignore[assignment]
        self._parser = AnswerParser(thinking, None)
        self._budget = guidance.thinking_budget if guidance.HasField("thinking_budget") else None
        self._closing = self._tokenizer.encode(THINK_END, add_special_tokens=False)
        self._opening = self._tokenizer.id_of(THINK_BEGIN)
        self._seen = self._thought = 0
        self._matcher = None
        if guidance.grammar:
            self._matcher = LLMatcher(self._grammar_tokenizer, guidance.grammar, log_level=0)
            if self._matcher.is_error():
                raise InvalidRequestError(f"The grammar cannot be used: {self._matcher_error()}")

    def allowed(self, made: Sequence[int]) -> bytes | None:
        for token in made[self._seen :]:
            self._take(token)
            self._seen += 1
        if self._parser.part is Part.REASONING:
            return self._while_reasoning()
        if self._matcher is None:
            return None
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            self.failure = f"The grammar could not be followed: {self._matcher_error()}"
            return self._mask([])
        if not made and self._parser.part is Part.UNDECIDED and self._opening is not None:
            mask[self._opening // 8] |= 1 << self._opening % 8
        return bytes(mask)

    def _while_reasoning(self) -> bytes | None:
        if self._budget is not None and self._thought >= self._budget:
            return self._mask([self._closing[(self._thought - self._budget) % len(self._closing)]])
        # An answer that must fit a grammar may not end before it has begun.
        return self._mask(self._tokenizer.eos_tokens, invert=True) if self._matcher else None

    def _take(self, token: int) -> None:
        was = self._parser.part
        # The tags are ASCII, so half a character can stand as Latin-1 meanwhile.
        pieces = list(self._parser.push(self._tokenizer.token_bytes(token).decode("latin-1")))
        self._thought += was is Part.REASONING
        if self._matcher is None or self._parser.part is Part.REASONING:
            return
        if was is not Part.REASONING:
            self._matcher.consume_token(token)
        elif begun := "".join(text for part, text in pieces if part is Part.TEXT).strip():
            tokens = self._grammar_tokenizer.tokenize_bytes(begun.encode("latin-1"))
            self._matcher.consume_tokens(tokens)  # one token ended the tag and began the answer

    def _mask(self, tokens: Iterable[int], invert: bool = False) -> bytes:
        bits = np.full(self._size, invert)
        bits[[token for token in tokens if token < self._size]] = not invert
        return np.packbits(bits, bitorder="little").tobytes()

    def _matcher_error(self) -> str:
        assert self._matcher
        return self._matcher.get_error().partition("\n")[0][:300]
