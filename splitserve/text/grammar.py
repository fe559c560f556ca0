"""Writes what an answer must look like as a grammar for llguidance."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from splitserve.errors import InvalidRequestError
from splitserve.text import dsml
from splitserve.text.dsml_schema import Text, Value, parameters_of
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import DsmlFormat, NumberedFormat, Tool, ToolFormat

# With free whitespace, a weak model can fill its whole answer with blanks.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BLANK_LINES = r"/\n{1,2}/?"  # which models write after their reasoning
_UNMARKED = f"(/(?s:.*)/ & ~/(?s:.*){dsml.MARK}(?s:.*)/)"


class Grammar:
    """The answer is any one of the forms that were added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._forms: list[str] = []
        self._rules: list[str] = []

    def add_json(self, schema: dict[str, Any], field: str) -> None:
        self._forms.append(self._json(schema, field))

    def add_calls(self, form: ToolFormat, tools: list[Tool], just_one: bool) -> None:
        calls = [
            self._name(form, tool) + self._arguments(form, tool) + self._text(form.endings[0], form)
            for tool in tools
        ]
        call = self._rule("call", " | ".join(calls))
        gap, padding = self._text(form.between_calls, form), self._text(form.padding, form)
        more = "" if just_one else f"({gap} {call})*"
        begin, end = self._text(form.calls_begin, form), self._text(form.calls_end, form)
        lead = _BLANK_LINES if form.lead else ""
        self._forms.append(f"{lead} {begin} {padding} {call} {more} {padding} {end}")

    def source(self, follows_reasoning: bool) -> str:
        if not self._forms:
            return ""
        start = f"start: {_BLANK_LINES * follows_reasoning} ({' | '.join(self._forms)})"
        return "\n".join([start, *self._rules])

    def _name(self, form: ToolFormat, tool: Tool) -> str:
        if not isinstance(form, NumberedFormat):
            return self._text(form.before_name + tool.name + form.after_name, form)
        call_id = self._rule("ID", f"{_quoted(form.call_id(tool.name, ''))} /[0-9]{{1,5}}/")
        return self._text(form.before_name, form) + call_id + self._text(form.after_name, form)

    def _arguments(self, form: ToolFormat, tool: Tool) -> str:
        schema, field = {"type": "object"} | tool.parameters, f"The parameters of {tool.name}"
        if not isinstance(form, DsmlFormat):
            return self._json(schema, field)
        _checked(schema, field)
        line = self._text("\n", form)
        parameters = parameters_of(schema)
        if parameters is None:  # the parser takes a JSON object here too
            return line + self._json(schema, field) + line
        terms = [line]
        for name, is_required, values in parameters:
            choices = " | ".join(self._parameter(form, name, value, field) for value in values)
            terms.append(self._rule("parameter", f"({choices}) {line}") + "?" * (not is_required))
        if not any(parameter.is_required for parameter in parameters):
            terms.append(f"{line}?")  # a call with no arguments has a blank line
        return " ".join(terms)

    def _parameter(self, form: ToolFormat, name: str, value: Value, field: str) -> str:
        begin = self._text(dsml.value_begin(name, not isinstance(value, dict)), form)
        if isinstance(value, dict):
            return begin + self._json(value, field) + self._text(dsml.VALUE_END, form)
        if value == Text(0, None):
            text = _UNMARKED
        elif isinstance(value, Text):  # counting within _UNMARKED is too much for the lexer
            most = "" if value.most is None else value.most
            text = f"/[^{dsml.MARK[0]}]{{{value.least},{most}}}/"
        else:
            text = _quoted(value)
        # Free text would swallow the start of the closing tag, so the two are one term.
        is_token = self._tokenizer.id_of(dsml.MARK) is not None
        at = dsml.VALUE_END.index(dsml.MARK) if is_token else len(dsml.VALUE_END)
        term = self._rule("TEXT", f"{text} {_quoted(dsml.VALUE_END[:at])}")
        return begin + term + self._text(dsml.VALUE_END[at:], form)

    def _json(self, schema: dict[str, Any], field: str) -> str:
        return self._rule("json", _checked(schema, field))

    def _rule(self, kind: str, body: str) -> str:
        """A kind in capitals makes a single term for the lexer."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _text(self, text: str, form: ToolFormat) -> str:
        """A marker that is a token must be written as that token, not spelt out."""
        terms = []
        for piece in filter(None, re.split(f"({'|'.join(map(re.escape, form.markers))})", text)):
            token = self._tokenizer.id_of(piece) if piece in form.markers else None
            terms.append(_quoted(piece) if token is None else f"<[{token}]>")
        return f" {' '.join(terms)} "


def _checked(schema: dict[str, Any], field: str) -> str:
    body = f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"
    if problem := LLMatcher.validate_grammar(f"start: {body}"):
        cause = problem.partition("\n")[0][:300]
        raise InvalidRequestError(f"{field} cannot be used as a JSON Schema: {cause}")
    return body


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
