"""Writes what an answer must look like as a grammar for llguidance."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from splitserve.errors import InvalidRequestError
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import Tool, ToolFormat

# With free whitespace, a weak model can fill its whole answer with blanks.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BLANK_LINES = r"/\n{1,2}/?"  # which models write after their reasoning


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
            self._text(form.before_name + tool.name + form.after_name, form)
            + self._json({"type": "object"} | tool.parameters, f"The parameters of {tool.name}")
            + self._text(form.endings[0], form)
            for tool in tools
        ]
        self._rules.append(f"call: {' | '.join(calls)}")
        more = "" if just_one else f"({self._text(form.between_calls, form)} call)*"
        begin, end = self._text(form.calls_begin, form), self._text(form.calls_end, form)
        self._forms.append(f"{begin} call {more} {end}")

    def source(self, follows_reasoning: bool) -> str:
        if not self._forms:
            return ""
        start = f"start: {_BLANK_LINES * follows_reasoning} ({' | '.join(self._forms)})"
        return "\n".join([start, *self._rules])

    def _json(self, schema: dict[str, Any], field: str) -> str:
        body = f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"
        if problem := LLMatcher.validate_grammar(f"start: {body}"):
            cause = problem.partition("\n")[0][:300]
            raise InvalidRequestError(f"{field} cannot be used as a JSON Schema: {cause}")
        name = f"json_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _text(self, text: str, form: ToolFormat) -> str:
        """A marker that is a token must be written as that token, not spelt out."""
        terms = []
        for piece in filter(None, re.split(f"({'|'.join(map(re.escape, form.markers))})", text)):
            token = self._tokenizer.id_of(piece) if piece in form.markers else None
            terms.append(json.dumps(piece, ensure_ascii=False) if token is None else f"<[{token}]>")
        return f" {' '.join(terms)} "
