"""Checks a request's messages, tools and schema, and makes its prompt and grammar of them."""

import json
import re
from typing import Any, NamedTuple

from splitserve.errors import InvalidRequestError
from splitserve.rpc.validation import MAX_JSON_DEPTH, MAX_SCHEMA_BYTES, MAX_TOOLS, check_range
from splitserve.text.chat import ChatFormat, Prompt
from splitserve.text.grammar import Grammar
from splitserve.text.history import Message
from splitserve.text.parser import THINK_END, Thinking
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import Tool, ToolFormat
from splitserve.v1.router_pb2 import ChatMessage, GenerateRequest

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHOICES = ("", "auto", "none", "required")


class Toolbox(NamedTuple):
    form: ToolFormat | None
    offered: list[Tool]
    required: list[Tool]  # the answer must call one of these, if there are any


def parse_object(text: str, field: str) -> dict[str, Any]:
    check_range(f"The size of {field} in bytes", len(text.encode()), 0, MAX_SCHEMA_BYTES)
    try:
        value = json.loads(text or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses lone surrogates
    except ValueError:
        value = None
    except RecursionError:
        raise InvalidRequestError(f"{field} is nested over {MAX_JSON_DEPTH} deep.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field} must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise InvalidRequestError(f"{field} is nested over {MAX_JSON_DEPTH} deep.")
    return value


def read_tools(request: GenerateRequest, chat: ChatFormat) -> Toolbox:
    if request.tool_choice not in _CHOICES:
        raise InvalidRequestError("tool_choice must be auto, none or required.")
    check_range("The number of tools", len(request.tools), 0, MAX_TOOLS)
    size = sum(tool.ByteSize() for tool in request.tools)
    check_range("The size of the tools in bytes", size, 0, MAX_SCHEMA_BYTES)
    tools = []
    for given in request.tools if request.tool_choice != "none" else ():
        if not _TOOL_NAME.fullmatch(given.name):
            raise InvalidRequestError("A name in tools must be 1 to 128 letters, digits or _.:-")
        parameters = parse_object(given.parameters_json, f"the parameters of {given.name}")
        tools.append(Tool(given.name, given.description, parameters))
    if tools and not (request.messages and chat.tools):
        raise InvalidRequestError(
            "tools need messages, and a chat template that writes calls in a form that splitserve "
            "knows: DeepSeek's, from V3 to V4, or Kimi-K2's. Send none, or start the server with "
            "--chat-template."
        )
    named = request.required_tool
    required = [tool for tool in tools if named in ("", tool.name)]
    if not (named or request.tool_choice == "required"):
        required = []
    elif not required:
        raise InvalidRequestError(f"tool_choice asks for {named[:128] or 'a tool'}, not in tools.")
    return Toolbox(chat.tools if tools else None, tools, required)


def render(request: GenerateRequest, chat: ChatFormat, tools: list[Tool]) -> Prompt:
    variables = parse_object(request.chat_template_kwargs_json, "chat_template_kwargs")
    if request.HasField("add_generation_prompt"):
        variables["add_generation_prompt"] = request.add_generation_prompt
    messages = list(map(_message, request.messages))
    return chat.render(messages, tools, variables, request.continue_final_message)


def grammar_of(
    request: GenerateRequest, tokenizer: Tokenizer, tools: Toolbox, thinking: Thinking
) -> str:
    """Empty if the answer is free. With a schema, a model that has tools may call them instead."""
    grammar = Grammar(tokenizer)
    if request.json_schema and not tools.required:
        grammar.add_json(parse_object(request.json_schema, "response_format"), "response_format")
    if tools.form and (tools.required or request.json_schema):
        just_one = request.single_tool_call or bool(request.required_tool)
        grammar.add_calls(tools.form, tools.required or tools.offered, just_one)
    source = grammar.source(follows_reasoning=thinking != "closed")
    is_continued = request.continue_final_message and request.messages and thinking != "open"
    if source and is_continued and request.messages[-1].content.rpartition(THINK_END)[2].strip():
        raise InvalidRequestError(
            "A schema or a required tool cannot apply to a continued answer that has begun."
        )
    return source


def _message(given: ChatMessage) -> Message:
    """Templates test whether a key is there, so empty ones are left out."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in given.tool_calls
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
    return {"role": role, "content": given.content} | {k: v for k, v in optional.items() if v}
