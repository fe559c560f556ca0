"""DeepSeek-V2, V3, R1 and Kimi-K2: multi-head latent attention (MLA)."""

import math
from dataclasses import dataclass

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
from splitserve.models.config_fields import Json

# This kind of cache entry holds a token's latent and the RoPE key that all heads share.
LATENT_ENTRY = "latent"

# DeepSeek's code does not pass `rms_norm_eps` to the two latent norms, so they keep this default.
LATENT_NORM_EPS = 1e-6

_V3_GATE_DEFAULTS = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}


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
        if raw["model_type"] == "deepseek_v2":
            return raw
        return _V3_GATE_DEFAULTS | raw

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
        key_up = matrix(self.qk_nope_head_dim, latent) + matrix(latent, self.qk_nope_head_dim)
        value_up = matrix(self.v_head_dim, latent)
        total += heads * (key_up + value_up)
        return total + matrix(self.hidden_size, heads * self.v_head_dim)

    def attention_activations(self, tp: int, context: int) -> int:
        each_head = 2 * (self.qk_head_dim + self.kv_lora_rank + self.v_head_dim)
        shared = 2 * (self.q_lora_rank or 0) + self.kv_lora_rank + self.qk_rope_head_dim
        return shared + self.num_attention_heads // tp * each_head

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
