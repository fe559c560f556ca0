"""DeepSeek-V2, V3, R1 and Kimi-K2: multi-head latent attention (MLA)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from splitserve.config import CacheDType
from splitserve.kernels.backend import Backend, MlaShape
from splitserve.kernels.formats.fp8 import fp8_entry_bytes
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kvcache.spec import CacheSpec, EntrySpec
from splitserve.models.config import (
    VECTOR_ELEMENT_BYTES,
    MatrixBytes,
    ModelConfig,
    Shapes,
    with_prefix,
)
from splitserve.models.config_fields import NO_MULTIPLIERS, NO_V4_FEATURES, Json
from splitserve.models.precision import Precision

# This kind of cache entry holds a token's latent and the RoPE key that all heads share.
LATENT_ENTRY = "latent"

# DeepSeek's code does not pass `rms_norm_eps` to the two latent norms, so they keep this default.
LATENT_NORM_EPS = 1e-6

_V2 = "deepseek_v2"
_V3_GATE = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_Q_LORA_RANK = 1536
# These are transformers' defaults for the MoE layers.
_V2_MOE_DEFAULTS = {"n_routed_experts": 64, "n_shared_experts": 2, "first_k_dense_replace": 0}
_V3_MOE_DEFAULTS = {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(ModelConfig):
    q_lora_rank: int | None = None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool = True

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        # The field is missing here only if it was null, which transformers takes for false.
        return {"rope_interleave": False} | raw

    @classmethod
    def fixed_fields(cls, model_type: str) -> Json:
        fixed: Json = NO_MULTIPLIERS | NO_V4_FEATURES
        if model_type == _V2:
            return fixed | {"scoring_func": "softmax", "rope_interleave": True}
        return fixed | _V3_GATE

    @classmethod
    def absent_fields(cls, raw: Json) -> Json:
        is_v2 = raw["model_type"] == _V2
        absent: Json = {
            "q_lora_rank": _Q_LORA_RANK,
            "norm_topk_prob": not is_v2,
            "rope_interleave": True,
        }
        # A model with only dense layers, such as the demo, has no use for the others.
        if (raw.get("first_k_dense_replace") or 0) >= raw["num_hidden_layers"]:
            return absent
        return absent | (_V2_MOE_DEFAULTS if is_v2 else _V3_MOE_DEFAULTS)

    def remarks_on(self, raw: Json) -> Iterator[str]:
        yield from super().remarks_on(raw)
        if self.expert_layers and self.model_type == _V2 and self.norm_topk_prob:
            yield "Applying norm_topk_prob as DeepSeek's V2 code does. transformers ignores it."

    @property
    def rope_width(self) -> int:
        return self.qk_rope_head_dim

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def softmax_scale(self) -> float:
        rope = self.rope_parameters
        gain = 1.0 if rope.rope_type == "default" else rope.yarn_gain(rope.mscale_all_dim)
        return gain * gain / math.sqrt(self.qk_head_dim)

    def attention_tensors(self, layer: int) -> Shapes:
        hidden = self.hidden_size
        heads = self.num_attention_heads
        latent = self.kv_lora_rank
        shapes: Shapes = {
            "kv_a_proj_with_mqa.weight": (latent + self.qk_rope_head_dim, hidden),
            "kv_a_layernorm.weight": (latent,),
            "kv_b_proj.weight": (heads * (self.qk_nope_head_dim + self.v_head_dim), latent),
            "o_proj.weight": (hidden, heads * self.v_head_dim),
        }
        if self.q_lora_rank:
            shapes["q_a_proj.weight"] = (self.q_lora_rank, hidden)
            shapes["q_a_layernorm.weight"] = (self.q_lora_rank,)
            shapes["q_b_proj.weight"] = (heads * self.qk_head_dim, self.q_lora_rank)
        else:
            shapes["q_proj.weight"] = (heads * self.qk_head_dim, hidden)
        return with_prefix("self_attn", shapes)

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        heads = self.num_attention_heads // tp
        latent = self.kv_lora_rank
        q_rows = heads * self.qk_head_dim
        input_rows = (self.q_lora_rank or q_rows) + latent + self.qk_rope_head_dim
        total = matrix(input_rows, self.hidden_size) + VECTOR_ELEMENT_BYTES * latent
        if self.q_lora_rank:
            total += matrix(q_rows, self.q_lora_rank) + VECTOR_ELEMENT_BYTES * self.q_lora_rank
        # The keys' projection is kept both ways round, for expanding and for absorbing.
        latent_matrix = partial(matrix, precision=Precision.LATENT)
        key_up = latent_matrix(self.qk_nope_head_dim, latent)
        key_absorb = latent_matrix(latent, self.qk_nope_head_dim)
        value_up = latent_matrix(self.v_head_dim, latent)
        total += heads * (key_up + key_absorb + value_up)
        return total + matrix(self.hidden_size, heads * self.v_head_dim)

    def attention_activations(self, tp: int, context: int) -> int:
        each_head = 2 * (self.qk_head_dim + self.kv_lora_rank + self.v_head_dim)
        shared = 2 * (self.q_lora_rank or 0) + self.kv_lora_rank + self.qk_rope_head_dim
        return shared + self.num_attention_heads // tp * each_head

    def expanded_products(self) -> tuple[int, int]:
        each_key = self.kv_lora_rank * (self.qk_nope_head_dim + self.v_head_dim)
        return each_key, self.qk_head_dim + self.v_head_dim

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        heads = self.num_attention_heads // tp
        shape = MlaShape(heads, self.qk_head_dim, self.v_head_dim, self.kv_lora_rank)
        return backend.mla_scratch(shape, tokens, element_bytes)

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        if dtype == "fp8":
            entry_bytes = fp8_entry_bytes(self.kv_lora_rank, self.qk_rope_head_dim)
        else:
            entry_bytes = (self.kv_lora_rank + self.qk_rope_head_dim) * PLAIN_FORMATS[
                dtype
            ].element_bytes
        entry = EntrySpec(LATENT_ENTRY, range(self.layer_count), dtype, entry_bytes)
        # The MTP layer's entry for a token depends on the token after it.
        hash_lookahead = 1 if self.uses_mtp else 0
        return CacheSpec.of([entry], block_size, self.layer_count, hash_lookahead)
