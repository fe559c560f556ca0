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
from splitserve.models.glm5.config import Glm5Config
from splitserve.models.kimi_k25.config import KimiK25Config
from splitserve.models.llama.config import LlamaConfig
from splitserve.models.quantisation import quantisation_fields
from splitserve.models.qwen3.config import Qwen3Config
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
    Family(
        model_types=("qwen3", "qwen3_moe"),
        config_class=Qwen3Config,
        model_class="splitserve.models.qwen3.model:Qwen3Model",
    ),
    Family(
        model_types=("glm_moe_dsa",),
        config_class=Glm5Config,
        model_class="splitserve.models.glm5.model:Glm5Model",
    ),
    Family(
        model_types=("kimi_k25",),
        config_class=KimiK25Config,
        model_class="splitserve.models.kimi_k25.model:KimiK25Model",
    ),
)

# transformers applies these to any family. They have no effect with the values here.
_UNSUPPORTED_FIELDS = {
    "is_causal": True,
    "per_layer_config": {},
    "configuration_files": [],
    "transformers_weights": "model.safetensors",
}
_REMEDY = "If it was edited, correct it. Otherwise this variant of the family is not supported."

_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_BY_CONFIG_CLASS = {family.config_class: family for family in FAMILIES}
assert len(_BY_CONFIG_CLASS) == len(FAMILIES), "each family needs a config class of its own"


def family_of(config: ModelConfig) -> Family:
    return _BY_CONFIG_CLASS[type(config)]


def read_config(path: Path) -> ModelConfig:
    """Reads config.json, either as it was published or as transformers writes it."""
    import pydantic

    given = read_json_object(path)
    config_class = _family_named_in(given, path).config_class
    try:
        given = config_class.text_fields(given)
        # A field that is null is turned off, whereas one that is absent takes its default.
        raw = without_nulls(config_class.absent_fields(given) | given)
        _check_fixed_fields(raw, config_class, path)
        fixed = config_class.fixed_fields(raw["model_type"])
        fields = {"dtype": raw.get("torch_dtype", "bfloat16")} | fixed | raw
        fields |= quantisation_fields(raw, path)
        fields |= {"rope_parameters": rope_fields(raw), "uses_mtp": False}
        return pydantic.TypeAdapter(config_class).validate_python(config_class.fields_of(fields))
    except pydantic.ValidationError as error:
        cause = f"{describe_invalid(error.errors())}. {_REMEDY}"
    except ValueError as error:
        cause = f"{error}."
    except KeyError as error:
        cause = f"it lacks {error}. {_REMEDY}"
    except (LookupError, TypeError, ArithmeticError, AttributeError) as error:
        cause = _quoted_number(given) or f"a field is odd ({error!r}). {_REMEDY}"
    raise UserError(f"{path} cannot be served: {cause}")


def _quoted_number(fields: Json) -> str | None:
    for name, value in fields.items():
        if isinstance(value, str) and value.isdecimal():
            return f'{name} is the text "{value}". Write numbers without quotes.'
    return None


def _check_fixed_fields(raw: Json, config_class: type[ModelConfig], path: Path) -> None:
    for name, value in _UNSUPPORTED_FIELDS.items():
        if raw.get(name, value) != value:
            raise UserError(
                f"{path} sets {name}, which is not supported. "
                "If the model is right without it, remove it."
            )
    model_type = raw["model_type"]
    rope = raw.get("rope_scaling") or raw.get("rope_parameters")
    # transformers writes some fields, such as partial_rotary_factor, among RoPE's settings.
    fields = raw | without_nulls(rope) if isinstance(rope, dict) else raw
    for name, value in config_class.fixed_fields(model_type).items():
        if fields.get(name, value) != value:
            raise UserError(
                f"{path} sets {name} to {fields[name]!r}, which a {model_type} model does not "
                "support. Remove it to get the model that transformers builds by default."
            )


def _family_named_in(raw: Json, path: Path) -> Family:
    model_type = raw.get("model_type")
    family = _BY_MODEL_TYPE.get(str(model_type))
    if family is None:
        raise UserError(
            f"{path} has model_type {model_type!r}, which is not supported. "
            f"splitserve serves {', '.join(_BY_MODEL_TYPE)}."
        )
    return family
