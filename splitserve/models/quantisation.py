"""Reads which weight formats a config.json announces, and refuses any that splitserve lacks."""

from pathlib import Path
from typing import NoReturn

from splitserve.errors import UserError
from splitserve.kernels.formats.fp8 import FP8_BLOCK, FP8_FORMAT
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config_fields import Json
from splitserve.text.jsonfile import read_optional_object

# NVIDIA's Model Optimizer may describe its work only in this file, beside config.json.
MODELOPT_CONFIG = "hf_quant_config.json"

# The Model Optimizer names its formats, such as NVFP4, in these settings. The most exact is first.
_MODELOPT_SETTINGS = ("moe_quant_algo", "quant_algo")
# MLX and early compressed-tensors describe their formats in these fields of config.json.
_OTHER_TOOLS_FIELDS = ("quantization", "compression_config")


def quantisation_fields(raw: Json, path: Path) -> Json:
    """The `weight_format` and `expert_format` of the model that `raw` describes."""
    _check_no_modelopt_file(path.with_name(MODELOPT_CONFIG))
    for name in _OTHER_TOOLS_FIELDS:
        if raw.get(name):
            _refuse(f"the settings in its field {name}", path)
    given = raw.get("quantization_config")
    if not given:
        return config_fields([])
    settings = given if isinstance(given, dict) else {}
    if "expert_dtype" in raw:
        settings = {"expert_dtype": raw["expert_dtype"]} | settings
    _check_not_modelopt(settings, path)

    announced = [each for each in QUANTISED_FORMATS.values() if each.is_announced_by(settings)]
    if all(each.is_for_experts_only for each in announced):
        _refuse(_described(settings, "quant_method", "format"), path)
    if FP8_FORMAT in announced:
        _check_fp8_variant(settings, path)
    if "expert_dtype" in settings and str(settings["expert_dtype"]) not in QUANTISED_FORMATS:
        _refuse(_described(settings, "expert_dtype"), path)
    return config_fields(announced)


def _check_no_modelopt_file(path: Path) -> None:
    settings = read_optional_object(path).get("quantization")
    if isinstance(settings, dict):
        _check_not_modelopt(settings, path)


def _check_not_modelopt(settings: Json, path: Path) -> None:
    for name in _MODELOPT_SETTINGS:
        if settings.get(name):
            _refuse(_described(settings, name), path)


def _check_fp8_variant(settings: Json, path: Path) -> None:
    """Other encodings, block sizes and schemes are published under the same `quant_method`."""
    if settings.get("fmt", "e4m3") != "e4m3":
        _refuse(_described(settings, "fmt"), path)
    if settings.get("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        _refuse(_described(settings, "weight_block_size"), path)
    if settings.get("activation_scheme", "dynamic") != "dynamic":
        _refuse(_described(settings, "activation_scheme"), path)


def _described(settings: Json, name: str, detail: str | None = None) -> str:
    text = f"{name} {settings.get(name)!r}"
    return f"{text} and {detail} {settings[detail]!r}" if detail in settings else text


def _refuse(cause: str, path: Path) -> NoReturn:
    raise UserError(
        f"{path} describes weights quantised with {cause}, which is not "
        f"supported. Use unquantised weights, or FP8 in {FP8_BLOCK}-wide square blocks."
    )
