"""Takes a tool's JSON Schema apart into DSML's parameters, for a grammar to be made of them."""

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
