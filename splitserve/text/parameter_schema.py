"""Takes a tool's JSON Schema apart into parameters, for the formats that give each a tag."""

import json
import re
from typing import Any, NamedTuple

from splitserve.text.dsml import MARK

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = {"$defs", "definitions"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_REFERENCE_OUTSIDE_DEFINITIONS = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
# Each parameter that refers to definitions gets a copy of them all, so the total is limited.
_MAX_COPIED_CHARACTERS = 1 << 20

# This kind of value is a string with no conditions. The other kinds are JSON Schema's types.
BARE_STRING = "bare string"
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_ANY_KIND = {BARE_STRING, "null", "boolean", "number", "array", "object"}


class BareString(NamedTuple):
    """A string of any content, which is written without quotes or escapes."""

    min_length: int
    max_length: int | None


ANY_STRING = BareString(min_length=0, max_length=None)

# A value is a bare string, or exactly this string, or JSON that fits this schema.
Value = BareString | str | Schema


class Parameter(NamedTuple):
    name: str
    is_required: bool
    # The parameter may have any one of these.
    values: list[Value]


def parameters_of(schema: Schema) -> list[Parameter] | None:
    """The parameters of a valid schema, or None if checking each of them would not enforce it."""
    definitions = {key: value for key, value in schema.items() if key in _DEFINITIONS}
    if not _is_separable(schema, definitions):
        return None
    required = schema.get("required", [])
    return [
        Parameter(name, name in required, _values(property_schema, definitions))
        for name, property_schema in schema.get("properties", {}).items()
    ]


def _is_separable(schema: Schema, definitions: Schema) -> bool:
    """Whether the schema says no more than what each property is, and which are required."""
    properties = schema.get("properties", {})
    if schema.keys() - _ANNOTATIONS - _DEFINITIONS - _OBJECT_KEYWORDS:
        return False
    if set(schema.get("required", [])) - properties.keys():
        return False
    if not properties and schema.get("additionalProperties", False) is not False:
        return False
    for name, property_schema in properties.items():
        # Such a name cannot stand in a tag, and a schema of `false` allows no value.
        if '"' in name or MARK in name or property_schema is False:
            return False
    if _REFERENCE_OUTSIDE_DEFINITIONS.search(json.dumps(schema)):
        return False
    references = json.dumps(properties).count('"$ref"')
    return references * len(json.dumps(definitions)) <= _MAX_COPIED_CHARACTERS


def _values(schema: Any, definitions: Schema) -> list[Value]:
    """A string with further conditions is left as JSON, where llguidance enforces them."""
    rules: Schema = {}
    if schema is not True:
        rules = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    if not rules:
        return [ANY_STRING, {}]
    if rules.keys() == {"anyOf"} and False not in rules["anyOf"]:
        return [value for option in rules["anyOf"] for value in _values(option, definitions)]
    if rules.keys() == {"type"} and isinstance(rules["type"], list):
        return [value for kind in rules["type"] for value in _values({"type": kind}, definitions)]

    bare_string = _as_bare_string(rules)
    if bare_string == ANY_STRING:
        return [ANY_STRING]
    if bare_string is not None:
        # A bare string with a length limit cannot hold the mark's first character, but JSON can.
        return [bare_string, rules]
    if _is_string_enum(rules):
        return list(rules["enum"])
    has_reference = '"$ref"' in json.dumps(rules)
    return [rules | definitions if has_reference else rules]


def _as_bare_string(rules: Schema) -> BareString | None:
    """The string that the rules describe, if they limit nothing but its length."""
    if rules.get("type") != "string" or not rules.keys() <= {"type", "minLength", "maxLength"}:
        return None
    min_length = rules.get("minLength", 0)
    max_length = rules.get("maxLength")
    if not isinstance(min_length, int):
        return None
    if max_length is not None and not (isinstance(max_length, int) and min_length <= max_length):
        return None
    return BareString(min_length, max_length)


def _is_string_enum(rules: Schema) -> bool:
    choices = rules.get("enum")
    if not choices or rules.get("type") not in ("string", None) or rules.keys() - {"type", "enum"}:
        return False
    return all(isinstance(choice, str) and MARK not in choice for choice in choices)


def kinds_of(value: Any) -> set[str]:
    """The types under which a schema may allow this value."""
    return _JSON_TYPES[type(value)]


def kinds_of_parameter(schema: Schema, name: str) -> set[str]:
    """The kinds of value that a parameter may have. The schema need not be valid."""
    kinds: set[str] = set()
    followed = set()
    # Each schema is listed with whether `_values` would write its strings bare.
    unread = [(_field(schema, "properties", dict).get(name), True)]
    while unread:
        option, is_bare = unread.pop()
        keywords = option.keys() - _ANNOTATIONS if isinstance(option, dict) else set()
        is_bare = is_bare and len(keywords) == 1
        if "type" in keywords:
            types = map(str, _field(option, "type", list) or [option["type"]])
            kinds |= {BARE_STRING if each == "string" and is_bare else each for each in types}
        elif keywords & {"enum", "const"}:
            kinds.update(*map(kinds_of, _field(option, "enum", list) or [option.get("const")]))
        elif choices := _field(option, "anyOf", list) or _field(option, "oneOf", list):
            unread += [(choice, is_bare and "anyOf" in keywords) for choice in choices]
        elif reference := _field(option, "$ref", str):
            definitions, _, defined = reference.removeprefix("#/").partition("/")
            if reference not in followed:
                followed.add(reference)
                unread.append((_field(schema, definitions, dict).get(defined), False))
        else:
            # Any other conditions are enforced as JSON, in which a string has quotes.
            kinds |= _ANY_KIND | ({"string"} if keywords else set())
    return kinds


def _field(schema: Any, keyword: str, expected: type) -> Any:
    """A keyword's value, or an empty one if it is absent or of another type."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, expected) else expected()
