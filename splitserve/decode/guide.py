"""Guided decoding: limits an answer to a grammar, and the reasoning before it to a budget.

Before each token, the engine asks a sequence's guide which tokens may come next. The guide's state
follows from the tokens alone, so it survives preemption and is rebuilt after a failover.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from splitserve.errors import InvalidRequestError
from splitserve.text.files import TextFiles
from splitserve.text.parser import THINK_BEGIN, THINK_END, AnswerParser, AnswerPart, Thinking
from splitserve.text.text_format import summarise_error
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Guidance


class Vocabulary:
    """The tokenizers that guides need.

    Building them holds the GIL for about a second, so it is done before the worker has any stream.
    """

    def __init__(self, files: TextFiles, size: int) -> None:
        """`size` is the model's number of logits, which may differ from the tokenizer's size."""
        self.size = size
        self._tokenizer = Tokenizer(files)
        self._grammar_tokenizer: LLTokenizer | None = None
        self._refusal = ""
        eos_tokens = sorted(token for token in self._tokenizer.eos_tokens if token < size)
        token_count = max(size, self._tokenizer.size)
        try:
            self._grammar_tokenizer = LLTokenizer(files.tokenizer_json, token_count, eos_tokens)
        except ValueError as error:
            # Answers with no guide can still be served.
            self._refusal = f"This tokenizer takes no grammar: {error}"

    def tokenizers(self) -> tuple[Tokenizer, LLTokenizer]:
        """splitserve's tokenizer, and llguidance's form of it."""
        if self._grammar_tokenizer is None:
            raise InvalidRequestError(self._refusal)
        return self._tokenizer, self._grammar_tokenizer


class AnswerGuide:
    def __init__(self, vocabulary: Vocabulary, guidance: Guidance) -> None:
        self._vocab_size = vocabulary.size
        self._tokenizer, self._grammar_tokenizer = vocabulary.tokenizers()
        thinking: Thinking = guidance.thinking or "closed"  # type: ignore[assignment]
        self._parser = AnswerParser(thinking, tools=None)
        self._budget = guidance.thinking_budget if guidance.HasField("thinking_budget") else None
        self._think_begin_token = self._tokenizer.id_of(THINK_BEGIN)
        self._think_end_tokens = self._tokenizer.encode(THINK_END, add_special_tokens=False)
        self._has_begun = False
        self._reasoning_tokens = 0
        self._trigger = guidance.trigger.encode()
        # While a trigger is awaited, these are the last bytes so far. Otherwise this is None.
        self._free_tail: bytes | None = b"" if self._trigger else None
        self._matcher = None
        if guidance.grammar:
            self._matcher = LLMatcher(self._grammar_tokenizer, guidance.grammar, log_level=0)
            if self._matcher.is_error():
                raise InvalidRequestError(f"The grammar cannot be used: {self._matcher_error()}")

    def allowed_after(self, new_tokens: Sequence[int]) -> bytes | None:
        """A bitmask of the tokens that may follow, or None if any may."""
        for token in new_tokens:
            self._consume(token)
            self._has_begun = True
        if self._parser.part is AnswerPart.REASONING:
            return self._allowed_in_reasoning()
        if self._matcher is None or self._free_tail is not None:
            return None
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise InvalidRequestError(f"The grammar could not be followed: {self._matcher_error()}")
        # The grammar describes only the answer, but the first token may open the reasoning.
        may_begin_reasoning = not self._has_begun and self._parser.part is AnswerPart.UNDECIDED
        if may_begin_reasoning and self._think_begin_token is not None:
            byte, bit = divmod(self._think_begin_token, 8)
            mask[byte] |= 1 << bit
        return bytes(mask)

    def _allowed_in_reasoning(self) -> bytes | None:
        if self._budget is not None and self._reasoning_tokens >= self._budget:
            # Past the budget, the closing tag is forced one token at a time.
            forced = (self._reasoning_tokens - self._budget) % len(self._think_end_tokens)
            return self._mask([self._think_end_tokens[forced]])
        if self._matcher and not self._trigger:
            # An answer that must fit a grammar may not end before it has begun.
            return self._mask(self._tokenizer.eos_tokens, invert=True)
        return None

    def _consume(self, token: int) -> None:
        was_reasoning = self._parser.part is AnswerPart.REASONING
        # The tags are ASCII, so half a character can stand as Latin-1 meanwhile.
        pieces = list(self._parser.push(self._tokenizer.token_bytes(token).decode("latin-1")))
        if was_reasoning:
            self._reasoning_tokens += 1
        if self._matcher is None or self._parser.part is AnswerPart.REASONING:
            return
        # The token that ended the closing tag may also have begun the answer.
        answer = "".join(text for part, text in pieces if part is AnswerPart.TEXT).encode("latin-1")
        if self._free_tail is not None:
            self._look_for_trigger(self._matcher, self._free_tail + answer)
        elif was_reasoning:
            self._matcher.consume_tokens(self._grammar_tokenizer.tokenize_bytes(answer.strip()))
        else:
            self._matcher.consume_token(token)
            if self._trigger and self._matcher.is_accepting():
                self._matcher.reset()
                self._free_tail = b""

    def _look_for_trigger(self, matcher: LLMatcher, text: bytes) -> None:
        _, trigger, after = text.partition(self._trigger)
        self._free_tail = text[-len(self._trigger) :]
        if not trigger:
            return
        # The token that ended the trigger was free. If its rest breaks the grammar, the model is
        # only writing about calls, and stays free.
        tokens = self._grammar_tokenizer.tokenize_bytes(after)
        if matcher.validate_tokens(tokens) == len(tokens):
            matcher.consume_tokens(tokens)
            self._free_tail = None

    def _mask(self, tokens: Iterable[int], invert: bool = False) -> bytes:
        """A bitmask that allows only these tokens or, with `invert`, all the others."""
        bits = np.full(self._vocab_size, invert)
        bits[[token for token in tokens if token < self._vocab_size]] = not invert
        return np.packbits(bits, bitorder="little").tobytes()

    def _matcher_error(self) -> str:
        assert self._matcher
        return summarise_error(self._matcher.get_error())
