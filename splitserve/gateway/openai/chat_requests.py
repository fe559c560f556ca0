"""The request bodies that have messages."""

from itertools import accumulate
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AliasChoices, Field

from splitserve.gateway import unsupported
from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fields import (
    Body,
    Int32,
    by_type,
    check_message_counts,
    count_listed,
    to_json_text,
)
from splitserve.gateway.openai.requests import GenerationBody, ResponseFormat
from splitserve.gateway.settings import ThinkingSwitch, keep_only_tools, set_reasoning
from splitserve.rpc import limits
from splitserve.v1.router_pb2 import ChatMessage, GenerateRequest

# With this as its `prompt_logprobs`, the router echoes a prompt and does not score it.
_UNSCORED = -1


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    unsupported = {name: unsupported.EVERY_API[name] for name in ("audio", "function_call")}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], FAIL_FAST] | str = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = []
    tool_call_id: str = ""
    # vLLM has the first of these names, and DeepSeek the second.
    reasoning: str = ""
    reasoning_content: str = ""
    # This is how DeepSeek's API asks for the last message to be continued.
    prefix: bool = False

    @pydantic.field_validator("content", mode="wrap")
    @classmethod
    def _only_text(cls, content: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(content)
        except pydantic.ValidationError:
            parts = content if isinstance(content, list) else []
            kinds = (str(part.get("type"))[:40] for part in parts if isinstance(part, dict))
            other = next((kind for kind in kinds if kind != "text"), None)
            refusal = f"{other} is not supported" if other else "other kinds are not supported"
            raise ValueError(f"should be a string or text parts; {refusal}") from None

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def to_grpc(self) -> ChatMessage:
        content = self.content
        texts = [content] if isinstance(content, str) else [part.text for part in content]
        part_ends = accumulate(len(text) + 1 for text in texts[:-1])
        message = ChatMessage(
            role=self.role,
            content="\n".join(texts),
            part_breaks=[end - 1 for end in part_ends],
            name=self.name,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self.reasoning_content,
        )
        for call in self.tool_calls:
            arguments = call.function.arguments
            if not isinstance(arguments, str):
                arguments = to_json_text(arguments)
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=arguments)
        return message


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[
    list[Annotated[Tool, by_type(Tool, default="function")]], FAIL_FAST, at_most(limits.TOOLS)
]


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools = []


class ToolSubsetChoice(Body):
    type: Literal["allowed_tools"] | None = None
    allowed_tools: ToolSubset = ToolSubset()

    @pydantic.model_validator(mode="after")
    def _lists_tools(self) -> Self:
        if not self.allowed_tools.tools:
            raise ValueError("allowed_tools needs tools")
        return self


class ReasoningSwitch(Body):
    enabled: bool | None = None
    effort: str | None = None


class Conversation(Body):
    unsupported = unsupported.EVERY_API

    messages: Annotated[list[Message], FAIL_FAST] = []
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Tool | ToolSubsetChoice = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    # DeepSeek's API has the first of these switches, OpenAI's the second and OpenRouter's the last.
    thinking: ThinkingSwitch | bool | None = Field(
        None, validation_alias=AliasChoices("thinking", "enable_thinking")
    )
    reasoning_effort: str | None = None
    reasoning: ReasoningSwitch = ReasoningSwitch()
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @pydantic.field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: Any) -> Any:
        check_message_counts(messages)
        if isinstance(messages, list):
            limits.TOOL_CALLS.check(count_listed(messages, "tool_calls"))
        return messages

    def _add_conversation(self, request: GenerateRequest) -> None:
        request.messages.extend(message.to_grpc() for message in self.messages)
        for tool in self.tools:
            request.tools.add(
                name=tool.function.name,
                description=tool.function.description,
                parameters_json=to_json_text(tool.function.parameters),
                strict=tool.function.strict,
            )
        if isinstance(self.tool_choice, Tool):
            request.tool_choice = "required"
            request.required_tool = self.tool_choice.function.name
        elif isinstance(self.tool_choice, ToolSubsetChoice):
            subset = self.tool_choice.allowed_tools
            request.tool_choice = subset.mode
            keep_only_tools(request, {tool.function.name for tool in subset.tools})
        else:
            request.tool_choice = self.tool_choice
        self._add_reasoning(request)
        is_prefix = bool(self.messages) and self.messages[-1].prefix
        request.continue_final_message = self.continue_final_message or is_prefix
        if self.add_generation_prompt is not None:
            request.add_generation_prompt = self.add_generation_prompt

    def _add_reasoning(self, request: GenerateRequest) -> None:
        thinks = self.reasoning.enabled
        if isinstance(self.thinking, ThinkingSwitch):
            thinks = self.thinking.is_on
            self.thinking.add_budget_to(request)
        elif self.thinking is not None:
            thinks = self.thinking
        effort = self.reasoning_effort or self.reasoning.effort
        set_reasoning(request, thinks, effort, self.chat_template_kwargs)


class ChatBody(GenerationBody, Conversation):
    messages: Annotated[list[Message], FAIL_FAST, Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Int32 = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def to_grpc(self) -> list[GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.echo:
            raise ApiError(400, "echo is not supported in chats, only in completions.", "echo")
        request = self.new_request()
        self._add_conversation(request)
        request.single_tool_call = not self.parallel_tool_calls
        if self.return_token_ids and not request.echo:
            request.echo = True
            request.prompt_logprobs = _UNSCORED
        if self.logprobs:
            request.logprobs = self.top_logprobs
        return [request]


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None

    def to_grpc(self) -> GenerateRequest:
        request = GenerateRequest(
            model=self.model, prompt=self.prompt, add_special_tokens=self.add_special_tokens
        )
        self._add_conversation(request)
        if self.response_format:
            self.response_format.add_to(request)
        return request
