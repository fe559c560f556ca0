"""Tokenizes a long text in overlapping windows, with the same result as in one go.

The tokenizer needs hundreds of bytes of memory for each character that it is given. Cutting a
text changes only the tokens near the cut, so two windows are joined in the middle of their overlap,
and only if they have the same tokens there. Otherwise the first window is made longer.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from tokenizers import Encoding

from splitserve.errors import InvalidRequestError

WINDOW_CHARACTERS = 16 << 10
# A run of this length always ends within the longest window.
MAX_RUN_CHARACTERS = 250_000

# An overlap has three parts of this length, and the windows must agree on the middle one.
_MARGIN_CHARACTERS = 256
_MAX_WINDOW_CHARACTERS = 512 << 10


class _Window(NamedTuple):
    start: int
    end: int
    ids: list[int]
    # Each token begins at this position in the whole text.
    starts: list[int]

    def index_at(self, position: int) -> int:
        """The index of the first token that begins at or after a position."""
        return bisect_left(self.starts, position)

    def tokens_in_margin(self, position: int) -> list[tuple[int, int]]:
        part = slice(self.index_at(position), self.index_at(position + _MARGIN_CHARACTERS))
        return list(zip(self.starts[part], self.ids[part], strict=True))


def encode_in_windows(text: str, encode: Callable[[str], Encoding]) -> Iterator[list[int]]:
    """Yields the tokens piece by piece. Any that `encode` adds, such as BOS, appear once."""

    def window(start: int, length: int) -> _Window:
        encoding = encode(text[start : start + length])
        # An added token has the offset 0 even at the end, where it would spoil the order.
        starts = accumulate((start + offset for offset, _ in encoding.offsets), max)
        return _Window(start, start + length, encoding.ids, list(starts))

    left = window(0, WINDOW_CHARACTERS)
    given = 0
    while left.end < len(text):
        joint = left.end - 2 * _MARGIN_CHARACTERS
        # Beginning where a token does keeps the windows in step within a run such as "aaaa".
        first = left.index_at(joint - _MARGIN_CHARACTERS)
        right = window(left.starts[first] if first < len(left.ids) else joint, WINDOW_CHARACTERS)
        shared = left.tokens_in_margin(joint)
        # How whitespace is split can depend on where it ends, however far off that is.
        is_blank = text[joint : left.end].isspace()
        if shared and shared == right.tokens_in_margin(joint) and not is_blank:
            yield left.ids[given : left.index_at(joint)]
            given = right.index_at(joint)
            left = right
        elif left.end - left.start < _MAX_WINDOW_CHARACTERS:
            left = window(left.start, 2 * (left.end - left.start))
        else:
            raise InvalidRequestError(
                "The text cannot be tokenized: a run of whitespace, or of digits or letters with "
                f"no break, must be at most {MAX_RUN_CHARACTERS:,} characters long."
            )
    yield left.ids[given:]
