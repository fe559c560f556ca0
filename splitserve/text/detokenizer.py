"""Turns tokens into text as they arrive, holding back half-finished characters."""

import codecs
from collections.abc import Collection

from splitserve.text.scanner import take_joined
from splitserve.text.tokenizer import Tokenizer

# Bytes that are no character decode to this.
_INVALID = "\N{REPLACEMENT CHARACTER}"
# Text that does not end in a proper character is held for at most this many tokens.
_MAX_HELD_TOKENS = 32
# The first new token is spaced as it would be behind the latest of this many prompt tokens.
_PROMPT_CONTEXT = 4

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Each token is decoded once, so its cost does not depend on those before it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        skip_special_tokens: bool,
        markers: Collection[int] = (),
    ) -> None:
        """`markers` are written even if they are special, for a parser to find."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._markers = markers
        context = [token for token in prompt[-_PROMPT_CONTEXT:] if self._is_written(token)]
        self._previous = context[-1] if context else None
        self._utf8 = _Utf8Decoder(errors="replace")
        self._held: list[str] = []

    def push(self, token: int) -> str:
        """Returns the new text, which is empty while a character is unfinished.

        A router that resumes an answer takes this text as sent already, so all routers of a
        cluster must hold back the same.
        """
        if not self._is_written(token):
            return ""
        text = self._utf8.decode(self._tokenizer.bytes_after(self._previous, token))
        self._previous = token
        self._held.append(text)
        unfinished_bytes, _ = self._utf8.getstate()
        if (unfinished_bytes or text.endswith(_INVALID)) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        return take_joined(self._held)

    def rest(self) -> str:
        """Gives out what is held back, for when no more tokens will come."""
        return take_joined(self._held) + self._utf8.decode(b"", final=True)

    def _is_written(self, token: int) -> bool:
        """A model may have more logits than its tokenizer has tokens."""
        is_skipped = token in self._skipped and token not in self._markers
        return token < self._tokenizer.size and not is_skipped
