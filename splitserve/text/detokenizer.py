"""Turns tokens into text as they arrive, holding back half-finished characters."""

from collections.abc import Collection

from splitserve.text.tokenizer import Tokenizer

# Text that ends in the middle of a character decodes to this.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# The first new token is decoded behind this many of the prompt's tokens.
_PROMPT_CONTEXT = 4


class Detokenizer:
    """Decodes new tokens behind the ones before, since a token's spacing can depend on those."""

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
        # The context's text has been given out already, and the held tokens' text has not.
        self._context = prompt[-_PROMPT_CONTEXT:]
        if self._decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._context_length = len(self._decode(self._context))
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """Returns the new text, which is empty while a character is unfinished."""
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context = self._held
        self._held = []
        self._context_length = len(self._decode(self._context))
        return text

    def rest(self) -> str:
        """What is held back, for when no more tokens will come."""
        return self._decode(self._context + self._held)[self._context_length :]

    def _decode(self, tokens: list[int]) -> str:
        kept = [token for token in tokens if token not in self._skipped or token in self._markers]
        return self._tokenizer.decode(kept, skip_special_tokens=False)
