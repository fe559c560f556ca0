"""Checks a request's messages and tools, and makes its prompt of them."""

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from splitserve.errors import InvalidRequestError
from splitserve.router.model import Model
from splitserve.rpc import limits
from splitserve.text.chat import ChatFormat, Prompt
from splitserve.text.history import Message
from splitserve.text.text_format import TextFormat
from splitserve.text.tools import Tool, ToolFormat
from splitserve.v1 import router_pb2
from splitserve.v1.router_pb2 import ChatMessage, GenerateRequest

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Templates know the switch for reasoning by one of these names.
_THINKING_SWITCHES = ("thinking", "enable_thinking")
_TOOL_CHOICES = ("", "auto", "none", "required")


class RequestTools(NamedTuple):
    # This is how the model writes a call. It is None if no tool is offered.
    call_format: ToolFormat | None
    offered: list[Tool]
    # The answer must call one of these, if there are any.
    required: list[Tool]


def parse_object(text: str, field: str) -> dict[str, Any]:
    """Parses a JSON object of bounded size and depth. An empty text is an empty object."""
    if len(text.encode()) > limits.SCHEMA_BYTES.most:
        raise InvalidRequestError(f"{field} is too large. {limits.SCHEMA_BYTES.refusal}")
    too_deep = f"{field} is nested too deeply. {limits.SCHEMA_DEPTH.refusal}"
    try:
        value = json.loads(text or "{}")
        # Encoding the value again refuses lone surrogates and NaN.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        value = None
    except RecursionError:
        raise InvalidRequestError(too_deep) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field} must be a JSON object.")
    if _is_too_deep(value):
        raise InvalidRequestError(too_deep)
    return value


def _is_too_deep(value: dict[str, Any]) -> bool:
    containers: list[Any] = [value]
    for _ in range(limits.SCHEMA_DEPTH.most):
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, dict | list)]
        if not containers:
            return False
    return True


def read_tools(request: GenerateRequest, chat: ChatFormat) -> RequestTools:
    if request.tool_choice not in _TOOL_CHOICES:
        raise InvalidRequestError("tool_choice must be auto, none or required.")
    offered = [] if request.tool_choice == "none" else [_tool(tool) for tool in request.tools]
    if offered and not (request.messages and chat.tools):
        raise InvalidRequestError(
            "tools need messages, and a chat template that writes calls in a form that splitserve "
            "knows: DeepSeek's, from V3 to V4, Kimi-K2's, GLM's, or that of Qwen and Hermes. "
            "Send none, or start the server with --chat-template."
        )
    call_format = chat.tools.for_tools(offered) if offered and chat.tools else None
    return RequestTools(call_format, offered, _required_tools(request, offered))


def _tool(given: router_pb2.Tool) -> Tool:
    if not _TOOL_NAME.fullmatch(given.name):
        raise InvalidRequestError("A name in tools must be 1 to 128 letters, digits or _.:-")
    parameters = parse_object(given.parameters_json, f"the parameters of {given.name}")
    input_format = read_text_format(given.input_format, f"The format of {given.name}")
    return Tool(given.name, given.description, parameters, given.strict, input_format)


def read_text_format(given: router_pb2.TextFormat, field: str) -> TextFormat | None:
    if len(given.ListFields()) > 1:
        raise InvalidRequestError(f"{field} must have only one of a regex, a grammar and choices.")
    if given.regex:
        return TextFormat.of_regex(given.regex, f"{field}: the regex")
    if given.grammar:
        return TextFormat.of_grammar(given.grammar, f"{field}: the grammar")
    if given.choices:
        return TextFormat.of_choices(given.choices, f"{field}: the choice")
    return None


def _required_tools(request: GenerateRequest, offered: list[Tool]) -> list[Tool]:
    name = request.required_tool
    if name:
        required = [tool for tool in offered if tool.name == name]
    elif request.tool_choice == "required":
        required = offered
    else:
        return []
    if not required:
        raise InvalidRequestError(f"tool_choice asks for {name[:128] or 'a tool'}, not in tools.")
    return required


def render(request: GenerateRequest, model: Model, tools: list[Tool]) -> Prompt:
    given = parse_object(request.chat_template_kwargs_json, "chat_template_kwargs")
    variables = _with_both_switches(model.template_defaults) | _with_both_switches(given)
    if request.HasField("add_generation_prompt"):
        variables["add_generation_prompt"] = request.add_generation_prompt
    if request.json_schema:
        variables["response_schema"] = parse_object(request.json_schema, "response_format")
    chat = model.chat
    messages = [_message(message, chat.part_separator) for message in request.messages]
    markers = limits.RunningTotal(limits.QUOTED_MARKERS)
    return chat.render(messages, tools, variables, request.continue_final_message, markers.add)


def _with_both_switches(variables: Mapping[str, Any]) -> dict[str, Any]:
    for name in _THINKING_SWITCHES:
        if name in variables:
            return dict.fromkeys(_THINKING_SWITCHES, variables[name]) | dict(variables)
    return dict(variables)


def _content(given: ChatMessage, part_separator: str) -> str:
    content = given.content
    parts = []
    for before, end in pairwise([-1, *given.part_breaks, len(content)]):
        if end <= before or content[end : end + 1] not in ("\n", ""):
            raise InvalidRequestError("part_breaks must be ascending indexes of newlines.")
        parts.append(content[before + 1 : end])
    return part_separator.join(parts)


def _message(given: ChatMessage, part_separator: str) -> Message:
    """Templates test whether a key is there, so empty ones are left out."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in given.tool_calls
    ]
    optional = {
        "name": given.name,
        "tool_calls": calls,
        "tool_call_id": given.tool_call_id,
        "reasoning_content": given.reasoning,
    }
    if given.role not in _ROLES:
        raise InvalidRequestError(f"A message's role must be one of {', '.join(_ROLES)}.")
    role = "system" if given.role == "developer" else given.role
    present = {key: value for key, value in optional.items() if value}
    return {"role": role, "content": _content(given, part_separator)} | present
