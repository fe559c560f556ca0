"""The request body of the Responses API."""

from functools import cached_property
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from splitserve.gateway import unsupported
from splitserve.gateway.bodies import FAIL_FAST
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fields import Body, by_type, check_message_counts, or_text, to_json_text
from splitserve.gateway.packed_reasoning import unpack_reasoning
from splitserve.gateway.responses.tools import (
    INPUT_ARGUMENT,
    Declared,
    ToolChoice,
    Tools,
    add_tools,
    by_flat_name,
    flat_name,
)
from splitserve.gateway.settings import (
    ANY_OBJECT,
    Settings,
    set_json_schema,
    set_reasoning,
    set_token_cap,
)
from splitserve.gateway.turns import PART_SEPARATOR, Turns
from splitserve.v1.router_pb2 import GenerateRequest


class ItemText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


ItemTexts = Annotated[
    list[Annotated[ItemText, by_type(ItemText)]], FAIL_FAST, or_text(type="input_text", text="")
]


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: ItemTexts

    def add_to(self, turns: Turns) -> None:
        role = self.role
        if role in ("system", "developer"):
            # Templates move system messages to the front, where each new one would change the
            # prefix. So a later one stays in place, as part of a user's turn.
            role = "user" if turns.has_begun else "system"
        for part in self.content:
            turns.add_text(role, part.text)


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: ItemTexts = []
    encrypted_content: str = ""
    summary: ItemTexts = []

    def add_to(self, turns: Turns) -> None:
        text = _joined(self.content) or unpack_reasoning(self.encrypted_content)
        turns.add_reasoning(text or _joined(self.summary))


def _joined(parts: list[ItemText]) -> str:
    return PART_SEPARATOR.join(part.text for part in parts)


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    # A function has arguments, and a custom tool has an input.
    arguments: str = "{}"
    input: str = ""

    def add_to(self, turns: Turns) -> None:
        arguments = self.arguments
        if self.type == "custom_tool_call":
            arguments = to_json_text({INPUT_ARGUMENT: self.input})
        turns.add_call(self.call_id, flat_name(self.name, self.namespace), arguments)


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: ItemTexts

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.call_id, [part.text for part in self.output])


class AdditionalToolsItem(Body):
    type: Literal["additional_tools"]
    tools: Tools

    def add_to(self, turns: Turns) -> None:
        """Its tools join the request's, and it is no turn."""


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | AdditionalToolsItem,
    Field(discriminator="type"),
    by_type(
        MessageItem, ReasoningItem, CallItem, CallOutputItem, AdditionalToolsItem, default="message"
    ),
]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    value: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def add_to(self, request: GenerateRequest) -> None:
        if self.type == "json_object":
            set_json_schema(request, ANY_OBJECT)
        elif self.type == "json_schema":
            if self.value is None:
                raise ApiError(400, "text.format lacks its schema.", "text")
            set_json_schema(request, to_json_text(self.value), self.strict)


class TextConfig(Body):
    format: TextFormat = TextFormat()


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesBody(Settings):
    unsupported = {**unsupported.EVERY_API, **unsupported.RESPONSES}

    input: Annotated[list[Item], FAIL_FAST, or_text(role="user", content="")]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include_reasoning: bool = True
    include: Annotated[list[str], FAIL_FAST] = []
    metadata: Annotated[dict[str, str], FAIL_FAST] = {}
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _count_first(cls, items: Any) -> Any:
        check_message_counts(items)
        return items

    @cached_property
    def declared_tools(self) -> dict[str, Declared]:
        additions = [item for item in self.input if isinstance(item, AdditionalToolsItem)]
        return by_flat_name([*self.tools, *(tool for item in additions for tool in item.tools)])

    def to_grpc(self) -> GenerateRequest:
        if "message.output_text.logprobs" in self.include:
            message = "message.output_text.logprobs is not supported. Use /v1/chat/completions."
            raise ApiError(400, message, "include")
        request = self.new_request()
        turns = Turns()
        if self.instructions:
            turns.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(turns)
        turns.write_to(request)
        if not request.messages:
            raise ApiError(400, "input has no content.", "input")
        add_tools(request, self.declared_tools, self.tool_choice)
        request.single_tool_call = not self.parallel_tool_calls
        self.text.format.add_to(request)
        set_reasoning(request, None, self.reasoning.effort, self.chat_template_kwargs)
        set_token_cap(request, self.max_output_tokens)
        return request
