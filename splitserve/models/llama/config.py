"""Llama, Qwen2 and GraniteMoE: grouped-query attention (GQA)."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from splitserve.config import CacheDType
from splitserve.kernels.backend import Backend
from splitserve.kernels.formats.fp8 import fp8_entry_bytes
from splitserve.kvcache.spec import CacheSpec, EntrySpec
from splitserve.models.config import (
    VECTOR_ELEMENT_BYTES,
    MatrixBytes,
    ModelConfig,
    Shapes,
    with_prefix,
)
from splitserve.models.config_fields import NO_MULTIPLIERS, NO_V4_FEATURES, Json

# This kind of cache entry holds a token's key and then its value, for one KV head.
KV_ENTRY = "heads"

# This bounds the copies of a token's queries, keys and values that exist at once.
_ACTIVATION_COPIES = 8

# This gate has none of the options of DeepSeek's.
PLAIN_GATE = {
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "n_shared_experts": 0,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "routed_scaling_factor": 1.0,
}
# Normalised weights equal Granite's softmax over the chosen experts alone.
_GRANITE_GATE = PLAIN_GATE | {"norm_topk_prob": True}
# These are transformers' defaults for Qwen2 and Qwen3.
QWEN_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    # Only GraniteMoE's tensors need renaming.
    RENAMES: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"\.input_linear\.weight", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight", ".experts.down_proj"),
        (r"\.router(\.layer)?\.", ".gate."),
        (r"\.block_sparse_moe\.", ".mlp."),
    )

    num_key_value_heads: int
    head_dim: int
    attention_multiplier: float | None = None
    use_sliding_window: Literal[False] = False

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        heads = raw["num_attention_heads"]
        implied = {"num_key_value_heads": heads, "head_dim": raw["hidden_size"] // heads}
        if raw["model_type"] == "granitemoe":
            implied |= {
                "n_routed_experts": raw["num_local_experts"],
                "moe_intermediate_size": raw["intermediate_size"],
            }
        if raw["model_type"] == "qwen2":
            check_no_layer_slides(raw)
            # Qwen2 has biases on its queries, keys and values, and no others, whatever these say.
            raw = raw | {"attention_bias": False, "mlp_bias": False}
        return implied | raw | {"num_nextn_predict_layers": 0, "use_sliding_window": False}

    @classmethod
    def fixed_fields(cls, model_type: str) -> Json:
        if model_type == "granitemoe":
            return NO_V4_FEATURES | _GRANITE_GATE
        dense: Json = {"attention_multiplier": None, "n_routed_experts": 0}
        return dense | NO_V4_FEATURES | NO_MULTIPLIERS

    @classmethod
    def absent_fields(cls, raw: Json) -> Json:
        if raw["model_type"] == "granitemoe":
            return {"num_experts_per_tok": 2, "attention_multiplier": 1.0}
        return dict(QWEN_WINDOW) if raw["model_type"] == "qwen2" else {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")

    @property
    def rope_width(self) -> int:
        return self.head_dim

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2"

    def why_not_split(self, tp: int) -> str | None:
        kv_heads = self.num_key_value_heads
        if kv_heads % tp == 0 or tp % kv_heads == 0:
            return None
        return f"tp={tp} cuts across the {kv_heads} key-value heads"

    def attention_tensors(self, layer: int) -> Shapes:
        q_rows = self.num_attention_heads * self.head_dim
        kv_rows = self.num_key_value_heads * self.head_dim
        shapes: Shapes = {"o_proj.weight": (self.hidden_size, q_rows)}
        for name, rows in {"q_proj": q_rows, "k_proj": kv_rows, "v_proj": kv_rows}.items():
            shapes[f"{name}.weight"] = (rows, self.hidden_size)
            if self.has_qkv_bias:
                shapes[f"{name}.bias"] = (rows,)
        return with_prefix("self_attn", shapes)

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        qkv_rows = self._qkv_rows(tp)
        q_rows = self.num_attention_heads // tp * self.head_dim
        total = matrix(qkv_rows, self.hidden_size) + matrix(self.hidden_size, q_rows)
        if self.has_qkv_bias:
            total += VECTOR_ELEMENT_BYTES * qkv_rows
        return total

    def attention_activations(self, tp: int, context: int) -> int:
        return _ACTIVATION_COPIES * self._qkv_rows(tp)

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        return backend.grouped_attention_scratch(self.num_attention_heads // tp, tokens)

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        if dtype == "fp8":
            entry_bytes = 2 * fp8_entry_bytes(self.head_dim, rope=0)
        else:
            entry_bytes = 2 * self.head_dim * self.unquantised_element_bytes(dtype)
        layers = range(self.layer_count)
        entry = EntrySpec(KV_ENTRY, layers, dtype, entry_bytes, heads=self.num_key_value_heads)
        return CacheSpec.of([entry], block_size, self.layer_count)

    def rotated_heads(self, tp: int) -> int:
        """The query heads of a rank, and the key heads that they read."""
        return self.num_attention_heads // tp + self._kv_heads(tp)

    def _kv_heads(self, tp: int) -> int:
        return max(1, self.num_key_value_heads // tp)

    def _qkv_rows(self, tp: int) -> int:
        return (self.rotated_heads(tp) + self._kv_heads(tp)) * self.head_dim


def check_no_layer_slides(raw: Json) -> None:
    if "layer_types" in raw:
        slides = "sliding_attention" in raw["layer_types"]
    else:
        has_window = bool(raw.get("use_sliding_window")) and "sliding_window" in raw
        slides = has_window and raw["max_window_layers"] < raw["num_hidden_layers"]
    if slides:
        raise ValueError(
            "it gives layers a sliding window, which is not supported. Without use_sliding_window "
            "and layer_types, the results are the same for up to sliding_window tokens"
        )
