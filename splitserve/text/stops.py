"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        # This text may be the start of a stop string.
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if not self._stops:
            return text
        old_length = len(self._held)
        text = self._held + text
        match = self._first_match(text, old_length) if may_stop else None
        if match:
            _, start, self.matched = match
            self._held = ""
            return text[:start]
        safe_length = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe_length:]
        return text[:safe_length]

    def rest(self) -> str:
        """What is held back, for when no more text will come."""
        return self._held

    def _first_match(self, text: str, old_length: int) -> tuple[int, int, str] | None:
        """The end, the start and the text of a stop string that ends after `old_length`.

        The one that ends first wins, so that the sizes of the pieces do not matter.
        """
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, old_length - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches) if matches else None


def start_of_partial(text: str, stop: str) -> int:
    """The index at which the text ends in an unfinished `stop`, or its length if it does not."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
