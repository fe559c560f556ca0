"""Writes JSON of any length in pieces, so that it is never all in memory and no call is long.

In a value, an iterator stands for an array. Its items are made only as they are written.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

_BATCH_ITEMS = 256
_PIECE_CHARACTERS = 64 << 10


class LongItems:
    """An array whose items may themselves be long, so that each is written in pieces."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


class JsonWriter:
    def __init__(self, ensure_ascii: bool) -> None:
        encoder = json.JSONEncoder(
            ensure_ascii=ensure_ascii, separators=(",", ":"), check_circular=False, default=list
        )
        # This is the quicker way for a value that is known to be short.
        self.at_once = encoder.encode

    def in_pieces(self, value: Any) -> Iterator[bytes]:
        gathered: list[str] = []
        length = 0
        for text in self._texts(value):
            gathered.append(text)
            length += len(text)
            if length >= _PIECE_CHARACTERS:
                yield "".join(gathered).encode()
                gathered = []
                length = 0
        yield "".join(gathered).encode()

    def _texts(self, value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield "{"
            for index, (key, member) in enumerate(value.items()):
                yield f"{_separator(index)}{self.at_once(key)}:"
                yield from self._texts(member)
            yield "}"
        elif isinstance(value, list | LongItems):
            yield "["
            for index, item in enumerate(value):
                yield _separator(index)
                yield from self._texts(item)
            yield "]"
        elif isinstance(value, Iterator):
            yield "["
            for index, batch in enumerate(iter(lambda: list(islice(value, _BATCH_ITEMS)), [])):
                yield _separator(index) + self.at_once(batch)[1:-1]
            yield "]"
        else:
            yield self.at_once(value)


def _separator(index: int) -> str:
    return "," if index else ""
