"""Takes a tool's JSON Schema apart into DSML's parameters, for a grammar to be made of them."""

import json
import re
from typing import Any, NamedTuple

from splitserve.text.dsml import MARK

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = {"$defs", "definitions"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_OUTER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MOST_COPIED = 1 << 20  # characters, as each parameter that refers to definitions gets them all


class Text(NamedTuple):
    least: int
    most: int | None


Value = Text | str | dict[str, Any]  # any string, this string, or JSON that fits this schema


class Parameter(NamedTuple):
    name: str
    is_required: bool
    values: list[Value]  # any one of them


def parameters_of(schema: dict[str, Any]) -> list[Parameter] | None:
    """Of a valid schema. None if checking its properties one by one would not enforce it."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    definitions = {key: schema[key] for key in schema if key in _DEFINITIONS}
    if (
        schema.keys() - _NOTES - _DEFINITIONS - _OF_OBJECTS
        or set(required) - properties.keys()
        or (not properties and schema.get("additionalProperties", False) is not False)
        or any('"' in name or MARK in name or given is False for name, given in properties.items())
        or _OUTER_REFERENCE.search(json.dumps(schema))
        or json.dumps(properties).count('"$ref"') * len(json.dumps(definitions)) > _MOST_COPIED
    ):
        return None
    return [
        Parameter(name, name in required, _values(given, definitions))
        for name, given in properties.items()
    ]


def _values(schema: Any, definitions: dict[str, Any]) -> list[Value]:
    """A string with further conditions is left as JSON, where llguidance enforces them."""
    rules = {} if schema is True else {k: v for k, v in schema.items() if k not in _NOTES}
    kind, choices = rules.get("type"), rules.get("enum")
    if not rules:
        return [Text(0, None), {}]
    if rules.keys() == {"anyOf"} and False not in rules["anyOf"]:
        return [value for option in rules["anyOf"] for value in _values(option, definitions)]
    if rules.keys() == {"type"} and isinstance(kind, list):
        return [value for one in kind for value in _values({"type": one}, definitions)]
    if kind == "string" and rules.keys() <= {"type", "minLength", "maxLength"}:
        least, most = rules.get("minLength", 0), rules.get("maxLength")
        if isinstance(least, int) and (most is None or (isinstance(most, int) and least <= most)):
            # Counted text cannot hold the mark's first character, but JSON can.
            return [Text(least, most), rules] if least or most is not None else [Text(0, None)]
    is_choice = kind in ("string", None) and rules.keys() <= {"type", "enum"}
    if is_choice and choices and all(isinstance(c, str) and MARK not in c for c in choices):
        return list(choices)
    return [rules | definitions if '"$ref"' in json.dumps(rules) else rules]
