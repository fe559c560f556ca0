"""Llama, Qwen2 and GraniteMoE: grouped-query attention."""

from dataclasses import dataclass
from typing import Literal

from splitserve.config import CacheDType
from splitserve.kernels.backend import Backend
from splitserve.kvcache.spec import CacheSpec, EntrySpec
from splitserve.models.config import Json, MatrixBytes, ModelConfig, Shapes


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    RENAMES = (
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
                "norm_topk_prob": True,  # which equals a softmax over the chosen experts alone
                "attention_multiplier": 1.0,
            }
        return implied | raw | {"num_nextn_predict_layers": 0}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")

    @property
    def rope_width(self) -> int:
        return self.head_dim

    @property
    def has_biases(self) -> bool:
        return self.model_type == "qwen2"

    def why_not_split(self, tp: int) -> str | None:
        groups = self.num_key_value_heads
        is_even = groups % tp == 0 or tp % groups == 0
        return None if is_even else f"tp={tp} cuts across the {groups} key-value heads"

    def attention_tensors(self, layer: int) -> Shapes:
        queries, keys = (
            n * self.head_dim for n in (self.num_attention_heads, self.num_key_value_heads)
        )
        shapes: Shapes = {"self_attn.o_proj.weight": (self.hidden_size, queries)}
        for name, rows in {"q": queries, "k": keys, "v": keys}.items():
            shapes[f"self_attn.{name}_proj.weight"] = rows, self.hidden_size
            if self.has_biases:
                shapes[f"self_attn.{name}_proj.bias"] = (rows,)
        return shapes

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        rows, queries = self._projected(tp), self.num_attention_heads // tp * self.head_dim
        biases = 4 * rows * self.has_biases
        return matrix(rows, self.hidden_size) + biases + matrix(self.hidden_size, queries)

    def attention_activations(self, tp: int, context: int) -> int:
        return 8 * self._projected(tp)

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        return backend.grouped_attention_scratch(self.num_attention_heads // tp, tokens)

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        size = 2 * self.num_key_value_heads * self.head_dim * self.plain_element_bytes(dtype)
        group = EntrySpec("heads", range(self.layer_count), dtype, size)
        return CacheSpec.of([group], block_size, self.layer_count)

    def _projected(self, tp: int) -> int:
        return (self.num_attention_heads // tp + 2 * self.num_key_value_heads) * self.head_dim
