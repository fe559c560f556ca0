"""The list of model families, and the reading of config.json into a family's config class.

This module needs no torch. It imports pydantic only to read a file, so that `make gpu-check` runs
without it.
"""

from dataclasses import dataclass
from pathlib import Path

from splitserve.errors import UserError, describe_invalid
from splitserve.models.config import ModelConfig
from splitserve.models.config_fields import Json, without_nulls
from splitserve.models.deepseek_v3.config import DeepseekV3Config
from splitserve.models.deepseek_v4.config import DeepseekV4Config
from splitserve.models.deepseek_v32.config import DeepseekV32Config
from splitserve.models.llama.config import LlamaConfig
from splitserve.models.quantisation import quantisation_fields
from splitserve.models.rope_config import rope_fields
from splitserve.text.jsonfile import read_json_object


@dataclass(frozen=True)
class Family:
    # These are the values of `model_type` in config.json that the family serves.
    model_types: tuple[str, ...]
    # A config's class decides which model is built, so no two families may share one.
    config_class: type[ModelConfig]
    # The model's class is given as "module:name", because importing it imports torch.
    model_class: str


FAMILIES = (
    Family(
        model_types=("deepseek_v2", "deepseek_v3", "kimi_k2"),
        config_class=DeepseekV3Config,
        model_class="splitserve.models.deepseek_v3.model:DeepseekV3Model",
    ),
    Family(
        model_types=("deepseek_v32",),
        config_class=DeepseekV32Config,
        model_class="splitserve.models.deepseek_v32.model:DeepseekV32Model",
    ),
    Family(
        model_types=("deepseek_v4",),
        config_class=DeepseekV4Config,
        model_class="splitserve.models.deepseek_v4.model:DeepseekV4Model",
    ),
    Family(
        model_types=("llama", "qwen2", "granitemoe"),
        config_class=LlamaConfig,
        model_class="splitserve.models.llama.model:LlamaModel",
    ),
)

_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_BY_CONFIG_CLASS = {family.config_class: family for family in FAMILIES}
assert len(_BY_CONFIG_CLASS) == len(FAMILIES), "each family needs a config class of its own"


def family_of(config: ModelConfig) -> Family:
    return _BY_CONFIG_CLASS[type(config)]


def read_config(path: Path) -> ModelConfig:
    """Reads config.json, either as it was published or as transformers writes it."""
    import pydantic

    raw = without_nulls(read_json_object(path))
    config_class = _family_named_in(raw, path).config_class
    fields = {"dtype": raw.get("torch_dtype", "bfloat16")} | raw | quantisation_fields(raw, path)
    try:
        fields |= {"rope_parameters": rope_fields(raw), "uses_mtp": False}
        return pydantic.TypeAdapter(config_class).validate_python(config_class.fields_of(fields))
    except pydantic.ValidationError as error:
        raise UserError(f"{path} cannot be served: {describe_invalid(error.errors())}.") from None
    except (LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise UserError(
            f"{path} cannot be served: a field is missing or odd ({error!r})."
        ) from None


def _family_named_in(raw: Json, path: Path) -> Family:
    model_type = raw.get("model_type")
    family = _BY_MODEL_TYPE.get(str(model_type))
    if family is None:
        raise UserError(
            f"{path} has model_type {model_type!r}, which is not supported. "
            f"splitserve serves {', '.join(_BY_MODEL_TYPE)}."
        )
    return family
