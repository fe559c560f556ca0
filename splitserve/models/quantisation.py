"""Reads which weight formats a config.json announces, and refuses any that splitserve lacks."""

from pathlib import Path
from typing import NoReturn

from splitserve.config import Quantisation
from splitserve.errors import UserError
from splitserve.kernels.formats.fp8 import FP8_BLOCK, FP8_FORMAT
from splitserve.kernels.formats.integer import INT4_FORMAT, INT_GROUP
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config import ModelConfig
from splitserve.models.config_fields import Json
from splitserve.text.jsonfile import read_optional_object

# NVIDIA's Model Optimizer may describe its work only in this file, beside config.json.
MODELOPT_CONFIG = "hf_quant_config.json"

# The Model Optimizer names its formats, such as NVFP4, in these settings. The most exact is first.
_MODELOPT_SETTINGS = ("moe_quant_algo", "quant_algo")
# MLX and early compressed-tensors describe their formats in these fields of config.json.
_OTHER_TOOLS_FIELDS = ("quantization", "compression_config")
_INT4_SCHEME = {
    "type": "int",
    "num_bits": 4,
    "symmetric": True,
    "strategy": "group",
    "group_size": INT_GROUP,
}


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
    if INT4_FORMAT in announced:
        _check_int4_variant(settings, path)
    elif all(each.is_for_experts_only for each in announced):
        _refuse(_described(settings, "quant_method", "format"), path)
    if FP8_FORMAT in announced:
        _check_fp8_variant(settings, path)
    if "expert_dtype" in settings and str(settings["expert_dtype"]) not in QUANTISED_FORMATS:
        _refuse(_described(settings, "expert_dtype"), path)
    return config_fields(announced)


def check_can_quantise(config: ModelConfig, asked: Quantisation | None) -> None:
    stored = config.weight_format or config.expert_format
    if asked and stored:
        raise UserError(
            f"--quantization {asked} needs unquantised weights, and this checkpoint is already in "
            f"{stored.upper()}. Leave the flag out, or serve the model's 16-bit checkpoint."
        )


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


def _check_int4_variant(settings: Json, path: Path) -> None:
    """compressed-tensors packs other widths and groups in the same way, and any matrix."""
    for group in settings["config_groups"].values():
        for name, value in _INT4_SCHEME.items():
            if group["weights"].get(name, value) != value:
                _refuse(f"compressed-tensors and {_described(group['weights'], name)}", path)
        if group.get("input_activations"):
            _refuse("compressed-tensors and its input_activations", path)
    if not any("self_attn" in name for name in settings.get("ignore") or []):
        _refuse("compressed-tensors in more than its experts", path)


def _described(settings: Json, name: str, detail: str | None = None) -> str:
    text = f"{name} {settings.get(name)!r}"
    return f"{text} and {detail} {settings[detail]!r}" if detail in settings else text


def _refuse(cause: str, path: Path) -> NoReturn:
    raise UserError(
        f"{path} describes weights quantised with {cause}, which is not "
        f"supported. Use unquantised weights, which --quantization can round to int8 or int4, or "
        f"FP8 in {FP8_BLOCK}-wide square blocks."
    )
