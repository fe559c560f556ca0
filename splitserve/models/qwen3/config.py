"""Qwen3 and Qwen3-MoE: Llama's attention, with a norm on each head's query and key."""

from dataclasses import dataclass
from typing import Literal

from splitserve.models.config import VECTOR_ELEMENT_BYTES, MatrixBytes, Shapes, with_prefix
from splitserve.models.config_fields import NO_MULTIPLIERS, NO_V4_FEATURES, Json
from splitserve.models.llama.config import (
    PLAIN_GATE,
    QWEN_WINDOW,
    LlamaConfig,
    check_no_layer_slides,
)

_MOE = "qwen3_moe"
# These are transformers' defaults.
_DENSE_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32}
_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(LlamaConfig):
    RENAMES = ()

    # This gives each layer's feed-forward part. It is empty in a model with no experts.
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        if raw["model_type"] != _MOE:
            check_no_layer_slides(raw)
            return super().fields_of(raw) | {"mlp_layer_types": ()}
        # Qwen3-MoE gives its window, if it uses one, to every layer.
        without_types = {name: value for name, value in raw.items() if name != "layer_types"}
        check_no_layer_slides(without_types | {"max_window_layers": 0})
        experts = {
            "n_routed_experts": raw.get("num_local_experts") or raw["num_experts"],
            "mlp_layer_types": _mlp_layer_types(raw),
        }
        return super().fields_of(raw) | experts

    @classmethod
    def fixed_fields(cls, model_type: str) -> Json:
        fixed: Json = {"attention_multiplier": None} | NO_V4_FEATURES | NO_MULTIPLIERS
        return fixed | (PLAIN_GATE if model_type == _MOE else {"n_routed_experts": 0})

    @classmethod
    def absent_fields(cls, raw: Json) -> Json:
        return QWEN_WINDOW | (_MOE_DEFAULTS if raw["model_type"] == _MOE else _DENSE_DEFAULTS)

    def has_experts(self, layer: int) -> bool:
        return super().has_experts(layer) and self.mlp_layer_types[layer] == "sparse"

    def attention_tensors(self, layer: int) -> Shapes:
        norms: Shapes = {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        return super().attention_tensors(layer) | with_prefix("self_attn", norms)

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        # Each query and key head has a copy of its norm's weight, and one more is all ones.
        copies = self.rotated_heads(tp) + 1
        norms = VECTOR_ELEMENT_BYTES * copies * self.head_dim
        return super().attention_bytes(layer, tp, matrix) + norms


def _mlp_layer_types(raw: Json) -> list[str]:
    step = raw.get("decoder_sparse_step", 1)
    dense_layers = raw.get("mlp_only_layers", [])
    return [
        "dense" if layer in dense_layers or (layer + 1) % step else "sparse"
        for layer in range(int(raw["num_hidden_layers"]))
    ]
