"""DeepSeek-V2, V3, R1 and Kimi-K2: multi-head latent attention."""

import math
from dataclasses import dataclass

from splitserve.kernels.formats import EXPANDED_WINDOW, MOST_SPLITS, PLAIN_KEYS, fp8_entry_bytes
from splitserve.kvcache.spec import ELEMENT_BYTES, CacheDType, CacheGroup, CacheSpec
from splitserve.models.config import Json, MatrixBytes, ModelConfig, Shapes
from splitserve.planner.devices import Device

LATENT_NORM_EPS = 1e-6  # DeepSeek's code does not pass `rms_norm_eps` to the two latent norms

_SPLIT_PROGRAMS = 4 * 304  # of absorbed attention, on the card with the most processors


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

    def own_tensors(self, layer: int) -> Shapes:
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

    def own_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        hidden, latent, rank = self.hidden_size, self.kv_lora_rank, self.q_lora_rank
        heads, nope, value = self.num_attention_heads // tp, self.qk_nope_head_dim, self.v_head_dim
        queries = heads * self.qk_head_dim
        down = matrix((rank or queries) + latent + self.qk_rope_head_dim, hidden)
        q_up = matrix(queries, rank) + 4 * rank if rank else 0
        # The keys' projection is kept both ways round, for expanding and for absorbing.
        kv_up = matrix(nope, latent) + matrix(latent, nope) + matrix(value, latent)
        return down + q_up + 4 * latent + heads * kv_up + matrix(hidden, heads * value)

    def own_activations(self, tp: int, context: int) -> int:
        each_head = 2 * (self.qk_head_dim + self.kv_lora_rank + self.v_head_dim)
        shared = 2 * (self.q_lora_rank or 0) + self.kv_lora_rank + self.qk_rope_head_dim
        return shared + self.num_attention_heads // tp * each_head

    def attention_scratch(self, tp: int, tokens: int, device: Device, element_bytes: int) -> int:
        heads, head = self.num_attention_heads // tp, self.qk_head_dim
        latent, value = self.kv_lora_rank, self.v_head_dim
        if device.is_gpu:
            splits = min(tokens * heads * MOST_SPLITS, _SPLIT_PROGRAMS * min(heads, 64)) * latent
            window = EXPANDED_WINDOW * (2 * latent + heads * (head + value)) * element_bytes
            return window + 4 * (tokens * heads * (value + 1) + splits)
        one = 4 * ((tokens + PLAIN_KEYS) * (head + value) + PLAIN_KEYS * (latent + head))
        scores = super().attention_scratch(tp, tokens, device, element_bytes)
        return one * (device.threads if device.native_kernels else heads) + scores

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        size = (
            fp8_entry_bytes(latent, rope)
            if dtype == "fp8"
            else (latent + rope) * ELEMENT_BYTES[dtype]
        )
        group = CacheGroup("latent", range(self.layer_count), dtype, size)
        return CacheSpec((group,), block_size, self.layer_count, lookahead=int(self.uses_mtp))
