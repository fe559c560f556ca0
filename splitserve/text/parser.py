"""The reasoning and tool-call parser, which splits a chat answer into its parts as it arrives.

    [UNDECIDED ->] [REASONING ->] TEXT <-> BETWEEN_CALLS -> NAME -> ARGUMENTS -> BETWEEN_CALLS

Where each call has tags of its own, TEXT <-> ENCLOSED_CALL takes the place of the last three.

A marker in the text leads from one part to the next. Text that may be the start of a marker is held
back. The pieces add up to the same whatever the chunks, so one parser serves streamed and plain
replies.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Literal

from splitserve.text.call_reader import CallDelta, CallReader
from splitserve.text.dsml import ParameterReader
from splitserve.text.scanner import Scanner, take_joined
from splitserve.text.tools import DsmlFormat, EnclosedFormat, ToolFormat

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
    # No piece has this part: the call comes out as a NAME and its ARGUMENTS.
    ENCLOSED_CALL = auto()


# A NAME piece starts a call, and comes whole. A BETWEEN_CALLS piece, which has no text, ends one.
Piece = tuple[AnswerPart, str]

_FIRST_PARTS = {
    "open": AnswerPart.REASONING,
    "possible": AnswerPart.UNDECIDED,
    "closed": AnswerPart.TEXT,
}
# A name, and any text between calls, are held until they are whole.
_WHOLE_PARTS = (AnswerPart.BETWEEN_CALLS, AnswerPart.NAME)

_PARTS_OF_DELTAS = {
    "name": AnswerPart.NAME,
    "arguments": AnswerPart.ARGUMENTS,
    "stray": AnswerPart.TEXT,
}


class AnswerParser:
    def __init__(self, thinking: Thinking, tools: ToolFormat | None) -> None:
        self.part = _FIRST_PARTS[thinking]
        self._scanner = Scanner()
        # This text has been read, but cannot be given out yet.
        self._held: list[str] = []
        self._tools = tools
        self._transitions = _transitions(tools)
        # This is set while the parser is in an enclosed call, or in the arguments of a DSML call.
        self._reader: CallReader | None = None

    def push(self, text: str) -> Iterator[Piece]:
        # Most tokens are plain text with no marker to look for, so that case is kept short.
        if text and self.part is AnswerPart.TEXT and not self._tools:
            yield AnswerPart.TEXT, text
            return
        self._scanner.unread += text
        if self.part is AnswerPart.UNDECIDED and not self._decide_on_reasoning():
            return
        while True:
            before, marker = self._scanner.read_until(self._transitions[self.part])
            self._held.append(before)
            if marker or self.part not in _WHOLE_PARTS:
                yield from self._release()
            if not marker:
                return
            if self._reader:
                yield from self._end_reading(is_whole=True)
            elif self.part is AnswerPart.ARGUMENTS:
                yield AnswerPart.BETWEEN_CALLS, ""
            elif self.part is AnswerPart.NAME and isinstance(self._tools, DsmlFormat):
                self._reader = ParameterReader()
            elif self.part is AnswerPart.TEXT and isinstance(self._tools, EnclosedFormat):
                self._reader = self._tools.new_reader()
            self.part = self._transitions[self.part][marker]

    def rest(self) -> Iterator[Piece]:
        """Gives out what is held, at the end. A call that was cut off in its name becomes text."""
        if self.part in (AnswerPart.UNDECIDED, AnswerPart.NAME):
            self.part = AnswerPart.TEXT
        self._held.append(self._scanner.read_all())
        yield from self._release()
        yield from self._end_reading(is_whole=False)

    def _end_reading(self, is_whole: bool) -> Iterator[Piece]:
        if reader := self._reader:
            self._reader = None
            yield from map(_as_piece, reader.rest(is_whole))
            if is_whole and reader.has_name:
                yield AnswerPart.BETWEEN_CALLS, ""

    def _decide_on_reasoning(self) -> bool:
        """Returns whether enough has come to tell if the answer opens with reasoning."""
        self._held.append(self._scanner.read_spaces())
        opening = self._scanner.unread
        if opening.startswith(THINK_BEGIN):
            self._held.clear()
            self._scanner.unread = opening.removeprefix(THINK_BEGIN)
            self.part = AnswerPart.REASONING
        elif not THINK_BEGIN.startswith(opening):
            # The spaces may be the lead of a tool call.
            self._scanner.unread = take_joined(self._held) + opening
            self.part = AnswerPart.TEXT
        return self.part is not AnswerPart.UNDECIDED

    def _release(self) -> Iterator[Piece]:
        """Gives out the held text, as belonging to the present part."""
        text = take_joined(self._held)
        if self._reader:
            yield from map(_as_piece, self._reader.push(text))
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
    if isinstance(tools, EnclosedFormat):
        transitions[AnswerPart.TEXT] = dict.fromkeys(tools.openings, AnswerPart.ENCLOSED_CALL)
        transitions[AnswerPart.ENCLOSED_CALL] = {tools.calls_end: AnswerPart.TEXT}
    elif tools:
        transitions[AnswerPart.TEXT] = dict.fromkeys(tools.openings, AnswerPart.BETWEEN_CALLS)
        transitions[AnswerPart.BETWEEN_CALLS] = {
            tools.before_name: AnswerPart.NAME,
            tools.calls_end: AnswerPart.TEXT,
        }
        transitions[AnswerPart.NAME] = {tools.after_name: AnswerPart.ARGUMENTS}
        transitions[AnswerPart.ARGUMENTS] = dict.fromkeys(tools.endings, AnswerPart.BETWEEN_CALLS)
    return transitions


def _as_piece(delta: CallDelta) -> Piece:
    return _PARTS_OF_DELTAS[delta.kind], delta.text
