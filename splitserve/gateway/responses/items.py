"""An answer's blocks as output items, and the events by which each grows."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

from splitserve.gateway.blocks import Block
from splitserve.gateway.errors import Json
from splitserve.gateway.packed_reasoning import pack_reasoning
from splitserve.gateway.responses.tools import INPUT_ARGUMENT, CustomTool, Declared


class OutputItem(ABC):
    """The events here lack what all of an item's have: its id, its index and their number."""

    id_prefix: str

    def __init__(self, block: Block) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._block = block

    @abstractmethod
    def describe(self, status: str) -> Json:
        """While its status is "in_progress", an item is described as empty."""

    def opening_events(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def growth_events(self, added: str) -> Iterator[Json]: ...

    @abstractmethod
    def closing_events(self) -> Iterator[Json]: ...


class _ItemWithText(OutputItem):
    """It has one part, of this type, after which its events are named."""

    part_type: str
    # The part has these further fields, and the events of its text have those.
    part_fields: Json
    event_fields: Json

    def opening_events(self) -> Iterator[Json]:
        yield {"type": "response.content_part.added", "content_index": 0, "part": self._part("")}

    def growth_events(self, added: str) -> Iterator[Json]:
        yield self._text_event("delta") | {"delta": added}

    def closing_events(self) -> Iterator[Json]:
        text = self._block.text
        yield self._text_event("done") | {"text": text}
        yield {"type": "response.content_part.done", "content_index": 0, "part": self._part(text)}

    def _text_event(self, step: str) -> Json:
        return {"type": f"response.{self.part_type}.{step}", "content_index": 0} | self.event_fields

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text} | self.part_fields

    def _content(self, status: str) -> list[Json]:
        return [] if status == "in_progress" else [self._part(self._block.text)]


class MessageOutput(_ItemWithText):
    id_prefix = "msg"
    part_type = "output_text"
    part_fields = {"annotations": [], "logprobs": []}
    event_fields = {"logprobs": []}

    def describe(self, status: str) -> Json:
        content = self._content(status)
        return {"type": "message", "role": "assistant", "content": content}


class ReasoningOutput(_ItemWithText):
    id_prefix = "rs"
    part_type = "reasoning_text"
    part_fields = {}
    event_fields = {}

    def __init__(self, block: Block, is_packed: bool) -> None:
        super().__init__(block)
        self._is_packed = is_packed

    def describe(self, status: str) -> Json:
        item: Json = {"type": "reasoning", "summary": [], "content": self._content(status)}
        if self._is_packed and status != "in_progress":
            item["encrypted_content"] = pack_reasoning(self._block.text)
        return item


class _Call(OutputItem):
    def __init__(self, block: Block, declared: Declared | None) -> None:
        """A model may call a tool that was not declared."""
        super().__init__(block)
        self._names = {
            "call_id": block.call_id,
            "name": declared.tool.name if declared else block.name,
        }
        if declared and declared.namespace:
            self._names["namespace"] = declared.namespace


class _FunctionCall(_Call):
    id_prefix = "fc"

    def describe(self, status: str) -> Json:
        arguments = "" if status == "in_progress" else self._block.text
        return {"type": "function_call", **self._names, "arguments": arguments}

    def growth_events(self, added: str) -> Iterator[Json]:
        yield {"type": "response.function_call_arguments.delta", "delta": added}

    def closing_events(self) -> Iterator[Json]:
        done = {"name": self._names["name"], "arguments": self._block.text}
        yield {"type": "response.function_call_arguments.done"} | done


class _CustomToolCall(_Call):
    """Its input is a string within the call's arguments, so it is sent once they are whole."""

    id_prefix = "ctc"

    def describe(self, status: str) -> Json:
        text = "" if status == "in_progress" else self._input()
        return {"type": "custom_tool_call", **self._names, "input": text}

    def growth_events(self, added: str) -> Iterator[Json]:
        yield from ()

    def closing_events(self) -> Iterator[Json]:
        text = self._input()
        yield {"type": "response.custom_tool_call_input.delta", "delta": text}
        yield {"type": "response.custom_tool_call_input.done", "input": text}

    def _input(self) -> str:
        text = (self._block.parsed_arguments() or {}).get(INPUT_ARGUMENT)
        return text if isinstance(text, str) else self._block.text


def call_output(block: Block, declared: Declared | None) -> OutputItem:
    is_custom = declared and isinstance(declared.tool, CustomTool)
    return _CustomToolCall(block, declared) if is_custom else _FunctionCall(block, declared)
