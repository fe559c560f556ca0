"""The sentences with which V3.2 and V4 are told of their tools, a schema and their effort.

The models were trained on those in their checkpoint's encoder, which is Python. It is parsed as
data, and never run. For a text that it lacks, splitserve has words of its own.
"""

import ast
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from splitserve.errors import UserError
from splitserve.text import dsml
from splitserve.text.jsonfile import read_text

# The keys are values of config.json's model_type.
ENCODER_FILES = {
    "deepseek_v32": "encoding/encoding_dsv32.py",
    "deepseek_v4": "encoding/encoding_dsv4.py",
}
_CALLS_BEGIN = {
    "deepseek_v32": f"<{dsml.MARK}function_calls>",
    "deepseek_v4": f"<{dsml.MARK}tool_calls>",
}
_MARKER_PLACEHOLDERS = {
    "{dsml_token}": dsml.MARK,
    "{thinking_start_token}": "<think>",
    "{thinking_end_token}": "</think>",
}
_OWN_SCHEMA_TEXT = "## Answer format\n\nAnswer with JSON alone, which fits this schema:\n{schema}"
_OWN_EFFORT_TEXTS = {
    "max": "Reason as deeply as you can. Take the problem apart, try other ways to solve it, and "
    "check every step before you answer.\n\n"
}


class PromptTexts(NamedTuple):
    # This has {tool_schemas} where the tools go.
    tools: str
    # This has {schema} where the schema goes.
    response_format: str
    # The prompt begins with one of these. The keys are "low", "high" and "max", or some of them.
    efforts: dict[str, str]


def own_tools_text(calls_begin: str) -> str:
    arguments = dsml.TAGS.write({"TEXT_NAME": "text", "OTHER_NAME": [1, 2]})
    call = f'<{dsml.MARK}invoke name="TOOL_NAME">{arguments}</{dsml.MARK}invoke>'
    calls_end = calls_begin.replace("<", "</")
    return (
        "## Tools\n\nTo use tools, end your reply with a block like this, which has an invoke for "
        f"each call and a parameter for each argument:\n\n{calls_begin}\n{call}\n{calls_end}\n\n"
        'Mark a string with string="true" and write it bare, with no quotes or escapes. Mark '
        'any other value with string="false" and write it as JSON. Finish any reasoning before '
        "the block.\n\nThese are the tools. A call must fit its tool's JSON Schema.\n\n"
        "<functions>\n{tool_schemas}\n</functions>\n"
    )


def read_prompt_texts(folder: Path, model_type: str) -> tuple[PromptTexts, tuple[str, ...]]:
    """Returns the texts, and a warning if any is splitserve's own."""
    file = ENCODER_FILES[model_type]
    try:
        constants = _read_constants(folder / file)
        cause = f"{file} lacks some of the texts."
    except UserError as error:
        constants = {}
        cause = str(error)

    tools = _template(constants, "{tool_schemas}", "TOOLS_TEMPLATE", "TOOLS_SYSTEM_TEMPLATE")
    response_format = _template(constants, "{schema}", "response_format_template")
    efforts = _efforts(constants)
    found: dict[str, object] = {"tools": tools, "response_format": response_format}
    if model_type == "deepseek_v4":
        found["reasoning_effort"] = efforts
        efforts = efforts or _OWN_EFFORT_TEXTS
    texts = PromptTexts(
        tools or own_tools_text(_CALLS_BEGIN[model_type]),
        response_format or _OWN_SCHEMA_TEXT,
        efforts,
    )
    missing = [field for field, text in found.items() if not text]
    warning = (
        f"{cause} Prompts describe {', '.join(missing)} in splitserve's own words, which the model "
        f"was not trained on. Copy {file} from the model's repository to use DeepSeek's."
    )
    return texts, (warning,) if missing else ()


def _read_constants(path: Path) -> dict[str, Any]:
    """The names at the top level of a Python file that are given a literal."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(read_text(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"{path} cannot be read as Python: {error}.") from None
    constants = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                with suppress(ValueError, TypeError):
                    constants[name] = ast.literal_eval(value or ast.Constant(None))
    return constants


def _template(constants: dict[str, Any], placeholder: str, *names: str) -> str:
    """Markers are put in by replacement, as `str.format` would let a text read attributes."""
    for name in names:
        text = constants.get(name)
        if isinstance(text, str) and placeholder in text:
            for marker_placeholder, marker in _MARKER_PLACEHOLDERS.items():
                text = text.replace(marker_placeholder, marker)
            return text
    return ""


def _efforts(constants: dict[str, Any]) -> dict[str, str]:
    """V4's first encoder has one text, for "max". Later ones have a table."""
    table = constants.get("REASONING_EFFORT_PROMPTS")
    if not isinstance(table, dict):
        table = {"max": constants.get("REASONING_EFFORT_MAX")}
    levels = ("low", "high", "max")
    return {level: table[level] for level in levels if isinstance(table.get(level), str)}
