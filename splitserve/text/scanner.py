"""Finds short markers in text that arrives in pieces, without reading any of it over and over."""

from collections.abc import Collection


class Scanner:
    def __init__(self) -> None:
        # After a read that found no marker, this is only text that may be the start of one.
        self.unread = ""

    def read_until(self, markers: Collection[str]) -> tuple[str, str | None]:
        """Reads past the earliest marker, and returns the text before it and the marker.

        If there is none, it reads the text that cannot be the start of one.
        """
        text = self.unread
        found = [(index, marker) for marker in markers if (index := text.find(marker)) >= 0]
        if found:
            index, marker = min(found)
            self.unread = text[index + len(marker) :]
            return text[:index], marker
        end = min((_start_of_partial(text, marker) for marker in markers), default=len(text))
        self.unread = text[end:]
        return text[:end], None

    def read_spaces(self) -> str:
        text = self.unread
        self.unread = text.lstrip()
        return text.removesuffix(self.unread)

    def read_all(self) -> str:
        text = self.unread
        self.unread = ""
        return text


def take_joined(pieces: list[str]) -> str:
    """Empties a list of pieces, and returns their text."""
    text = "".join(pieces)
    pieces.clear()
    return text


def _start_of_partial(text: str, marker: str) -> int:
    """The index at which the text ends in an unfinished marker, or its length if it does not."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
