"""DeepSeek-V2, V3, R1 and Kimi-K2: multi-head latent attention."""

import math
from dataclasses import dataclass

from splitserve.config import CacheDType
from splitserve.kernels.backend import Backend, MlaShape
from splitserve.kernels.formats.fp8 import fp8_entry_bytes
from splitserve.kvcache.spec import ELEMENT_BYTES, CacheSpec, EntrySpec
from splitserve.models.config import Json, MatrixBytes, ModelConfig, Shapes

LATENT_NORM_EPS = 1e-6  # DeepSeek's code does not pass `rms_norm_eps` to the two latent norms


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
        v3 = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}
        return raw if raw["model_type"] == "deepseek_v2" else v3 | raw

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
        hidden, heads, latent = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        shapes: Shapes = {
            "kv_a_proj_with_mqa": (latent + self.qk_rope_head_dim, hidden),
            "kv_a_layernorm": (latent,),
            "kv_b_proj": (heads * (self.qk_nope_head_dim + self.v_head_dim), latent),
            "o_proj": (hidden, heads * self.v_head_dim),
        }
        if rank := self.q_lora_rank:
            shapes |= {"q_a_proj": (rank, hidden), "q_a_layernorm": (rank,)}
        shapes["q_b_proj" if rank else "q_proj"] = heads * self.qk_head_dim, rank or hidden
        return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        hidden, latent, rank = self.hidden_size, self.kv_lora_rank, self.q_lora_rank
        heads, nope, value = self.num_attention_heads // tp, self.qk_nope_head_dim, self.v_head_dim
        queries = heads * self.qk_head_dim
        down = matrix((rank or queries) + latent + self.qk_rope_head_dim, hidden)
        q_up = matrix(queries, rank) + 4 * rank if rank else 0
        # The keys' projection is kept both ways round, for expanding and for absorbing.
        kv_up = matrix(nope, latent) + matrix(latent, nope) + matrix(value, latent)
        return down + q_up + 4 * latent + heads * kv_up + matrix(hidden, heads * value)

    def attention_activations(self, tp: int, context: int) -> int:
        each_head = 2 * (self.qk_head_dim + self.kv_lora_rank + self.v_head_dim)
        shared = 2 * (self.q_lora_rank or 0) + self.kv_lora_rank + self.qk_rope_head_dim
        return shared + self.num_attention_heads // tp * each_head

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        heads = self.num_attention_heads // tp
        shape = MlaShape(heads, self.qk_head_dim, self.v_head_dim, self.kv_lora_rank)
        return backend.mla_scratch(shape, tokens, element_bytes)

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        size = (
            fp8_entry_bytes(latent, rope)
            if dtype == "fp8"
            else (latent + rope) * ELEMENT_BYTES[dtype]
        )
        group = EntrySpec("latent", range(self.layer_count), dtype, size)
        return CacheSpec.of([group], block_size, self.layer_count, 1 if self.uses_mtp else 0)
