"""Structured output: writes what an answer must look like as a Lark grammar for llguidance."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from splitserve.errors import InvalidRequestError
from splitserve.text.escaped_grammar import json_escaped
from splitserve.text.lark_syntax import as_one_terminal
from splitserve.text.parameter_schema import ANY_STRING, BareString, Schema, Value, parameters_of
from splitserve.text.parameter_tags import ParameterTags
from splitserve.text.relaxed_schema import relax
from splitserve.text.text_format import TextFormat, grammar_error, quoted
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import INPUT_ARGUMENT, NumberedFormat, Tool, ToolFormat

# With free whitespace, a weak model can fill its whole answer with blanks.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Models write a blank line or so after their reasoning, and before DSML's calls.
_OPTIONAL_NEWLINES = r"/\n{1,2}/?"
_CALL_NUMBER = "/[0-9]{1,5}/"


class Grammar:
    """The answer is any one of the alternatives that were added.

    The private methods return expressions in Lark's syntax. `field` names, for an error message,
    the part of the request that a schema came from.
    """

    def __init__(self, tokenizer: Tokenizer, follows_reasoning: bool = False) -> None:
        self._tokenizer = tokenizer
        self._lead = _OPTIONAL_NEWLINES if follows_reasoning else ""
        self._alternatives: list[str] = []
        self._rules: list[str] = []

    def add_json(self, schema: Schema, field: str, may_relax: bool) -> None:
        self._alternatives.append(f"{self._lead} {self._json(_usable(schema, field, may_relax))}")

    def add_text(self, text_format: TextFormat) -> None:
        """No newlines may lead, as they would be part of the text."""
        self._alternatives.append(self._nested(text_format.lark))

    def add_calls(self, form: ToolFormat, tools: list[Tool], just_one: bool) -> None:
        calls = self._calls(form, tools, just_one, partial(self._required_arguments, form))
        lead = _OPTIONAL_NEWLINES if form.lead else ""
        begin = self._literal(form.calls_begin, form)
        self._alternatives.append(f"{self._lead} {lead} {begin} {calls}")

    def add_begun_calls(self, form: ToolFormat, tools: list[Tool], just_one: bool) -> None:
        """Adds what follows `calls_begin`, for a model that has chosen to write that."""
        calls = self._calls(form, tools, just_one, partial(self._chosen_arguments, form))
        self._alternatives.append(calls)

    def source(self) -> str:
        """The whole grammar, or an empty string if the answer may be anything."""
        if not self._alternatives:
            return ""
        return "\n".join([f"start: {' | '.join(self._alternatives)}", *self._rules])

    def _calls(
        self, form: ToolFormat, tools: list[Tool], just_one: bool, arguments: Callable[[Tool], str]
    ) -> str:
        ending = self._literal(form.endings[0], form)
        calls = [self._name(form, tool) + arguments(tool) + ending for tool in tools]
        call = self._add_rule("call", " | ".join(calls))
        more_calls = "" if just_one else f"({self._literal(form.between_calls, form)} {call})*"
        padding = self._literal(form.padding, form)
        return f"{padding} {call} {more_calls} {padding} {self._literal(form.calls_end, form)}"

    def _name(self, form: ToolFormat, tool: Tool) -> str:
        if not isinstance(form, NumberedFormat):
            return self._literal(form.before_name + tool.name + form.after_name, form)
        id_prefix = quoted(form.call_id(tool.name, number=""))
        call_id = self._add_rule("ID", f"{id_prefix} {_CALL_NUMBER}")
        before = self._literal(form.before_name, form)
        return before + call_id + self._literal(form.after_name, form)

    def _required_arguments(self, form: ToolFormat, tool: Tool) -> str:
        if tool.input_format:
            return self._input(form, tool.input_format)
        return self._arguments(form, _schema_of(tool, may_relax=not tool.is_strict))

    def _chosen_arguments(self, form: ToolFormat, tool: Tool) -> str:
        """The model may never call this tool, so its schema is no reason to refuse the request."""
        if tool.input_format:
            return self._input(form, tool.input_format)
        if tool.is_strict:
            with suppress(InvalidRequestError):
                return self._arguments(form, _schema_of(tool, may_relax=True))
        tags = form.tags
        if not tags:
            return self._json({"type": "object"})
        gap = self._literal(tags.separator, form)
        begin = self._literal(tags.name_begin, form) + f'/[^"{tags.unsafe_characters}]+/'
        tag_ends = dict.fromkeys(tags.json_tag_ends + tags.string_tag_ends)
        kind = " | ".join(self._literal(tag_end, form) for tag_end in tag_ends)
        value = self._bare_text(form, tags, _any_bare_string(tags))
        return f"{gap} ({begin} ({kind}) {value} {gap})* {_optional(gap)}"

    def _input(self, form: ToolFormat, text_format: TextFormat) -> str:
        """The arguments of a tool that takes one text in a format of its own."""
        tags = form.tags
        if not tags:
            begin = quoted(f'{{"{INPUT_ARGUMENT}": "')
            end = quoted('"}')
            return f"{begin} {self._nested(json_escaped(text_format.lark))} {end}"
        gap = self._literal(tags.separator, form)
        begin = self._literal(tags.value_begin(INPUT_ARGUMENT, is_string=True), form)
        in_terminal, rest = self._divide_value_end(tags)
        wrapper = f"({{}} & {_any_bare_string(tags)}) {quoted(in_terminal)}"
        if whole := as_one_terminal(text_format.lark, wrapper):
            value = self._nested(whole) + self._literal(rest, form)
        else:
            value = self._nested(text_format.lark) + self._literal(tags.value_end, form)
        return gap + begin + value + gap

    def _arguments(self, form: ToolFormat, schema: Schema) -> str:
        tags = form.tags
        if not tags:
            return self._json(schema)
        gap = self._literal(tags.separator, form)
        parameters = parameters_of(schema)
        if parameters is None:
            # The parser takes a JSON object in place of the tags too.
            return gap + self._json(schema) + gap
        terms = [gap]
        for parameter in parameters:
            choices = " | ".join(
                self._parameter(form, tags, parameter.name, value) for value in parameter.values
            )
            rule = self._add_rule("parameter", f"({choices}) {gap}")
            terms.append(rule if parameter.is_required else f"{rule}?")
        if not any(parameter.is_required for parameter in parameters):
            # A call with no arguments has both of its separators.
            terms.append(_optional(gap))
        return " ".join(terms)

    def _parameter(self, form: ToolFormat, tags: ParameterTags, name: str, value: Value) -> str:
        begin = self._literal(tags.value_begin(name, is_string=not isinstance(value, dict)), form)
        if isinstance(value, dict):
            return begin + self._json(value) + self._literal(tags.value_end, form)
        return begin + self._bare_text(form, tags, _string_pattern(value, tags))

    def _bare_text(self, form: ToolFormat, tags: ParameterTags, terminal: str) -> str:
        """A bare string, and the tag that closes it."""
        in_terminal, rest = self._divide_value_end(tags)
        text = self._add_rule("TEXT", f"{terminal} {quoted(in_terminal)}")
        return text + self._literal(rest, form)

    def _divide_value_end(self, tags: ParameterTags) -> tuple[str, str]:
        """Free text would swallow the start of the closing tag, so the two are one terminal.

        If the mark is a token, which no terminal can hold, the terminal stops just before it.
        """
        mark = tags.marks[0]
        is_mark_a_token = self._tokenizer.id_of(mark) is not None
        cut = tags.value_end.index(mark) if is_mark_a_token else len(tags.value_end)
        return tags.value_end[:cut], tags.value_end[cut:]

    def _json(self, schema: Schema) -> str:
        return self._add_rule("json", _json_expression(schema))

    def _nested(self, lark: str) -> str:
        """Another grammar, whose names stay apart from this one's."""
        return self._add_rule("nested", f"%lark {{\n{lark}\n}}")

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
                terms.append(quoted(piece) if token is None else f"<[{token}]>")
        return f" {' '.join(terms)} "


def _optional(expression: str) -> str:
    return f"{expression}?" if expression.strip() else ""


def _any_bare_string(tags: ParameterTags) -> str:
    marks = "|".join(tags.marks).replace("/", r"\/")
    return f"(/(?s:.*)/ & ~/(?s:.*)({marks})(?s:.*)/)"


def _string_pattern(value: BareString | str, tags: ParameterTags) -> str:
    if isinstance(value, str):
        return quoted(value)
    if value == ANY_STRING:
        return _any_bare_string(tags)
    # The lexer cannot count in a text that must lack the marks, so it counts only safe characters.
    safe = f"[^{tags.unsafe_characters}]"
    if value.max_length is None:
        return f"(/{safe}{{{value.min_length}}}(?s:.*)/ & {_any_bare_string(tags)})"
    return f"/{safe}{{{value.min_length},{value.max_length}}}/"


def _schema_of(tool: Tool, may_relax: bool) -> Schema:
    schema = {"type": "object"} | tool.parameters
    return _usable(schema, f"The parameters of {tool.name}", may_relax)


def _usable(schema: Schema, field: str, may_relax: bool) -> Schema:
    """The schema as it is if llguidance can enforce it, and otherwise relaxed or refused."""
    error = grammar_error(f"start: {_json_expression(schema)}")
    if not error:
        return schema
    relaxed, keywords = relax(schema)
    if lasting_error := grammar_error(f"start: {_json_expression(relaxed)}"):
        raise InvalidRequestError(f"{field} cannot be used as a JSON Schema: {lasting_error}")
    if not may_relax:
        named = ", ".join(keywords) or "a keyword"
        raise InvalidRequestError(
            f"{field} cannot be used as a JSON Schema, because {named} cannot be enforced "
            f"({error}). Leave that out, or set strict to false."
        )
    return relaxed


def _json_expression(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"
