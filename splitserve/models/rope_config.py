"""The settings of rotary position embeddings (RoPE), and their several spellings in config.json."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from splitserve.models.config_fields import Json, check_signs, without_nulls


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """The fields have transformers' names, which are also part of the workers' signature."""

    rope_type: Literal["default", "yarn", "longrope", "llama3"] = "default"
    rope_theta: float = 10000.0
    factor: float
    original_max_position_embeddings: int
    attention_factor: float | None = None

    # YaRN uses these.
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    # longrope uses these.
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    # Llama 3 uses these.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        check_signs(self)

    def yarn_gain(self, mscale: float) -> float:
        """YaRN's correction to the size of attention scores, which its paper calls sqrt(1/t)."""
        if self.factor > 1:
            return 0.1 * mscale * math.log(self.factor) + 1
        return 1.0


def rope_fields(raw: Json) -> Any:
    """Collects the fields of a `RopeConfig` from wherever a config.json has them."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        # Validation will refuse this value, and name it.
        return given
    max_positions = raw.get("max_position_embeddings")
    top_level = {
        "rope_theta": raw.get("rope_theta"),
        "original_max_position_embeddings": raw.get(
            "original_max_position_embeddings", max_positions
        ),
    }
    fields = without_nulls(top_level) | without_nulls(given)
    fields.setdefault("rope_type", fields.get("type", "default"))
    original = fields.get("original_max_position_embeddings")
    if isinstance(max_positions, int) and isinstance(original, int) and original > 0:
        fields.setdefault("factor", max_positions / original)
    return fields
