"""Cuts an answer into blocks of reasoning, text and calls, for the dialects that list them.

The blocks are the same however the answer is divided among replies, so a stream adds up to the
reply that is not streamed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pydantic_core

from splitserve.v1.router_pb2 import GenerateReply, ToolCall

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    # A call has these two.
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """All of the block so far. Of a call, this is its arguments."""
        return "".join(self.pieces)

    def parsed_arguments(self) -> dict[str, Any] | None:
        """A call's arguments as far as they were written, or None if they are no JSON object."""
        try:
            value = pydantic_core.from_json(
                self.text.lstrip() or "{}", allow_inf_nan=False, allow_partial="trailing-strings"
            )
        except ValueError:
            return None
        return value if isinstance(value, dict) else None


class Change(NamedTuple):
    """A block begins, grows any number of times, and ends before the next begins."""

    step: Literal["begin", "grow", "end"]
    block: Block
    added: str = ""


class BlockCutter:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: Block | None = None
        self._text_length = 0
        # This text came after a call had begun. It waits, as the call's arguments may go on.
        self._held: list[str] = []

    def push(self, reply: GenerateReply) -> Iterator[Change]:
        yield from self._write("reasoning", reply.reasoning)
        self._held.append(reply.text)
        for piece in reply.tool_calls:
            if piece.id:
                yield from self._release(max(0, piece.text_offset - self._text_length))
                yield from self._begin("call", piece)
            yield from self._write("call", piece.arguments)
        if reply.finish_reason or not (self._open and self._open.kind == "call"):
            yield from self._release()
        if reply.finish_reason:
            yield from self._end()

    def _release(self, characters: int | None = None) -> Iterator[Change]:
        """Writes this much of the held text, or all of it."""
        held = "".join(self._held)
        text = held[:characters]
        self._held = [held[len(text) :]]
        self._text_length += len(text)
        yield from self._write("text", text)

    def _write(self, kind: BlockKind, text: str) -> Iterator[Change]:
        if not text:
            return
        if not (self._open and self._open.kind == kind):
            yield from self._begin(kind, ToolCall())
        self.blocks[-1].pieces.append(text)
        yield Change("grow", self.blocks[-1], text)

    def _begin(self, kind: BlockKind, call: ToolCall) -> Iterator[Change]:
        yield from self._end()
        self._open = Block(kind, len(self.blocks), call.id, call.name)
        self.blocks.append(self._open)
        yield Change("begin", self._open)

    def _end(self) -> Iterator[Change]:
        if self._open:
            yield Change("end", self._open)
            self._open = None
