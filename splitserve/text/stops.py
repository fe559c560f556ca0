"""Finds stop strings in text that arrives in pieces.

A client may send many long stop strings that nearly match, so each is searched for as by Knuth,
Morris and Pratt. A character then costs the same however long the stop strings are.
"""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._searches = [_Search(stop) for stop in stops]
        # This search has matched the most, and its matched characters are the text held back.
        self._furthest: _Search | None = None
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if not self._searches:
            return text
        held_stop = self._furthest.stop if self._furthest else ""
        held_length = self._furthest.length if self._furthest else 0
        matches = []
        for search in self._searches:
            end = search.advance(text, may_stop)
            if end is not None:
                matches.append((end, end - len(search.stop), search.stop))
        if matches:
            # The one that ends first wins, so that the sizes of the pieces do not matter.
            _, cut, self.matched = min(matches)
            self._furthest = None
        else:
            self._furthest = max(self._searches, key=lambda search: search.length)
            cut = len(text) - self._furthest.length
        # A negative cut lies in the text that was held back.
        return held_stop[: held_length + min(cut, 0)] + text[: max(cut, 0)]

    def rest(self) -> str:
        """What is held back, for when no more text will come."""
        return self._furthest.stop[: self._furthest.length] if self._furthest else ""


class _Search:
    def __init__(self, stop: str) -> None:
        self.stop = stop
        # The text so far ends in this many of the stop string's characters.
        self.length = 0
        # For each length, this is the next shorter one that the text then ends in too. The table
        # grows as far as the text matches, so a long stop string costs nothing until then.
        self._shorter = [0, 0]

    def advance(self, text: str, may_stop: bool) -> int | None:
        """Reads the next text. If the stop string ends in it, returns the index after that end."""
        if not self.length and self.stop[0] not in text:
            return None
        for index, character in enumerate(text):
            self.length = self._length_after(self.length, character)
            if self.length == len(self._shorter):
                last = self.stop[self.length - 1]
                self._shorter.append(self._length_after(self._shorter[-1], last))
            if self.length == len(self.stop):
                if may_stop:
                    return index + 1
                self.length = self._shorter[self.length]
        return None

    def _length_after(self, length: int, character: str) -> int:
        while length and self.stop[length] != character:
            length = self._shorter[length]
        return length + 1 if self.stop[length] == character else 0
