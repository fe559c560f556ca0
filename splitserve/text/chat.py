"""Turns a conversation into a prompt.

Nothing in a checkpoint declares how its model reasons or calls tools. `ChatFormat` finds out by
rendering sample conversations with the chat template, and then gives it messages in its own style.
"""

import json
import secrets
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from splitserve.errors import InvalidRequestError
from splitserve.text.control_markers import NO_MARKERS, ControlMarkers, Tally, no_tally
from splitserve.text.history import Message, with_call_ids, with_results_in_order
from splitserve.text.parser import THINK_BEGIN, THINK_END, Thinking
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import FORMATS, DsmlFormat, NumberedFormat, Tool, ToolFormat

_SAMPLE_QUESTION: Message = {"role": "user", "content": "?"}
_SAMPLE_NAME = "sample_tool"
_SAMPLE_ARGUMENTS = '{"key": 1}'
# These variables of a template hold text from elsewhere. The others are the caller's settings.
_QUOTING_VARIABLES = ("tools", "documents", "response_schema")


class Prompt(NamedTuple):
    # The control markers that the messages quote have a break in them, which the tokenizer drops.
    text: str
    thinking: Thinking


class _ToolStyle(NamedTuple):
    """How a template writes the tool calls in a conversation's history."""

    form: ToolFormat | None
    # Some templates encode a call's arguments as JSON, and others paste in JSON text.
    wants_parsed_arguments: bool
    # Some templates write calls only for a turn whose content is null.
    wants_null_content: bool


# A template in no known format gets its messages as transformers' own templates expect them.
_UNKNOWN_STYLE = _ToolStyle(form=None, wants_parsed_arguments=True, wants_null_content=False)


class ChatFormat:
    def __init__(self, template: ChatTemplate, control: ControlMarkers = NO_MARKERS) -> None:
        """The `control` markers stay text where a message quotes them."""
        self._template = template
        self._control = control
        self._turn_markers = self._detect_turn_markers()
        self._can_think = THINK_END in template.source
        self._style = self._detect_tool_style()
        self._lists_tools = self._detect_tool_listing()
        self.tools = self._style.form
        # DeepSeek's own encoders leave a blank line between the parts of a message.
        self.part_separator = "\n\n" if isinstance(self.tools, DsmlFormat) else "\n"
        # The parser looks for these, so they must be decoded even if they are special tokens.
        self.markers: list[str] = []
        if self._can_think:
            self.markers += [THINK_BEGIN, THINK_END]
        if self.tools:
            self.markers += self.tools.markers

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: Mapping[str, Any],
        continues: bool = False,
        tally: Tally = no_tally,
    ) -> Prompt:
        """With `continues`, the prompt ends inside the last message."""
        escape = partial(self._control.escape, tally=tally)
        try:
            messages = self._escape_messages(_in_style(messages, self._style), continues, tally)
        except RecursionError:
            raise InvalidRequestError("A tool call's arguments are nested too deeply.") from None
        variables = {
            name: escape(value) if name in _QUOTING_VARIABLES else value
            for name, value in variables.items()
        }
        if tools:
            tools = [Tool(*map(escape, tool.for_prompt.values())) for tool in tools]
            variables["tools"] = _as_openai(tools)
            if self.tools and not self._lists_tools:
                messages = _with_system_text(messages, self.tools.instructions(tools))
        if continues:
            return self._render_continued(messages, variables)
        text = self._template.render(messages, variables)
        return Prompt(text, self._thinking_after(_ending(text), is_new_turn=True))

    def _escape_messages(
        self, messages: list[Message], continues: bool, tally: Tally
    ) -> list[Message]:
        """An assistant's prefix is the one message in which every marker is meant."""
        escape = partial(self._escape_message, tally=tally)
        if continues and messages[-1]["role"] == "assistant":
            return [*map(escape, messages[:-1]), messages[-1]]
        return list(map(escape, messages))

    def _escape_message(self, message: Message, tally: Tally) -> Message:
        escaped = {}
        for key, value in message.items():
            # A system prompt may teach the markers of reasoning and of calls, and earlier answers
            # may have them. Neither has a reason to begin or end a turn.
            is_own_prose = message["role"] in ("system", "assistant") and isinstance(value, str)
            markers = self._turn_markers if is_own_prose else self._control
            escaped[key] = markers.escape(value, tally)
        return escaped

    def _render_continued(self, messages: list[Message], variables: Mapping[str, Any]) -> Prompt:
        """Templates drop a turn's reasoning, so the last message is written here instead."""
        last = messages[-1]
        placeholder = secrets.token_hex(16)
        stand_in = {"role": last["role"], "content": placeholder, "prefix": True}
        rendered = self._template.render(
            [*messages[:-1], stand_in], {**variables, "add_generation_prompt": False}
        )
        before, found, _ = rendered.partition(placeholder)
        if not found:
            raise InvalidRequestError("The chat template leaves out the message to continue.")

        content = last["content"] or ""
        reasoning = last.get("reasoning_content")
        if self._can_think and reasoning:
            # Until the answer has begun, the reasoning stays open.
            content = THINK_BEGIN + reasoning + (THINK_END + content if content else "")
        # The template may already have opened the reasoning, or have closed it.
        ending = _ending(before)
        if ending.endswith(THINK_BEGIN):
            content = content.removeprefix(THINK_BEGIN)
        elif ending == THINK_END:
            _, _, content = content.rpartition(THINK_END)
        thinking = self._thinking_after(ending + content, is_new_turn=not content)
        return Prompt(before + content, thinking)

    def _thinking_after(self, ending: str, is_new_turn: bool) -> Thinking:
        """Only the prompt's ending counts, as a user may well write about these tags."""
        if ending.rfind(THINK_BEGIN) > ending.rfind(THINK_END):
            return "open"
        if self._can_think and is_new_turn and THINK_END not in ending:
            return "possible"
        return "closed"

    def _detect_turn_markers(self) -> ControlMarkers:
        """The control markers that the template writes around plain messages."""
        turns = [_SAMPLE_QUESTION, {"role": "assistant", "content": "!"}, _SAMPLE_QUESTION]
        with_system = [{"role": "system", "content": "."}, *turns]
        rendered = self._render_sample(with_system) or self._render_sample(turns)
        candidates = self._control.texts - {THINK_BEGIN, THINK_END}
        return ControlMarkers([marker for marker in candidates if marker in rendered])

    def _detect_tool_style(self) -> _ToolStyle:
        """Tries each style until the template writes a sample call as that style's format does."""
        function = {"name": _SAMPLE_NAME, "arguments": _SAMPLE_ARGUMENTS}
        call = {"id": "call_0", "type": "function", "function": function}
        turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        history = [_SAMPLE_QUESTION, turn]
        for null_content, parsed_arguments, form in product([False, True], [False, True], FORMATS):
            style = _ToolStyle(form, parsed_arguments, null_content)
            rendered = self._render_sample(_in_style(history, style))
            written_call = form.call(_SAMPLE_NAME, _SAMPLE_ARGUMENTS)
            if form.calls_begin in rendered and written_call in rendered:
                return style
        return _UNKNOWN_STYLE

    def _detect_tool_listing(self) -> bool:
        """Whether the template itself tells the model which tools it has."""
        tools = _as_openai([Tool(_SAMPLE_NAME, description="", parameters={})])
        return _SAMPLE_NAME in self._render_sample([_SAMPLE_QUESTION], tools=tools)

    def _render_sample(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages, variables)
        except InvalidRequestError:
            return ""


def _ending(prompt: str) -> str:
    """Just enough of a prompt's end to hold either reasoning tag."""
    return prompt.rstrip()[-len(THINK_END) :]


def _as_openai(tools: list[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool.for_prompt} for tool in tools]


def _in_style(messages: list[Message], style: _ToolStyle) -> list[Message]:
    if isinstance(style.form, NumberedFormat):
        # The model copies the form of the ids that it sees.
        messages = with_call_ids(messages, style.form.call_id)
    elif isinstance(style.form, DsmlFormat):
        messages = with_results_in_order(messages)
    if style.wants_parsed_arguments:
        messages = [_with_parsed_arguments(message) for message in messages]
    if style.wants_null_content:
        messages = [
            message | {"content": None} if "tool_calls" in message else message
            for message in messages
        ]
    return messages


def _with_parsed_arguments(message: Message) -> Message:
    calls = message.get("tool_calls")
    if not calls:
        return message
    return message | {"tool_calls": [_parsed_call(call) for call in calls]}


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    """A model may have written anything, so arguments that are no JSON object stay as text."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
        # Encoding fails on half a surrogate pair, which could not go into a prompt.
        json.dumps(arguments, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return call
    if not isinstance(arguments, dict):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
