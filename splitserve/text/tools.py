"""The forms in which models write tool calls, and how they are told of their tools."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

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

    def call(self, name: str, arguments: str) -> str:
        return f"{self.before_name}{name}{self.after_name}{arguments}{self.endings[0]}"

    def instructions(self, tools: list[Tool]) -> str:
        """For the system message, as DeepSeek's templates leave the tools out."""
        described = (
            f"### {tool.name}\nDescription: {tool.description}\n\n"
            f"Parameters: {json.dumps(tool.parameters, ensure_ascii=False)}"
            for tool in tools
        )
        example = self.calls_begin + self.call("TOOL_NAME", "JSON_ARGUMENTS") + self.calls_end
        usage = (
            f"To use tools, write just this, repeating the inner part for each call:\n{example}\n"
            "The arguments must be one JSON object that fits the tool's parameters."
        )
        return "\n\n".join(["## Tools\nYou can call these tools.", *described, usage])


_MARKERS = _CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR
V3 = ToolFormat(
    _CALLS_BEGIN, f"{_CALL_BEGIN}function{_SEPARATOR}", "\n```json\n",
    (f"\n```{_CALL_END}", f"```{_CALL_END}"), "\n", _CALLS_END, _MARKERS,
)  # fmt: skip
V3_1 = ToolFormat(_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, (_CALL_END,), "", _CALLS_END, _MARKERS)
FORMATS = (V3, V3_1)
