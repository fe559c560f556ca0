"""Turns a conversation into a prompt, by what a model's template shows of its ways."""

import contextlib
import json
import secrets
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from splitserve.errors import InvalidRequestError
from splitserve.text.history import Message, with_call_ids, with_results_in_order
from splitserve.text.parser import THINK_BEGIN, THINK_END, Thinking
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import FORMATS, DsmlFormat, NumberedFormat, Tool, ToolFormat

_QUESTION = {"role": "user", "content": "?"}
_SAMPLE_NAME, _SAMPLE_ARGUMENTS = "sample_tool", '{"key": 1}'


class Prompt(NamedTuple):
    text: str
    thinking: Thinking


class ChatFormat:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._can_think = THINK_END in template.source
        self.tools, self._parses_arguments, self._no_content = self._detect_tools()
        self._lists_tools = _SAMPLE_NAME in self._try(
            [_QUESTION], tools=_as_openai([Tool(_SAMPLE_NAME, "", {})])
        )
        self.markers = [THINK_BEGIN, THINK_END] * self._can_think
        self.markers += self.tools.markers if self.tools else ()

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: Mapping[str, Any],
        continues: bool = False,
    ) -> Prompt:
        """With `continues`, the prompt ends inside the last message."""
        messages = _with_calls_tied(messages, self.tools)
        if self._parses_arguments:
            messages = [_with_parsed_arguments(message) for message in messages]
        if self._no_content is None:
            messages = [m | {"content": None} if "tool_calls" in m else m for m in messages]
        if tools:
            variables = {**variables, "tools": _as_openai(tools)}
        if tools and self.tools and not self._lists_tools:
            messages = _with_system_text(messages, self.tools.instructions(tools))
        if not continues:
            text = self._template.render(messages, variables)
            return Prompt(text, self._thinking(text.rstrip()[-len(THINK_END) :], is_new=True))
        return self._continued(messages, variables)

    def _continued(self, messages: list[Message], variables: Mapping[str, Any]) -> Prompt:
        """Templates drop a turn's reasoning, so the last message is written here instead."""
        mark, last = secrets.token_hex(16), messages[-1]
        marked = {"role": last["role"], "content": mark, "prefix": True}
        whole = self._template.render(
            [*messages[:-1], marked], {**variables, "add_generation_prompt": False}
        )
        before, found, _ = whole.partition(mark)
        if not found:
            raise InvalidRequestError("The chat template leaves out the message to continue.")
        own, opening = last["content"] or "", before.rstrip()[-len(THINK_END) :]
        if self._can_think and (thought := last.get("reasoning_content")):
            own = THINK_BEGIN + thought + (THINK_END + own if own else "")
        if opening.endswith(THINK_BEGIN):
            own = own.removeprefix(THINK_BEGIN)
        elif opening == THINK_END:
            own = own.rpartition(THINK_END)[2]
        return Prompt(before + own, self._thinking(opening + own, is_new=not own))

    def _thinking(self, ending: str, is_new: bool) -> Thinking:
        """Only the prompt's ending counts, as a user may well write of these tags."""
        if ending.rfind(THINK_BEGIN) > ending.rfind(THINK_END):
            return "open"
        return "possible" if self._can_think and is_new and THINK_END not in ending else "closed"

    def _detect_tools(self) -> tuple[ToolFormat | None, bool, str | None]:
        """Some templates paste a call's arguments in, and some encode them first. Some write calls
        only for a turn whose content is null."""
        function = {"name": _SAMPLE_NAME, "arguments": _SAMPLE_ARGUMENTS}
        call = {"id": "call_0", "type": "function", "function": function}
        for content, parses in product(["", None], [False, True]):
            message = {"role": "assistant", "content": content, "tool_calls": [call]}
            history = [_QUESTION, _with_parsed_arguments(message) if parses else message]
            for known in FORMATS:
                rendered = self._try(_with_calls_tied(history, known))
                written = known.calls_begin, known.call(_SAMPLE_NAME, _SAMPLE_ARGUMENTS)
                if all(part in rendered for part in written):
                    return known, parses, content
        return None, True, ""  # as transformers' own templates expect

    def _try(self, messages: list[Message], **variables: Any) -> str:
        with contextlib.suppress(InvalidRequestError):
            return self._template.render(messages, variables)
        return ""


def _as_openai(tools: list[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool._asdict()} for tool in tools]


def _with_calls_tied(messages: list[Message], form: ToolFormat | None) -> list[Message]:
    if isinstance(form, NumberedFormat):  # the model copies the form of the ids that it sees
        return with_call_ids(messages, form.call_id)
    return with_results_in_order(messages) if isinstance(form, DsmlFormat) else messages


def _with_parsed_arguments(message: Message) -> Message:
    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):  # a model may have written anything
            arguments = json.loads(call["function"]["arguments"] or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()  # refuses half a character
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if calls else message


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
