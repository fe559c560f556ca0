"""The request bodies of the Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from splitserve.gateway import unsupported
from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fields import (
    Body,
    by_type,
    check_message_counts,
    or_text,
    to_json_text,
)
from splitserve.gateway.packed_reasoning import unpack_reasoning
from splitserve.gateway.settings import (
    Settings,
    ThinkingSwitch,
    set_json_schema,
    set_reasoning,
    set_token_cap,
)
from splitserve.gateway.turns import PART_SEPARATOR, Turns
from splitserve.rpc import limits
from splitserve.v1.router_pb2 import GenerateRequest

# Claude Code begins its system prompt with this line, which changes with every request.
_BILLING_HEADER = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class TextBlock(Body):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[
    list[Annotated[TextBlock, by_type(TextBlock)]], FAIL_FAST, or_text(type="text", text="")
]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolReference(Body):
    """A client's search for tools answers with these, each of which loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


ResultPart = Annotated[
    TextBlock | ToolReference, Field(discriminator="type"), by_type(TextBlock, ToolReference)
]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultPart], FAIL_FAST, or_text(type="text", text="")] = []


ContentBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    by_type(TextBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock),
]
_ROLE_OF_BLOCK = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], FAIL_FAST, or_text(type="text", text="")]

    @pydantic.model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for block in self.content:
            if _ROLE_OF_BLOCK.get(type(block), self.role) != self.role:
                raise ValueError(f"a {block.type} block cannot be in a message of the {self.role}")
        return self

    def add_to(self, turns: Turns) -> None:
        if self.role == "system":
            # Templates move system messages to the front, where each new one would change the
            # prefix. As in DeepSeek's own API, it stays in place as part of a user's turn.
            if text := _system_text(self.content):
                turns.add_text("user", f"<system-reminder>\n{text}\n</system-reminder>")
            return
        # Templates expect results right behind their calls.
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                turns.add_result(block.tool_use_id, [part.text for part in block.content])
        for block in self.content:
            match block:
                case TextBlock():
                    turns.add_text(self.role, block.text)
                case ThinkingBlock():
                    turns.add_reasoning(block.thinking or unpack_reasoning(block.signature))
                case ToolUseBlock():
                    turns.add_call(block.id, block.name, to_json_text(block.input))


def _system_text(blocks: list[Any]) -> str:
    texts = [block.text for block in blocks]
    for index, text in enumerate(texts):
        if text.startswith(_BILLING_HEADER):
            texts[index] = text.partition("\n")[2].lstrip("\n")
    return PART_SEPARATOR.join(filter(None, texts))


class ClientTool(Body):
    type: Literal["custom"]
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(ThinkingSwitch):
    display: str = ""


class OutputFormat(Body):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(Settings):
    unsupported = {**unsupported.EVERY_API, **unsupported.MESSAGES}

    system: TextBlocks = []
    messages: Annotated[list[InputMessage], FAIL_FAST, Field(min_length=1)]
    tools: Annotated[
        list[Annotated[ClientTool, by_type(ClientTool, default="custom")]],
        FAIL_FAST,
        at_most(limits.TOOLS),
    ] = []
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    # This is the older name of `output_config.format`.
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: Any) -> Any:
        check_message_counts(messages)
        return messages

    def to_grpc(self) -> GenerateRequest:
        request = self.new_request()
        self._add_messages(request)
        self._add_tools(request)
        if output_format := self.output_config.format or self.output_format:
            set_json_schema(request, to_json_text(output_format.value))
        thinks = None
        if self.thinking:
            thinks = self.thinking.is_on
            self.thinking.add_budget_to(request)
        set_reasoning(request, thinks, self.output_config.effort, self.chat_template_kwargs)
        return request

    def _add_messages(self, request: GenerateRequest) -> None:
        turns = Turns()
        if system := _system_text(self.system):
            turns.add_text("system", system)
        for message in self.messages:
            message.add_to(turns)
        if not turns.has_begun:
            raise ApiError(400, "messages has no content.", "messages")
        turns.write_to(request)
        # A last message of the assistant's is the beginning of the answer.
        last = request.messages[-1]
        request.continue_final_message = last.role == "assistant" and not last.tool_calls

    def _add_tools(self, request: GenerateRequest) -> None:
        loaded = {self.tool_choice.name, *self._referenced_tools()}
        for tool in self.tools:
            if tool.defer_loading and tool.name not in loaded:
                continue
            request.tools.add(
                name=tool.name,
                description=tool.description,
                parameters_json=to_json_text(tool.input_schema),
                strict=tool.strict,
            )
        choice = self.tool_choice
        request.tool_choice = _TOOL_CHOICES[choice.type]
        request.single_tool_call = choice.disable_parallel_tool_use
        if choice.type == "tool":
            if not choice.name:
                raise ApiError(400, "tool_choice lacks the name of its tool.", "tool_choice")
            request.required_tool = choice.name

    def _referenced_tools(self) -> Iterator[str]:
        for message in self.messages:
            for block in message.content:
                parts = block.content if isinstance(block, ToolResultBlock) else []
                yield from (part.tool_name for part in parts if isinstance(part, ToolReference))


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: Annotated[list[str], FAIL_FAST, at_most(limits.STOPS)] = []

    def to_grpc(self) -> GenerateRequest:
        request = super().to_grpc()
        request.stop.extend(self.stop_sequences)
        set_token_cap(request, self.max_tokens)
        return request
