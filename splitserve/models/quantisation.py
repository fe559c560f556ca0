"""Reads which weight formats a config.json announces, and refuses any that splitserve lacks."""

from pathlib import Path
from typing import NoReturn

from splitserve.errors import UserError
from splitserve.kernels.formats.fp8 import FP8_BLOCK, FP8_FORMAT
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config_fields import Json


def quantisation_fields(raw: Json, path: Path) -> Json:
    """The `weight_format` and `expert_format` of the model that `raw` describes."""
    given = raw.get("quantization_config")
    if not given:
        return config_fields([])
    settings = given if isinstance(given, dict) else {}
    if "expert_dtype" in raw:
        settings = {"expert_dtype": raw["expert_dtype"]} | settings

    announced = [each for each in QUANTISED_FORMATS.values() if each.is_announced_by(settings)]
    if all(each.is_for_experts_only for each in announced):
        _refuse("quant_method", settings, path)
    if FP8_FORMAT in announced:
        _check_fp8_variant(settings, path)
    if "expert_dtype" in settings and str(settings["expert_dtype"]) not in QUANTISED_FORMATS:
        _refuse("expert_dtype", settings, path)
    return config_fields(announced)


def _check_fp8_variant(settings: Json, path: Path) -> None:
    """Other encodings and block sizes are published under the same `quant_method`."""
    if settings.get("fmt", "e4m3") != "e4m3":
        _refuse("fmt", settings, path)
    if settings.get("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        _refuse("weight_block_size", settings, path)


def _refuse(name: str, settings: Json, path: Path) -> NoReturn:
    raise UserError(
        f"{path} describes weights quantised with {name} {settings.get(name)!r}, which is not "
        f"supported. Use unquantised weights, or FP8 in {FP8_BLOCK}-wide square blocks."
    )
