"""Reads config.json, as published or as transformers writes it, into its family's class.

These classes declare tensors, caches and sizes, and need no torch. pydantic is imported only to
read a file, so that `make gpu-check` runs without it.
"""

from pathlib import Path

from splitserve.errors import UserError, describe_invalid
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config import Json, ModelConfig, rope_fields, without_nulls
from splitserve.models.deepseek_v3.config import DeepseekV3Config
from splitserve.models.deepseek_v4.config import DeepseekV4Config
from splitserve.models.deepseek_v32.config import DeepseekV32Config
from splitserve.models.llama.config import LlamaConfig
from splitserve.text.jsonfile import read_json_object

FAMILIES: dict[str, type[ModelConfig]] = {
    "deepseek_v2": DeepseekV3Config,
    "deepseek_v3": DeepseekV3Config,
    "kimi_k2": DeepseekV3Config,
    "deepseek_v32": DeepseekV32Config,
    "deepseek_v4": DeepseekV4Config,
    "llama": LlamaConfig,
    "qwen2": LlamaConfig,
    "granitemoe": LlamaConfig,
}


def read_config(path: Path) -> ModelConfig:
    import pydantic

    raw = without_nulls(read_json_object(path))
    if not (family := FAMILIES.get(str(raw.get("model_type")))):
        raise UserError(
            f"{path} has model_type {raw.get('model_type')!r}, which is not supported. "
            f"splitserve serves {', '.join(FAMILIES)}."
        )
    fields = {"dtype": raw.get("torch_dtype", "bfloat16")} | raw | _quantisation(raw, path)
    try:
        fields = family.fields_of(fields | {"rope_parameters": rope_fields(raw), "uses_mtp": False})
        return pydantic.TypeAdapter(family).validate_python(fields)
    except pydantic.ValidationError as error:
        raise UserError(f"{path} cannot be served: {describe_invalid(error.errors())}.") from None
    except (LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise UserError(
            f"{path} cannot be served: a field is missing or odd ({error!r})."
        ) from None


def _quantisation(raw: Json, path: Path) -> Json:
    if not (settings := raw.get("quantization_config")):
        return config_fields([])
    settings = {"fmt": "e4m3", "expert_dtype": raw.get("expert_dtype", "fp8")} | (
        settings if isinstance(settings, dict) else {}
    )
    wanted: Json = {
        "quant_method": ["fp8"],
        "fmt": ["e4m3"],
        "weight_block_size": [[FP8_BLOCK, FP8_BLOCK]],
        "expert_dtype": ["fp8", "fp4"],
    }
    for name, values in wanted.items():
        if (given := settings.get(name)) not in values:
            raise UserError(
                f"{path} describes weights quantised with {name} {given!r}, which is not "
                f"supported. Use unquantised weights, or FP8 in {FP8_BLOCK}-wide square blocks."
            )
    return config_fields(
        each for each in QUANTISED_FORMATS.values() if each.is_announced_by(settings)
    )
