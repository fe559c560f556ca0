"""The forms in which models write tool calls, and how they are told of their tools."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from splitserve.text import dsml, glm_call, prompt_texts
from splitserve.text.call_reader import CallReader
from splitserve.text.json_call import JsonCallReader
from splitserve.text.parameter_tags import ParameterTags
from splitserve.text.text_format import TextFormat

# A tool that takes free text has it in the one argument of this name.
INPUT_ARGUMENT = "input"


class Tool(NamedTuple):
    name: str
    description: str
    # The parameters are a JSON Schema.
    parameters: dict[str, Any]
    is_strict: bool = False
    input_format: TextFormat | None = None

    @property
    def for_prompt(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    @property
    def is_always_enforced(self) -> bool:
        """Whether its calls follow a grammar even if the model is free to make none."""
        return self.is_strict or self.input_format is not None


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
    # Without these, ARGUMENTS is a JSON object.
    tags: ParameterTags | None = None

    @property
    def openings(self) -> tuple[str, ...]:
        """The texts that end an answer's prose and begin its calls."""
        return self.calls_begin, self.lead + self.calls_begin

    def call(self, name: str, arguments: str) -> str:
        written = self.tags.write(json.loads(arguments)) if self.tags else arguments
        return f"{self.before_name}{name}{self.after_name}{written}{self.endings[0]}"

    def for_tools(self, tools: list[Tool]) -> Self:
        """The format in which to read calls to these tools."""
        return self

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
        arguments = '{"NAME": "VALUE"}' if self.tags else "JSON_ARGUMENTS"
        example = self.calls(self.call("TOOL_NAME", arguments))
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

    def instructions(self, tools: list[Tool]) -> str:
        schemas = "\n".join(json.dumps(tool.for_prompt, ensure_ascii=False) for tool in tools)
        return prompt_texts.own_tools_text(self.calls_begin).replace("{tool_schemas}", schemas)


class EnclosedFormat(ToolFormat, ABC):
    """Each call stands between `calls_begin` and `calls_end`, and has a reader of its own."""

    @abstractmethod
    def new_reader(self) -> CallReader: ...


class JsonCallFormat(EnclosedFormat):
    """Qwen and Hermes write each call as one JSON object."""

    @property
    def openings(self) -> tuple[str, ...]:
        # Qwen3 leaves a blank line after its reasoning.
        return *super().openings, f"\n\n{self.calls_begin}"

    def new_reader(self) -> CallReader:
        return JsonCallReader()


@dataclass(frozen=True, kw_only=True)
class GlmFormat(EnclosedFormat):
    # These are the tools' parameters, by the tools' names.
    schemas: Mapping[str, dict[str, Any]] = field(default_factory=dict, compare=False)

    def for_tools(self, tools: list[Tool]) -> Self:
        return replace(self, schemas={tool.name: tool.parameters for tool in tools})

    def new_reader(self) -> CallReader:
        return glm_call.GlmCallReader(self.schemas)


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
        tags=dsml.TAGS,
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
HERMES = JsonCallFormat(
    lead="\n",
    calls_begin="<tool_call>",
    padding="\n",
    before_name='{"name": "',
    after_name='", "arguments": ',
    endings=("}",),
    between_calls="\n</tool_call>\n<tool_call>\n",
    calls_end="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
GLM = GlmFormat(
    calls_begin="<tool_call>",
    before_name="",
    after_name="",
    endings=("",),
    between_calls=f"{glm_call.CALL_END}<tool_call>",
    calls_end=glm_call.CALL_END,
    markers=(
        "<tool_call>",
        glm_call.CALL_END,
        glm_call.KEY_BEGIN,
        glm_call.KEY_END,
        glm_call.VALUE_BEGIN,
        glm_call.VALUE_END,
    ),
    tags=glm_call.TAGS,
)
FORMATS = (V3, V3_1, V3_2, V4, KIMI_K2, HERMES, GLM)
