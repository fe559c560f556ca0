"""Structured output: writes what an answer must look like as a Lark grammar for llguidance."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from splitserve.errors import InvalidRequestError
from splitserve.text import dsml
from splitserve.text.dsml_schema import ANY_STRING, BareString, Value, parameters_of
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import DsmlFormat, NumberedFormat, Tool, ToolFormat

# With free whitespace, a weak model can fill its whole answer with blanks.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Models write a blank line or so after their reasoning, and before DSML's calls.
_OPTIONAL_NEWLINES = r"/\n{1,2}/?"
_TEXT_WITHOUT_MARK = f"(/(?s:.*)/ & ~/(?s:.*){dsml.MARK}(?s:.*)/)"
_CALL_NUMBER = "/[0-9]{1,5}/"
_MAX_ERROR_CHARACTERS = 300


class Grammar:
    """The answer is any one of the alternatives that were added.

    The private methods return expressions in Lark's syntax. `field` names, for an error message,
    the part of the request that a schema came from.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._alternatives: list[str] = []
        self._rules: list[str] = []

    def add_json(self, schema: dict[str, Any], field: str) -> None:
        self._alternatives.append(self._json(schema, field))

    def add_calls(self, form: ToolFormat, tools: list[Tool], just_one: bool) -> None:
        ending = self._literal(form.endings[0], form)
        calls = [self._name(form, tool) + self._arguments(form, tool) + ending for tool in tools]
        call = self._add_rule("call", " | ".join(calls))
        more_calls = "" if just_one else f"({self._literal(form.between_calls, form)} {call})*"
        lead = _OPTIONAL_NEWLINES if form.lead else ""
        begin = self._literal(form.calls_begin, form)
        padding = self._literal(form.padding, form)
        end = self._literal(form.calls_end, form)
        self._alternatives.append(f"{lead} {begin} {padding} {call} {more_calls} {padding} {end}")

    def source(self, follows_reasoning: bool) -> str:
        """The whole grammar, or an empty string if the answer may be anything."""
        if not self._alternatives:
            return ""
        lead = _OPTIONAL_NEWLINES if follows_reasoning else ""
        start = f"start: {lead} ({' | '.join(self._alternatives)})"
        return "\n".join([start, *self._rules])

    def _name(self, form: ToolFormat, tool: Tool) -> str:
        if not isinstance(form, NumberedFormat):
            return self._literal(form.before_name + tool.name + form.after_name, form)
        id_prefix = _quoted(form.call_id(tool.name, number=""))
        call_id = self._add_rule("ID", f"{id_prefix} {_CALL_NUMBER}")
        before = self._literal(form.before_name, form)
        return before + call_id + self._literal(form.after_name, form)

    def _arguments(self, form: ToolFormat, tool: Tool) -> str:
        schema = {"type": "object"} | tool.parameters
        field = f"The parameters of {tool.name}"
        if isinstance(form, DsmlFormat):
            return self._dsml_arguments(form, schema, field)
        return self._json(schema, field)

    def _dsml_arguments(self, form: DsmlFormat, schema: dict[str, Any], field: str) -> str:
        # `parameters_of` needs a valid schema.
        _checked_json_expression(schema, field)
        newline = self._literal("\n", form)
        parameters = parameters_of(schema)
        if parameters is None:
            # The parser takes a JSON object in place of the tags too.
            return newline + self._json(schema, field) + newline
        terms = [newline]
        for parameter in parameters:
            choices = " | ".join(
                self._dsml_parameter(form, parameter.name, value, field)
                for value in parameter.values
            )
            rule = self._add_rule("parameter", f"({choices}) {newline}")
            terms.append(rule if parameter.is_required else f"{rule}?")
        if not any(parameter.is_required for parameter in parameters):
            # A call with no arguments has a blank line.
            terms.append(f"{newline}?")
        return " ".join(terms)

    def _dsml_parameter(self, form: DsmlFormat, name: str, value: Value, field: str) -> str:
        begin = self._literal(dsml.value_begin(name, is_string=not isinstance(value, dict)), form)
        if isinstance(value, dict):
            return begin + self._json(value, field) + self._literal(dsml.VALUE_END, form)
        # Free text would swallow the start of the closing tag, so the two are one terminal. If the
        # mark is a token, which no terminal can hold, the terminal stops just before it.
        is_mark_a_token = self._tokenizer.id_of(dsml.MARK) is not None
        cut = dsml.VALUE_END.index(dsml.MARK) if is_mark_a_token else len(dsml.VALUE_END)
        text = self._add_rule("TEXT", f"{_string_pattern(value)} {_quoted(dsml.VALUE_END[:cut])}")
        return begin + text + self._literal(dsml.VALUE_END[cut:], form)

    def _json(self, schema: dict[str, Any], field: str) -> str:
        return self._add_rule("json", _checked_json_expression(schema, field))

    def _add_rule(self, kind: str, body: str) -> str:
        """Returns the rule's name. A kind in capitals makes a terminal, which the lexer matches."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _literal(self, text: str, form: ToolFormat) -> str:
        """Matches this text. A marker that is a token must be written as that token."""
        any_marker = "|".join(re.escape(marker) for marker in form.markers)
        terms = []
        for piece in re.split(f"({any_marker})", text):
            if piece:
                token = self._tokenizer.id_of(piece) if piece in form.markers else None
                terms.append(_quoted(piece) if token is None else f"<[{token}]>")
        return f" {' '.join(terms)} "


def summarise_error(error: str) -> str:
    """llguidance's errors can be long, and their first line gives the cause."""
    first_line, _, _ = error.partition("\n")
    return first_line[:_MAX_ERROR_CHARACTERS]


def _string_pattern(value: BareString | str) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if value == ANY_STRING:
        return _TEXT_WITHOUT_MARK
    # Counting within _TEXT_WITHOUT_MARK is too much for the lexer, so this bans one character.
    max_length = "" if value.max_length is None else value.max_length
    return f"/[^{dsml.MARK[0]}]{{{value.min_length},{max_length}}}/"


def _checked_json_expression(schema: dict[str, Any], field: str) -> str:
    expression = f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"
    error = LLMatcher.validate_grammar(f"start: {expression}")
    if error:
        cause = summarise_error(error)
        raise InvalidRequestError(f"{field} cannot be used as a JSON Schema: {cause}")
    return expression


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
