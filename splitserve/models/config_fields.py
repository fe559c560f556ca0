"""Helpers for the fields of config.json, which every config class shares."""

import dataclasses
import math
from typing import Any

Json = dict[str, Any]

# Each of these groups of fields turns on a feature that only some families have. With the values
# here, the feature is off.
NO_MULTIPLIERS = {"embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}
NO_V4_FEATURES = {"swiglu_limit": math.inf, "num_hash_layers": 0, "partial_rotary_factor": 1}


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def count_leading(raw: Json, name: str, first_kind: str, other_kind: str) -> int:
    """For a list that gives each layer's kind, the number of layers before the kind changes."""
    kinds = raw[name][: int(raw["num_hidden_layers"])]
    count: int = kinds.count(first_kind)
    if kinds != [first_kind] * count + [other_kind] * (len(kinds) - count):
        raise ValueError(f"{name} must list its {first_kind} layers first, and then {other_kind}")
    return count


def check_signs(config: Any) -> None:
    """A dataclass's numbers must be positive, or may be zero if that is their default."""
    for field in dataclasses.fields(config):
        given = getattr(config, field.name)
        values = given if isinstance(given, tuple) else [given]
        for value in values:
            is_number = type(value) in (int, float)
            if is_number and not (value > 0 or value == field.default):
                raise ValueError(f"{field.name} must be positive, not {value}")
