"""DeepSeek-V4: attention on a window and on compressed entries, between hyper-connections."""

import math
from dataclasses import dataclass

from splitserve.config import CacheDType
from splitserve.kernels.backend import Backend
from splitserve.kvcache.spec import FULL, WINDOW, CacheGroup, CacheSpec, EntrySpec
from splitserve.models.config import Json, MatrixBytes, ModelConfig, RopeConfig, Shapes, rope_fields
from splitserve.models.deepseek_v32.config import NUMBERS_PER_SLOT

_INDEXED, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_MODULES = {
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "embed": "embed_tokens",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "q_norm": "q_a_norm",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "ape": "position_bias",
    "attn_sink": "sinks",
}


@dataclass(frozen=True, kw_only=True)
class DeepseekV4Config(ModelConfig):
    RENAMES = (
        (r"(\.w\w+|_proj)\.scale$", r"\1.weight_scale_inv"),
        *((rf"\b{published}\b", ours) for published, ours in _MODULES.items()),
        (r"hc_(attn|ffn)_", r"\1_hc."),
        (r"hc_head_", "hc_head.hc_"),
        (r"\.(compressor\.)?indexer\.(compressor\.)?(scorer\.)?", ".indexer."),
        (r"(self_attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
        (r"\.gate\.bias", ".gate.e_score_correction_bias"),
        (r"^(model\.)?head\.", "lm_head."),
        (r"^(?!model\.|lm_head\.)", "model."),
    )

    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    compress_rope: RopeConfig  # for layers that compress
    layer_types: tuple[str, ...]
    indexed_ratio: int = 4
    heavy_ratio: int = 128
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        rope, count = raw["rope_parameters"], raw["num_hidden_layers"]
        main = rope.get("main", {"rope_theta": raw.get("rope_theta")})
        compress = rope.get("compress") or rope | {"rope_theta": raw["compress_rope_theta"]}
        names = {0: "sliding_attention", 4: _INDEXED, 128: _HEAVY}
        rates, hashed = raw.get("compress_rates", {}), raw.get("mlp_layer_types", [])
        return (
            raw
            | {
                "intermediate_size": raw["moe_intermediate_size"],
                "topk_method": "noaux_tc",
                "norm_topk_prob": True,
                "num_hash_layers": hashed.count("hash_moe") if hashed else raw["num_hash_layers"],
                "num_nextn_predict_layers": 0,  # its form of that layer is not supported
                "qk_rope_head_dim": raw.get("qk_rope_head_dim")
                or int(raw["head_dim"] * raw["partial_rotary_factor"]),
                "rope_parameters": rope_fields(raw | {"rope_scaling": main}),
                "compress_rope": {"attention_factor": 1}
                | rope_fields(raw | {"rope_scaling": compress}),
                "layer_types": raw.get("layer_types")
                or [names[n] for n in raw["compress_ratios"][:count]],
                "indexed_ratio": rates.get(_INDEXED, 4),
                "heavy_ratio": rates.get(_HEAVY, 128),
            }
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        known = [kind in ("sliding_attention", _INDEXED, _HEAVY) for kind in self.layer_types]
        if known != [True] * self.num_hidden_layers:
            raise ValueError("layer_types or compress_ratios must give a known kind for each layer")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")

    @property
    def rope_width(self) -> int:
        return self.qk_rope_head_dim

    @property
    def residual_width(self) -> int:
        return self.hc_mult * self.hidden_size

    @property
    def reach(self) -> int:
        """The most tokens, up to its own, whose uncompressed entries a token reads."""
        pooled = (self.ratio(i) * self.spans(i) for i in range(self.num_hidden_layers))
        return max(self.sliding_window, *pooled)

    def ratio(self, layer: int) -> int:
        """0 for a layer that has only its window."""
        ratios = {_INDEXED: self.indexed_ratio, _HEAVY: self.heavy_ratio}
        return ratios.get(self.layer_types[layer], 0)

    def spans(self, layer: int) -> int:
        """An indexed layer's entries also pool the group before their own."""
        return 1 + (self.layer_types[layer] == _INDEXED)

    def compressors(self, layer: int) -> dict[str, int]:
        """Their names and the widths of their entries."""
        main = {"compressor": self.head_dim} if self.ratio(layer) else {}
        return main | ({"indexer": self.index_head_dim} if self.spans(layer) == 2 else {})

    def layer_kind(self, layer: int) -> object:
        return self.layer_types[layer], layer < self.num_hash_layers

    def why_not_split(self, tp: int) -> str | None:
        return (
            f"tp={tp} does not divide the {self.o_groups} output groups"
            if self.o_groups % tp
            else None
        )

    def head_tensors(self) -> Shapes:
        shapes = {"fn": (self.hc_mult, self.residual_width), "base": (self.hc_mult,), "scale": (1,)}
        return {f"model.hc_head.hc_{name}": shape for name, shape in shapes.items()}

    def attention_tensors(self, layer: int) -> Shapes:
        hidden, heads, width = self.hidden_size, self.num_attention_heads, self.head_dim
        rank, mixes = self.q_lora_rank, (2 + self.hc_mult) * self.hc_mult
        attention: Shapes = {
            "q_a_proj.weight": (rank, hidden),
            "q_a_norm.weight": (rank,),
            "q_b_proj.weight": (heads * width, rank),
            "kv_proj.weight": (width, hidden),
            "kv_norm.weight": (width,),
            "o_a_proj.weight": (self.o_groups * self.o_lora_rank, heads * width // self.o_groups),
            "o_b_proj.weight": (hidden, self.o_groups * self.o_lora_rank),
            "sinks": (heads,),
        }
        for name, entry in self.compressors(layer).items():
            raw = self.spans(layer) * entry
            attention |= {
                f"{name}.kv_proj.weight": (raw, hidden),
                f"{name}.gate_proj.weight": (raw, hidden),
                f"{name}.position_bias": (self.ratio(layer), raw),
                f"{name}.kv_norm.weight": (entry,),
            }
            if name == "indexer":
                attention["indexer.q_b_proj.weight"] = self.index_n_heads * entry, rank
                attention["indexer.weights_proj.weight"] = self.index_n_heads, hidden
        mixer = {"fn": (mixes, self.residual_width), "base": (mixes,), "scale": (3,)}
        return {f"self_attn.{name}": shape for name, shape in attention.items()} | {
            f"{site}_hc.{name}": shape for site in ("attn", "ffn") for name, shape in mixer.items()
        }

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        hidden, width, rank = self.hidden_size, self.head_dim, self.q_lora_rank
        heads, groups, shapes = (
            self.num_attention_heads // tp,
            self.o_groups // tp,
            self.attention_tensors(layer),
        )
        total = 4 * sum(math.prod(shape) for name, shape in shapes.items() if "_proj" not in name)
        total += matrix(rank + width, hidden) + matrix(heads * width, rank)
        total += groups * matrix(self.o_lora_rank, heads * width // groups)
        total += matrix(hidden, groups * self.o_lora_rank)
        for name, entry in self.compressors(layer).items():
            total += matrix(2 * self.spans(layer) * entry, hidden, quantised=False)
            if name == "indexer":
                total += matrix(self.index_n_heads * entry, rank)
                total += matrix(self.index_n_heads, hidden, quantised=False)
        return total

    def attention_activations(self, tp: int, context: int) -> int:
        slots = self.reach + self.index_topk + context // self.heavy_ratio
        heads = (
            self.num_attention_heads // tp * self.head_dim
            + self.index_n_heads * self.index_head_dim
        )
        return 8 * (heads + self.residual_width) + NUMBERS_PER_SLOT * slots

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        return backend.selection_scratch()

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        """A compressor's raw inputs are kept as the window is, so no state is ever copied."""
        size, count = self.plain_element_bytes(dtype), self.num_hidden_layers
        kept, recent = [], [EntrySpec("window", range(count), dtype, self.head_dim * size)]
        for layer in range(count):
            for name, entry in self.compressors(layer).items():
                raw = 2 * self.spans(layer) * entry
                kept.append(EntrySpec(name, [layer], dtype, entry * size, self.ratio(layer)))
                recent.append(EntrySpec(f"raw {name}", [layer], dtype, raw * size))
        full = CacheGroup(FULL, tuple(kept), block_size, count)
        window = CacheGroup(WINDOW, tuple(recent), block_size, count, sliding_window=self.reach)
        return CacheSpec(full, sliding=(window,))
