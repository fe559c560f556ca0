"""The request bodies that have messages."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AliasChoices, Field

from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.gateway.openai.requests import Body, GenerationBody, Int32, to_json_text
from splitserve.rpc import limits
from splitserve.v1.router_pb2 import ChatMessage, GenerateRequest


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], FAIL_FAST] | str = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    # This is how DeepSeek's API asks for the last message to be continued.
    prefix: bool = False

    @pydantic.field_validator("content", mode="wrap")
    @classmethod
    def _only_text(cls, content: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(content)
        except pydantic.ValidationError:
            raise ValueError(
                "should be a string or text parts; other kinds are not supported"
            ) from None

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def to_grpc(self) -> ChatMessage:
        if isinstance(self.content, str):
            content = self.content
        else:
            content = "\n".join(part.text for part in self.content)
        message = ChatMessage(
            role=self.role,
            content=content,
            name=self.name,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content,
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


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


def _count_listed(messages: list[Any], field: str) -> int:
    """Counts the elements of a field in all messages, which have not been validated yet."""
    values = (message.get(field) for message in messages if isinstance(message, dict))
    return sum(len(value) for value in values if isinstance(value, list))


class Conversation(Body):
    messages: Annotated[list[Message], FAIL_FAST] = []
    tools: Annotated[list[Tool], FAIL_FAST, at_most(limits.TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @pydantic.field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            limits.MESSAGES.check(len(messages))
            limits.CONTENT_PARTS.check(_count_listed(messages, "content"))
            limits.TOOL_CALLS.check(_count_listed(messages, "tool_calls"))
        return messages

    def _add_conversation(self, request: GenerateRequest) -> None:
        request.messages.extend(message.to_grpc() for message in self.messages)
        for tool in self.tools:
            request.tools.add(
                name=tool.function.name,
                description=tool.function.description,
                parameters_json=to_json_text(tool.function.parameters),
            )
        if isinstance(self.tool_choice, Tool):
            request.tool_choice = "required"
            request.required_tool = self.tool_choice.function.name
        else:
            request.tool_choice = self.tool_choice
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        request.chat_template_kwargs_json = to_json_text(effort | self.chat_template_kwargs)
        is_prefix = bool(self.messages) and self.messages[-1].prefix
        request.continue_final_message = self.continue_final_message or is_prefix
        if self.add_generation_prompt is not None:
            request.add_generation_prompt = self.add_generation_prompt


class ChatBody(GenerationBody, Conversation):
    messages: Annotated[list[Message], FAIL_FAST, Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Int32 = 0
    parallel_tool_calls: bool = True
    thinking_token_budget: Int32 | None = Field(
        None, validation_alias=AliasChoices("thinking_token_budget", "thinking_budget")
    )
    echo: bool = False

    def to_grpc(self) -> list[GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.echo:
            raise ApiError(400, "echo is not supported in chats, only in completions.", "echo")
        request = self._shared_settings()
        self._add_conversation(request)
        request.single_tool_call = not self.parallel_tool_calls
        if self.thinking_token_budget is not None:
            request.thinking_token_budget = self.thinking_token_budget
        if self.logprobs:
            request.logprobs = self.top_logprobs
        return [request]


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None

    def to_grpc(self) -> GenerateRequest:
        request = GenerateRequest(
            model=self.model, prompt=self.prompt, add_special_tokens=self.add_special_tokens
        )
        self._add_conversation(request)
        return request
