"""The forms in which models write tool calls, and how they are told of their tools."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from splitserve.text import dsml

_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON Schema


@dataclass(frozen=True)
class ToolFormat:
    """calls_begin, then for each call: before_name NAME after_name JSON ending; then calls_end."""

    calls_begin: str
    before_name: str
    after_name: str
    endings: tuple[str, ...]  # the proper one, and others that models write
    between_calls: str
    calls_end: str
    markers: tuple[str, ...]  # the parts that a vocabulary may have as single tokens
    lead: str = ""  # before calls_begin, and no part of the answer's text
    padding: str = ""  # after calls_begin, and before calls_end

    def call(self, name: str, arguments: str) -> str:
        return f"{self.before_name}{name}{self.after_name}{arguments}{self.endings[0]}"

    def calls(self, *calls: str) -> str:
        inner = self.between_calls.join(calls)
        return f"{self.calls_begin}{self.padding}{inner}{self.padding}{self.calls_end}"

    def name_in(self, written: str) -> str:
        return written.strip()

    def instructions(self, tools: list[Tool]) -> str:
        """For the system message, as DeepSeek's templates leave the tools out."""
        described = (
            f"### {tool.name}\nDescription: {tool.description}\n\n"
            f"Parameters: {json.dumps(tool.parameters, ensure_ascii=False)}"
            for tool in tools
        )
        example = self.calls(self.call("TOOL_NAME", "JSON_ARGUMENTS"))
        usage = (
            f"To use tools, write just this, repeating the inner part for each call:\n{example}\n"
            "The arguments must be one JSON object that fits the tool's parameters."
        )
        return "\n\n".join(["## Tools\nYou can call these tools.", *described, usage])


class NumberedFormat(ToolFormat):
    """Kimi's, which has the call's id in place of NAME."""

    def call_id(self, name: str, number: int | str) -> str:
        return f"functions.{name}:{number}"

    def call(self, name: str, arguments: str) -> str:
        return super().call(self.call_id(name, 0), arguments)

    def name_in(self, written: str) -> str:
        return re.sub(r":\d+$", "", written.strip().removeprefix("functions."))


class DsmlFormat(ToolFormat):
    """DeepSeek-V3.2's and V4's, which have a tag for each parameter in place of JSON."""

    def call(self, name: str, arguments: str) -> str:
        return super().call(name, f"\n{dsml.write(json.loads(arguments))}\n")

    def instructions(self, tools: list[Tool]) -> str:
        example = self.calls(self.call("TOOL_NAME", '{"TEXT_NAME": "text", "OTHER_NAME": [1, 2]}'))
        schemas = "\n".join(json.dumps(tool._asdict(), ensure_ascii=False) for tool in tools)
        return (
            "## Tools\n\nTo use tools, end your reply with a block like this, which has an invoke "
            f"for each call and a parameter for each argument:\n\n{example}\n\n"
            'Mark a string with string="true" and write it bare, with no quotes or escapes. Mark '
            'any other value with string="false" and write it as JSON. Finish any reasoning before '
            "the block.\n\nThese are the tools. A call must fit its tool's JSON Schema.\n\n"
            f"<functions>\n{schemas}\n</functions>\n"
        )


def _dsml(block: str) -> DsmlFormat:
    return DsmlFormat(
        f"<{dsml.MARK}{block}>",
        f'<{dsml.MARK}invoke name="',
        '">',
        (f"</{dsml.MARK}invoke>",),
        "\n",
        f"</{dsml.MARK}{block}>",
        (dsml.MARK,),
        lead="\n\n",
        padding="\n",
    )


def _kimi() -> NumberedFormat:
    begin, end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call, arguments, done = (f"<|tool_call_{x}|>" for x in ("begin", "argument_begin", "end"))
    markers = begin, end, call, arguments, done
    return NumberedFormat(begin, call, arguments, (done,), "", end, markers)


_MARKERS = _CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR
V3 = ToolFormat(
    _CALLS_BEGIN,
    f"{_CALL_BEGIN}function{_SEPARATOR}",
    "\n```json\n",
    (f"\n```{_CALL_END}", f"```{_CALL_END}"),
    "\n",
    _CALLS_END,
    _MARKERS,
)
V3_1 = ToolFormat(_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, (_CALL_END,), "", _CALLS_END, _MARKERS)
V3_2, V4, KIMI_K2 = _dsml("function_calls"), _dsml("tool_calls"), _kimi()
FORMATS = (V3, V3_1, V3_2, V4, KIMI_K2)
