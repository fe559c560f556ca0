"""Splits a chat answer into reasoning, text and tool calls as it arrives.

The pieces add up to the same whatever the chunks, so one parser serves streamed and plain replies.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Literal

from splitserve.text.dsml import Output, ParameterReader
from splitserve.text.stops import start_of_partial
from splitserve.text.tools import DsmlFormat, ToolFormat

THINK_BEGIN, THINK_END = "<think>", "</think>"

# Whether the prompt leaves the model reasoning, or free to begin, or past it.
Thinking = Literal["open", "possible", "closed"]


class Part(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    TEXT = auto()
    BETWEEN_CALLS = auto()
    NAME = auto()
    ARGUMENTS = auto()


# NAME starts a call, and comes whole. BETWEEN_CALLS, with no text, ends one.
Piece = tuple[Part, str]

_FIRST_PARTS = {"open": Part.REASONING, "possible": Part.UNDECIDED, "closed": Part.TEXT}


class AnswerParser:
    def __init__(self, thinking: Thinking, tools: ToolFormat | None) -> None:
        self.part = _FIRST_PARTS[thinking]
        self._held = ""
        self._tools = tools
        self._parameters: ParameterReader | None = None  # while in a call that is not JSON
        self._exits = {Part.REASONING: {THINK_END: Part.TEXT}, Part.TEXT: {}}
        if tools:
            openings = tools.calls_begin, tools.lead + tools.calls_begin
            self._exits |= {
                Part.TEXT: dict.fromkeys(openings, Part.BETWEEN_CALLS),
                Part.BETWEEN_CALLS: {tools.before_name: Part.NAME, tools.calls_end: Part.TEXT},
                Part.NAME: {tools.after_name: Part.ARGUMENTS},
                Part.ARGUMENTS: dict.fromkeys(tools.endings, Part.BETWEEN_CALLS),
            }

    def push(self, text: str) -> Iterator[Piece]:
        if text and self.part is Part.TEXT and not (self._tools or self._held):  # the usual case
            yield Part.TEXT, text
            return
        self._held += text
        if self.part is Part.UNDECIDED and not self._decide():
            return
        while found := self._first_exit():
            at, marker = found
            yield from self._release(at)
            if self.part is Part.ARGUMENTS:
                yield from self._end_parameters(is_whole=True)
                yield Part.BETWEEN_CALLS, ""
            elif self.part is Part.NAME and isinstance(self._tools, DsmlFormat):
                self._parameters = ParameterReader()
            self._held, self.part = self._held[len(marker) :], self._exits[self.part][marker]
        if self.part not in (Part.BETWEEN_CALLS, Part.NAME):
            partials = (start_of_partial(self._held, marker) for marker in self._exits[self.part])
            yield from self._release(min(partials, default=len(self._held)))

    def rest(self) -> Iterator[Piece]:
        """For when no more will come. A call that was cut off in its name becomes text."""
        if self.part in (Part.UNDECIDED, Part.NAME):
            self.part = Part.TEXT
        yield from self._release(len(self._held))
        yield from self._end_parameters(is_whole=False)

    def _end_parameters(self, is_whole: bool) -> Iterator[Piece]:
        if self._parameters:
            yield from map(_as_piece, self._parameters.rest(is_whole))
            self._parameters = None

    def _decide(self) -> bool:
        opening = self._held.lstrip()
        if opening.startswith(THINK_BEGIN):
            self._held, self.part = opening.removeprefix(THINK_BEGIN), Part.REASONING
        elif not THINK_BEGIN.startswith(opening):
            self.part = Part.TEXT
        return self.part is not Part.UNDECIDED

    def _first_exit(self) -> tuple[int, str] | None:
        places = ((self._held.find(marker), marker) for marker in self._exits[self.part])
        return min((place for place in places if place[0] >= 0), default=None)

    def _release(self, length: int) -> Iterator[Piece]:
        text, self._held = self._held[:length], self._held[length:]
        if self._parameters:
            yield from map(_as_piece, self._parameters.push(text))
        elif self._tools and self.part is Part.NAME:
            yield Part.NAME, self._tools.name_in(text)
        elif self.part is Part.BETWEEN_CALLS:
            if text.strip():
                yield Part.TEXT, text
        elif text:
            yield self.part, text


def _as_piece(output: Output) -> Piece:
    return Part.TEXT if output.is_stray else Part.ARGUMENTS, output.text
