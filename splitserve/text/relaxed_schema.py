"""Takes out of a JSON Schema what llguidance cannot enforce. What fitted it before still does."""

import json
from typing import Any

from splitserve.text.parameter_schema import Schema
from splitserve.text.text_format import grammar_error

_NEVER_ENFORCED = {
    *("not", "if", "then", "else", "uniqueItems", "propertyNames"),
    *("contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
}
# Whether each of these is enforced depends on its value, which is tried out on this type.
_TRIED_OUT = {
    "format": "string",
    "pattern": "string",
    "multipleOf": "number",
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "number"),
}
# Whether these are enforced depends on their neighbours, so a relaxed schema has none of them.
_DOUBTFUL = ("minProperties", "maxProperties")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS_OR_LISTS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
)


def relax(schema: Schema) -> tuple[Schema, list[str]]:
    """Returns the relaxed schema, and the keywords that could certainly not be enforced."""
    at_fault: set[str] = set()
    relaxed = _relax(schema, at_fault)
    return schema if relaxed is False else relaxed, sorted(at_fault)


def _relax(schema: Any, at_fault: set[str]) -> Any:
    if isinstance(schema, list):
        return [_relax(each, at_fault) for each in schema]
    if not isinstance(schema, dict):
        return schema
    unenforceable = {keyword for keyword in schema if not _is_enforced(keyword, schema)}
    at_fault |= unenforceable
    # This is how Zod writes the alternative that an optional value is absent.
    if schema == {"not": {}}:
        return False
    dropped = {*unenforceable, *_DOUBTFUL}
    if "patternProperties" in dropped:
        # The keys that those patterns allowed must stay allowed.
        dropped.add("additionalProperties")

    relaxed = {}
    for keyword, value in schema.items():
        if keyword in dropped:
            continue
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            value = {name: _relax(each, at_fault) for name, each in value.items()}
        elif keyword in _SCHEMAS_OR_LISTS:
            value = _relax(value, at_fault)
        relaxed[keyword] = value
    if "oneOf" in relaxed:
        relaxed.setdefault("anyOf", relaxed.pop("oneOf"))
    return relaxed


def _is_enforced(keyword: str, schema: Schema) -> bool:
    value = schema[keyword]
    if keyword in _TRIED_OUT:
        kind = "integer" if schema.get("type") == "integer" else _TRIED_OUT[keyword]
        return _compiles(json.dumps({"type": kind, keyword: value}))
    if keyword == "patternProperties" and isinstance(value, dict):
        return _compiles(json.dumps({"type": "object", keyword: dict.fromkeys(value, True)}))
    if keyword == "$ref":
        # Nothing is fetched, so only a reference into the schema itself can be followed.
        return "://" not in str(value)
    return keyword not in _NEVER_ENFORCED


def _compiles(schema: str) -> bool:
    return not grammar_error(f"start: %json {schema}")
