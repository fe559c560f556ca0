"""Helpers for the fields of config.json, which every config class shares."""

import dataclasses
from typing import Any

Json = dict[str, Any]


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def check_signs(config: Any) -> None:
    """A dataclass's numbers must be positive, or may be zero if that is their default."""
    for field in dataclasses.fields(config):
        given = getattr(config, field.name)
        values = given if isinstance(given, tuple) else [given]
        for value in values:
            is_number = type(value) in (int, float)
            if is_number and not (value > 0 or value == field.default):
                raise ValueError(f"{field.name} must be positive, not {value}")
