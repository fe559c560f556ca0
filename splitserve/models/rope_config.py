"""The settings of rotary position embeddings (RoPE), and their several spellings in config.json."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from splitserve.models.config_fields import Json, check_signs, without_nulls

_ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """The fields have transformers' names, which are also part of the workers' signature."""

    rope_type: Literal["default", "linear", "yarn", "longrope", "llama3"] = "default"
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

    @property
    def stretched_positions(self) -> int:
        """The positions that linear or YaRN scaling fits into the trained length, or else 0."""
        stretch = self.factor if self.rope_type in ("linear", "yarn") else 0
        return int(stretch * self.original_max_position_embeddings)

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
    implied = {"rope_theta": raw.get("rope_theta"), _ORIGINAL_LENGTH: max_positions}
    # transformers lets the top level overrule the scaling's own original length.
    overruling = {_ORIGINAL_LENGTH: raw.get(_ORIGINAL_LENGTH)}
    fields = without_nulls(implied) | without_nulls(given) | without_nulls(overruling)
    fields.setdefault("rope_type", fields.get("type", "default"))
    if fields["rope_type"] == "dynamic":
        raise ValueError(
            "its RoPE scaling is 'dynamic', whose angles change as a sequence grows, so cached "
            "keys could not be shared. Without the scaling, the results are the same up to "
            "max_position_embeddings; beyond that, use 'yarn'"
        )
    original = fields.get(_ORIGINAL_LENGTH)
    if fields["rope_type"] in ("linear", "llama3"):
        # The factor of these types does not follow from the lengths, so it must be given.
        return fields
    if (
        isinstance(max_positions, int | float)
        and isinstance(original, int | float)
        and original > 0
    ):
        fields.setdefault("factor", max_positions / original)
    return fields


def overruled_rope_settings(raw: Json) -> Iterator[tuple[str, str]]:
    """Each setting that loses to another spelling of itself, with the value that is used."""
    used = {"rope_theta": RopeConfig.rope_theta} | rope_fields(raw)
    top_level = {"rope_theta": raw.get("rope_theta")}
    places = {
        "": top_level,
        "rope_parameters.": raw.get("rope_parameters"),
        "rope_scaling.": raw.get("rope_scaling"),
    }
    for prefix, settings in places.items():
        if not isinstance(settings, dict):
            continue
        for spelling in ("rope_theta", "rope_type", "type", _ORIGINAL_LENGTH):
            name = "rope_type" if spelling == "type" else spelling
            if settings.get(spelling) not in (None, "default", used[name]):
                yield f"{prefix}{spelling} {settings[spelling]}", str(used[name])
        if settings.get("factor") not in (None, 1) and used["rope_type"] == "default":
            yield f"{prefix}factor {settings['factor']}", "the rope_type default"
