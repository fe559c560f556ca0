"""Keeps the control markers that a message quotes, such as <|im_end|>, from becoming tokens.

A template may trim, join and encode a message's text, so positions cannot be tracked through it.
`ControlMarkers.escape` puts `BREAK` inside each quoted marker instead. The tokenizer drops it, but
only after it has picked out the control tokens, so the marker is encoded as any other text is.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

from splitserve.text.parser import THINK_BEGIN, THINK_END

# Digits pass through a template's filters unchanged, and no text has these by chance. The only 9 is
# the first, so that the break cannot overlap with a copy of itself.
BREAK = "9" + "".join(secrets.choice("012345678") for _ in range(19))

# DeepSeek's markers have this shape, and are not flagged as special.
_BETWEEN_BARS = re.compile(r"<?/?[|｜].+[|｜]>?")
_TAG = re.compile(r"<.+>|\[.+\]")
# A search holds the GIL, so it covers this many characters at a time.
_SEARCH_STRIDE = 1 << 16

# A tally is told of markers before they are broken, and may raise: each break lengthens the text.
Tally = Callable[[int], None]


def no_tally(markers: int) -> None:
    pass


def control_tokens(added: Mapping[str, bool], template: str) -> list[str]:
    """Picks the control tokens among the added ones. `added` says whether each is special.

    The others are words, runs of spaces or tags such as <table>, which belong in ordinary text.
    """

    def is_control(text: str) -> bool:
        if added[text] or text in (THINK_BEGIN, THINK_END):
            return True
        is_between_bars = _BETWEEN_BARS.fullmatch(text) and any(map(str.isalpha, text))
        return bool(is_between_bars or (_TAG.fullmatch(text) and text in template))

    # A single character has no inside to put a break in, and no other spelling.
    return [text for text in added if len(text) > 1 and is_control(text)]


class ControlMarkers:
    def __init__(self, texts: Collection[str]) -> None:
        self.texts = frozenset(texts)
        self._longest = max(map(len, texts), default=0)
        self._first_character = re.compile(_first_character_pattern(sorted(texts)))

    def escape(self, value: Any, tally: Tally = no_tally) -> Any:
        """Breaks the markers in a text, or in all the texts of a JSON value."""
        if isinstance(value, str):
            cuts: list[int] = []
            for stride_cuts in self._cuts(value):
                tally(len(stride_cuts))
                cuts += stride_cuts
            # Without cuts this is the text itself, and not a copy.
            return BREAK.join(value[left:right] for left, right in pairwise([0, *cuts, len(value)]))
        if isinstance(value, list):
            return [self.escape(item, tally) for item in value]
        if isinstance(value, dict):
            return {
                self.escape(key, tally): self.escape(item, tally) for key, item in value.items()
            }
        return value

    def count(self, text: str) -> int:
        return sum(map(len, self._cuts(text)))

    def _cuts(self, text: str) -> Iterator[list[int]]:
        """Each stride's positions after a marker's first character, or half a one's at the end."""
        # The template may trim the text, and put the next message right behind it.
        length = _trimmed_length(text)
        for start in range(0, len(text), _SEARCH_STRIDE):
            end = start + _SEARCH_STRIDE
            matches = self._first_character.finditer(text, start, min(length, end + self._longest))
            yield [match.end() for match in matches if match.start() < end]


def _trimmed_length(text: str) -> int:
    """This is `len(text.rstrip())`, without a copy of the whole text."""
    for start in reversed(range(0, len(text), _SEARCH_STRIDE)):
        if kept := text[start : start + _SEARCH_STRIDE].rstrip():
            return start + len(kept)
    return 0


def _first_character_pattern(ordered: list[str]) -> str:
    """The pattern is a trie, as a vocabulary may have a thousand markers that begin alike."""
    branches = []
    for first, rests in _by_first_character(ordered):
        # A word that merely begins as a marker does, such as a key of a schema, must not change.
        may_be_cut = not first.isalnum()
        branches.append(f"{re.escape(first)}(?={_trie_pattern(rests, may_be_cut)})")
    return "|".join(branches) or "(?!)"


def _trie_pattern(ordered: list[str], may_be_cut: bool) -> str:
    if "" in ordered:
        return ""
    branches = [
        re.escape(first) + _trie_pattern(rests, may_be_cut)
        for first, rests in _by_first_character(ordered)
    ]
    if may_be_cut:
        branches.append(r"\Z")
    return f"(?:{'|'.join(branches)})"


def _by_first_character(ordered: list[str]) -> Iterator[tuple[str, list[str]]]:
    for first, texts in groupby(ordered, key=lambda text: text[0]):
        yield first, [text[1:] for text in texts]


NO_MARKERS = ControlMarkers([])
