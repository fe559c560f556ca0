"""Kimi-K2.5, whose text model is Kimi-K2. Its vision encoder is not read."""

from dataclasses import dataclass

from splitserve.models.config_fields import Json
from splitserve.models.deepseek_v3.config import DeepseekV3Config

_TEXT_MODEL_TYPES = ("kimi_k2", "deepseek_v3")


@dataclass(frozen=True, kw_only=True)
class KimiK25Config(DeepseekV3Config):
    # Moonshot's files have the first form. transformers saves the other two.
    RENAMES = (
        (r"^language_model\.", ""),
        (r"^model\.blocks\.", "model.layers."),
        (r"^model\.language_model\.", "model."),
    )

    @classmethod
    def text_fields(cls, given: Json) -> Json:
        text: Json = given["text_config"]
        if text.get("model_type", "deepseek_v3") not in _TEXT_MODEL_TYPES:
            raise ValueError(f"its text model is a {text['model_type']}, and not a kimi_k2")
        # transformers takes these from the outer config, and ties the head by default.
        outer = {
            "model_type": given["model_type"],
            "tie_word_embeddings": given.get("tie_word_embeddings", True),
            "quantization_config": given.get("quantization_config")
            or text.get("quantization_config"),
        }
        return text | outer
