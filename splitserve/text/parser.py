"""The reasoning and tool-call parser, which splits a chat answer into its parts as it arrives.

    [UNDECIDED ->] [REASONING ->] TEXT <-> BETWEEN_CALLS -> NAME -> ARGUMENTS -> BETWEEN_CALLS

A marker in the text leads from one part to the next. Text that may be the start of a marker is held
back. The pieces add up to the same whatever the chunks, so one parser serves streamed and plain
replies.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Literal

from splitserve.text.dsml import ArgumentsDelta, ParameterReader
from splitserve.text.stops import start_of_partial
from splitserve.text.tools import DsmlFormat, ToolFormat

THINK_BEGIN = "<think>"
THINK_END = "</think>"

# This says whether the prompt leaves the model reasoning, or free to begin, or past it.
Thinking = Literal["open", "possible", "closed"]


class AnswerPart(Enum):
    # The answer may yet turn out to open with reasoning.
    UNDECIDED = auto()
    REASONING = auto()
    TEXT = auto()
    BETWEEN_CALLS = auto()
    NAME = auto()
    ARGUMENTS = auto()


# A NAME piece starts a call, and comes whole. A BETWEEN_CALLS piece, which has no text, ends one.
Piece = tuple[AnswerPart, str]

_FIRST_PARTS = {
    "open": AnswerPart.REASONING,
    "possible": AnswerPart.UNDECIDED,
    "closed": AnswerPart.TEXT,
}


class AnswerParser:
    def __init__(self, thinking: Thinking, tools: ToolFormat | None) -> None:
        self.part = _FIRST_PARTS[thinking]
        self._held = ""
        self._tools = tools
        self._transitions = _transitions(tools)
        # This is set while the parser is in the arguments of a DSML call.
        self._dsml_reader: ParameterReader | None = None

    def push(self, text: str) -> Iterator[Piece]:
        # Most tokens are plain text with no marker to look for, so that case is kept short.
        if text and self.part is AnswerPart.TEXT and not (self._tools or self._held):
            yield AnswerPart.TEXT, text
            return
        self._held += text
        if self.part is AnswerPart.UNDECIDED and not self._decide_on_reasoning():
            return
        while found := self._first_marker():
            index, marker = found
            yield from self._release(index)
            if self.part is AnswerPart.ARGUMENTS:
                yield from self._end_dsml_arguments(is_whole=True)
                yield AnswerPart.BETWEEN_CALLS, ""
            elif self.part is AnswerPart.NAME and isinstance(self._tools, DsmlFormat):
                self._dsml_reader = ParameterReader()
            self._held = self._held[len(marker) :]
            self.part = self._transitions[self.part][marker]
        # A name, and any text between calls, are held until they are whole.
        if self.part not in (AnswerPart.BETWEEN_CALLS, AnswerPart.NAME):
            markers = self._transitions[self.part]
            partials = (start_of_partial(self._held, marker) for marker in markers)
            yield from self._release(min(partials, default=len(self._held)))

    def rest(self) -> Iterator[Piece]:
        """Gives out what is held, at the end. A call that was cut off in its name becomes text."""
        if self.part in (AnswerPart.UNDECIDED, AnswerPart.NAME):
            self.part = AnswerPart.TEXT
        yield from self._release(len(self._held))
        yield from self._end_dsml_arguments(is_whole=False)

    def _end_dsml_arguments(self, is_whole: bool) -> Iterator[Piece]:
        if self._dsml_reader:
            yield from map(_as_piece, self._dsml_reader.rest(is_whole))
            self._dsml_reader = None

    def _decide_on_reasoning(self) -> bool:
        """Returns whether enough has come to tell if the answer opens with reasoning."""
        opening = self._held.lstrip()
        if opening.startswith(THINK_BEGIN):
            self._held = opening.removeprefix(THINK_BEGIN)
            self.part = AnswerPart.REASONING
        elif not THINK_BEGIN.startswith(opening):
            self.part = AnswerPart.TEXT
        return self.part is not AnswerPart.UNDECIDED

    def _first_marker(self) -> tuple[int, str] | None:
        """The index and the text of the earliest held marker that ends the present part."""
        first = None
        for marker in self._transitions[self.part]:
            index = self._held.find(marker)
            if index >= 0 and (first is None or (index, marker) < first):
                first = (index, marker)
        return first

    def _release(self, length: int) -> Iterator[Piece]:
        """Gives out the first `length` held characters, as belonging to the present part."""
        text = self._held[:length]
        self._held = self._held[length:]
        if self._dsml_reader:
            yield from map(_as_piece, self._dsml_reader.push(text))
        elif self._tools and self.part is AnswerPart.NAME:
            yield AnswerPart.NAME, self._tools.name_in(text)
        elif self.part is AnswerPart.BETWEEN_CALLS:
            if text.strip():
                yield AnswerPart.TEXT, text
        elif text:
            yield self.part, text


def _transitions(tools: ToolFormat | None) -> dict[AnswerPart, dict[str, AnswerPart]]:
    """For each part, the markers that end it and the parts that they lead to."""
    transitions = {AnswerPart.REASONING: {THINK_END: AnswerPart.TEXT}, AnswerPart.TEXT: {}}
    if tools:
        openings = (tools.calls_begin, tools.lead + tools.calls_begin)
        transitions[AnswerPart.TEXT] = dict.fromkeys(openings, AnswerPart.BETWEEN_CALLS)
        transitions[AnswerPart.BETWEEN_CALLS] = {
            tools.before_name: AnswerPart.NAME,
            tools.calls_end: AnswerPart.TEXT,
        }
        transitions[AnswerPart.NAME] = {tools.after_name: AnswerPart.ARGUMENTS}
        transitions[AnswerPart.ARGUMENTS] = dict.fromkeys(tools.endings, AnswerPart.BETWEEN_CALLS)
    return transitions


def _as_piece(delta: ArgumentsDelta) -> Piece:
    part = AnswerPart.TEXT if delta.is_stray else AnswerPart.ARGUMENTS
    return part, delta.text
