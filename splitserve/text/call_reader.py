"""What the parser needs of a reader, which turns a call as a model writes it into JSON."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol


class CallDelta(NamedTuple):
    # Stray text is no part of a call.
    kind: Literal["name", "arguments", "stray"]
    text: str


class CallReader(Protocol):
    # The call's name has been read, so there is a call to end.
    has_name: bool

    def push(self, text: str) -> Iterator[CallDelta]: ...

    def rest(self, is_whole: bool) -> Iterator[CallDelta]: ...
