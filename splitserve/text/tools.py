"""The forms in which models write tool calls, and how they are told of their tools."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from splitserve.text import dsml


class Tool(NamedTuple):
    name: str
    description: str
    # The parameters are a JSON Schema.
    parameters: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """The text around a model's tool calls. With two calls, it is:

        lead calls_begin padding
        before_name NAME after_name ARGUMENTS ending between_calls
        before_name NAME after_name ARGUMENTS ending
        padding calls_end

    To add a format, describe it below and list it in `FORMATS`.
    """

    # The lead is no part of the answer's text.
    lead: str = ""
    calls_begin: str
    padding: str = ""
    before_name: str
    after_name: str
    # The first ending is the proper one. The others are variants that models also write.
    endings: tuple[str, ...]
    between_calls: str = ""
    calls_end: str
    # A vocabulary may have each of these parts as a single token.
    markers: tuple[str, ...]

    def call(self, name: str, arguments: str) -> str:
        return f"{self.before_name}{name}{self.after_name}{arguments}{self.endings[0]}"

    def calls(self, *calls: str) -> str:
        inner = self.between_calls.join(calls)
        return f"{self.calls_begin}{self.padding}{inner}{self.padding}{self.calls_end}"

    def name_in(self, written: str) -> str:
        """The tool's name, from what a model wrote in the place of NAME."""
        return written.strip()

    def instructions(self, tools: list[Tool]) -> str:
        """Describes the tools for the system message, as DeepSeek's templates leave them out."""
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
    """Kimi's format has the call's id, which ends in a number, in place of NAME."""

    def call_id(self, name: str, number: int | str) -> str:
        return f"functions.{name}:{number}"

    def call(self, name: str, arguments: str) -> str:
        return super().call(self.call_id(name, 0), arguments)

    def name_in(self, written: str) -> str:
        return re.sub(r":\d+$", "", written.strip().removeprefix("functions."))


class DsmlFormat(ToolFormat):
    """The formats of DeepSeek-V3.2 and V4 have a tag for each parameter in place of JSON."""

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


def _dsml_format(block_name: str) -> DsmlFormat:
    return DsmlFormat(
        lead="\n\n",
        calls_begin=f"<{dsml.MARK}{block_name}>",
        padding="\n",
        before_name=f'<{dsml.MARK}invoke name="',
        after_name='">',
        endings=(f"</{dsml.MARK}invoke>",),
        between_calls="\n",
        calls_end=f"</{dsml.MARK}{block_name}>",
        markers=(dsml.MARK,),
    )


_CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
_CALLS_END = "<｜tool▁calls▁end｜>"
_CALL_BEGIN = "<｜tool▁call▁begin｜>"
_CALL_END = "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
_DEEPSEEK_MARKERS = (_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)

V3 = ToolFormat(
    calls_begin=_CALLS_BEGIN,
    before_name=f"{_CALL_BEGIN}function{_SEPARATOR}",
    after_name="\n```json\n",
    endings=(f"\n```{_CALL_END}", f"```{_CALL_END}"),
    between_calls="\n",
    calls_end=_CALLS_END,
    markers=_DEEPSEEK_MARKERS,
)
V3_1 = ToolFormat(
    calls_begin=_CALLS_BEGIN,
    before_name=_CALL_BEGIN,
    after_name=_SEPARATOR,
    endings=(_CALL_END,),
    calls_end=_CALLS_END,
    markers=_DEEPSEEK_MARKERS,
)
V3_2 = _dsml_format("function_calls")
V4 = _dsml_format("tool_calls")
KIMI_K2 = NumberedFormat(
    calls_begin="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>",
    after_name="<|tool_call_argument_begin|>",
    endings=("<|tool_call_end|>",),
    calls_end="<|tool_calls_section_end|>",
    markers=(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ),
)
FORMATS = (V3, V3_1, V3_2, V4, KIMI_K2)
