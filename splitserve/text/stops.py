"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if not self._stops:
            return text
        known, text = len(self._held), self._held + text
        # Of those that the new text completes the first wins, so the pieces' sizes do not matter.
        starts = [(text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops]
        found = [(at + len(stop), at, stop) for at, stop in starts if may_stop and at >= 0]
        if found:
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        return self._held


def start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
