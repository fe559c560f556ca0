"""DeepSeek-V4's tensors, cache entries and memory. The package's docstring describes the model."""

import math
from dataclasses import dataclass

from splitserve.config import CacheDType
from splitserve.kernels.backend import Backend
from splitserve.kvcache.spec import FULL, WINDOW, CacheGroup, CacheSpec, EntrySpec
from splitserve.models.config import (
    VECTOR_ELEMENT_BYTES,
    MatrixBytes,
    ModelConfig,
    Shapes,
    with_prefix,
)
from splitserve.models.config_fields import NO_MULTIPLIERS, Json, count_leading
from splitserve.models.deepseek_v32.config import ACTIVATIONS_PER_SLOT
from splitserve.models.precision import Precision
from splitserve.models.rope_config import RopeConfig, rope_fields

# This kind of cache entry holds one token's uncompressed vector, within the sliding window.
WINDOW_ENTRY = "window"
# These name a layer's compressors, both in a checkpoint and as kinds of cache entry. The first
# makes the entries that attention reads, and the second makes the indexer's keys.
COMPRESSOR = "compressor"
INDEXER = "indexer"

# These are the values of `layer_types`.
_SLIDING = "sliding_attention"
_CSA = "compressed_sparse_attention"
_HCA = "heavily_compressed_attention"

_CSA_RATIO = 4
_HCA_RATIO = 128
# DeepSeek's own config.json gives each layer's compression ratio in place of its type.
_LAYER_TYPE_OF_RATIO = {0: _SLIDING, _CSA_RATIO: _CSA, _HCA_RATIO: _HCA}

# This bounds the copies of a token's queries and residual that exist at once.
_ACTIVATION_COPIES = 8

# These are DeepSeek's names for modules, and transformers' names for the same.
_MODULE_NAMES = {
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


def raw_entry_name(compressor: str) -> str:
    """The kind of cache entry that holds a compressor's inputs for one token."""
    return f"raw {compressor}"


@dataclass(frozen=True, kw_only=True)
class DeepseekV4Config(ModelConfig):
    RENAMES = (
        (r"(\.w\w+|_proj)\.scale$", r"\1.weight_scale_inv"),
        *((rf"\b{published}\b", renamed) for published, renamed in _MODULE_NAMES.items()),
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
    # Layers that compress use this in place of `rope_parameters`.
    compress_rope: RopeConfig
    layer_types: tuple[str, ...]
    # These are the compression ratios of CSA and of HCA.
    indexed_ratio: int = _CSA_RATIO
    heavy_ratio: int = _HCA_RATIO
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    # This is the number of residual streams.
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        """Each field may be spelt as transformers writes it, or as DeepSeek published it."""
        rope = raw["rope_parameters"]
        if ("main" in rope) != ("compress" in rope):
            raise ValueError("rope_parameters must have both main and compress, or neither")
        layer_count = int(raw["num_hidden_layers"])
        main_rope = rope.get("main", {"rope_theta": raw.get("rope_theta")})
        rates = raw.get("compress_rates", {})
        return raw | {
            "intermediate_size": raw["moe_intermediate_size"],
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            # Neither DeepSeek's V4 code nor transformers has groups of experts or dense layers.
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 0,
            "moe_layer_freq": 1,
            "num_hash_layers": _count_hash_layers(raw),
            # V4's form of the MTP layer is not supported.
            "num_nextn_predict_layers": 0,
            "qk_rope_head_dim": _rope_head_dim(raw),
            "rope_parameters": rope_fields(raw | {"rope_scaling": main_rope}),
            "compress_rope": _compress_rope(raw),
            "layer_types": _layer_types(raw, layer_count),
            "indexed_ratio": raw.get("compress_rate_csa", rates.get(_CSA, _CSA_RATIO)),
            "heavy_ratio": raw.get("compress_rate_hca", rates.get(_HCA, _HCA_RATIO)),
        }

    @classmethod
    def fixed_fields(cls, model_type: str) -> Json:
        return NO_MULTIPLIERS | {"n_shared_experts": 1}

    @classmethod
    def absent_fields(cls, raw: Json) -> Json:
        return {
            "n_routed_experts": 256,
            "num_experts_per_tok": 6,
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        are_known = all(kind in (_SLIDING, _CSA, _HCA) for kind in self.layer_types)
        if not are_known or len(self.layer_types) != self.num_hidden_layers:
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
    def window_tokens(self) -> int:
        """The most tokens, up to its own, whose uncompressed entries a token reads."""
        pooled = [
            self.compression_ratio(layer) * self.pooled_groups(layer)
            for layer in range(self.num_hidden_layers)
        ]
        return max(self.sliding_window, *pooled)

    def compression_ratio(self, layer: int) -> int:
        """The tokens for each compressed entry, or 0 for a layer that has only its window."""
        ratios = {_CSA: self.indexed_ratio, _HCA: self.heavy_ratio}
        return ratios.get(self.layer_types[layer], 0)

    def has_indexer(self, layer: int) -> bool:
        return self.layer_types[layer] == _CSA

    def pooled_groups(self, layer: int) -> int:
        """A CSA entry pools its own group of tokens and the one before. HCA pools only its own."""
        return 2 if self.layer_types[layer] == _CSA else 1

    def compressors(self, layer: int) -> dict[str, int]:
        """The names of a layer's compressors, with the widths of their entries."""
        widths = {}
        if self.compression_ratio(layer):
            widths[COMPRESSOR] = self.head_dim
        if self.has_indexer(layer):
            widths[INDEXER] = self.index_head_dim
        return widths

    def layer_kind(self, layer: int) -> object:
        return self.layer_types[layer], layer < self.num_hash_layers

    def why_not_split(self, tp: int) -> str | None:
        if self.o_groups % tp:
            return f"tp={tp} does not divide the {self.o_groups} output groups"
        return None

    def head_tensors(self) -> Shapes:
        return {
            "model.hc_head.hc_fn": (self.hc_mult, self.residual_width),
            "model.hc_head.hc_base": (self.hc_mult,),
            "model.hc_head.hc_scale": (1,),
        }

    def attention_tensors(self, layer: int) -> Shapes:
        q_rows = self.num_attention_heads * self.head_dim
        o_rank = self.o_groups * self.o_lora_rank
        attention: Shapes = {
            "q_a_proj.weight": (self.q_lora_rank, self.hidden_size),
            "q_a_norm.weight": (self.q_lora_rank,),
            "q_b_proj.weight": (q_rows, self.q_lora_rank),
            "kv_proj.weight": (self.head_dim, self.hidden_size),
            "kv_norm.weight": (self.head_dim,),
            "o_a_proj.weight": (o_rank, q_rows // self.o_groups),
            "o_b_proj.weight": (self.hidden_size, o_rank),
            "sinks": (self.num_attention_heads,),
        }
        for name, width in self.compressors(layer).items():
            attention |= with_prefix(name, self._compressor_tensors(layer, width))
        if self.has_indexer(layer):
            indexer_q_rows = self.index_n_heads * self.index_head_dim
            attention["indexer.q_b_proj.weight"] = (indexer_q_rows, self.q_lora_rank)
            attention["indexer.weights_proj.weight"] = (self.index_n_heads, self.hidden_size)
        return (
            with_prefix("self_attn", attention)
            | with_prefix("attn_hc", self._hyper_connection_tensors())
            | with_prefix("ffn_hc", self._hyper_connection_tensors())
        )

    def _compressor_tensors(self, layer: int, width: int) -> Shapes:
        rows = self.pooled_groups(layer) * width
        return {
            "kv_proj.weight": (rows, self.hidden_size),
            "gate_proj.weight": (rows, self.hidden_size),
            "position_bias": (self.compression_ratio(layer), rows),
            "kv_norm.weight": (width,),
        }

    def _hyper_connection_tensors(self) -> Shapes:
        """There are three sets of weights, each with one scale. `HyperConnection` lists them."""
        weights = 2 * self.hc_mult + self.hc_mult**2
        return {"fn": (weights, self.residual_width), "base": (weights,), "scale": (3,)}

    def _raw_entry_width(self, layer: int, width: int) -> int:
        """A compressor's input has a value and a gate for each entry that will pool the token."""
        return 2 * self.pooled_groups(layer) * width

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        hidden = self.hidden_size
        q_rows = self.num_attention_heads // tp * self.head_dim
        o_groups = self.o_groups // tp
        # Every rank keeps all the tensors that are not projections, whole and in float32.
        total = VECTOR_ELEMENT_BYTES * sum(
            math.prod(shape)
            for name, shape in self.attention_tensors(layer).items()
            if "_proj" not in name
        )
        total += matrix(self.q_lora_rank + self.head_dim, hidden)
        total += matrix(q_rows, self.q_lora_rank)
        total += o_groups * matrix(self.o_lora_rank, q_rows // o_groups)
        total += matrix(hidden, o_groups * self.o_lora_rank)
        for width in self.compressors(layer).values():
            total += matrix(self._raw_entry_width(layer, width), hidden, precision=Precision.WIDE)
        if self.has_indexer(layer):
            total += matrix(self.index_n_heads * self.index_head_dim, self.q_lora_rank)
            total += matrix(self.index_n_heads, hidden, precision=Precision.WIDE)
        return total

    def attention_activations(self, tp: int, context: int) -> int:
        slots = self.window_tokens + self.index_topk + context // self.heavy_ratio
        queries = self.num_attention_heads // tp * self.head_dim
        indexer_queries = self.index_n_heads * self.index_head_dim
        values = queries + indexer_queries + self.residual_width
        return _ACTIVATION_COPIES * values + ACTIVATIONS_PER_SLOT * slots

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        splits = backend.split_scratch(self.num_attention_heads // tp, self.head_dim)
        return splits + backend.selection_scratch()

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        """Compressed entries are kept for good, and the rest only within the sliding window.

        A compressor's raw inputs are cached in the window too, so it has no other state to copy.
        """
        element_bytes = self.unquantised_element_bytes(dtype)
        layer_count = self.num_hidden_layers
        compressed = []
        sliding = [
            EntrySpec(WINDOW_ENTRY, range(layer_count), dtype, self.head_dim * element_bytes)
        ]
        for layer in range(layer_count):
            ratio = self.compression_ratio(layer)
            for name, width in self.compressors(layer).items():
                raw_bytes = self._raw_entry_width(layer, width) * element_bytes
                compressed.append(EntrySpec(name, [layer], dtype, width * element_bytes, ratio))
                sliding.append(EntrySpec(raw_entry_name(name), [layer], dtype, raw_bytes))
        full = CacheGroup(FULL, tuple(compressed), block_size, layer_count)
        window = CacheGroup(
            WINDOW, tuple(sliding), block_size, layer_count, sliding_window=self.window_tokens
        )
        return CacheSpec(full, sliding=(window,))


def _compress_rope(raw: Json) -> object:
    rope = raw["rope_parameters"]
    given = rope.get("compress") or (rope | {"rope_theta": raw["compress_rope_theta"]})
    fields = rope_fields(raw | {"rope_scaling": given})
    # In DeepSeek's spelling, YaRN leaves the size of the scores alone.
    is_deepseeks_yarn = fields["rope_type"] == "yarn" and "compress" not in rope
    if is_deepseeks_yarn or fields["rope_type"] == "default":
        fields.setdefault("attention_factor", 1)
    return fields


def _count_hash_layers(raw: Json) -> object:
    if raw.get("mlp_layer_types"):
        return count_leading(raw, "mlp_layer_types", "hash_moe", "moe")
    return raw["num_hash_layers"]


def _rope_head_dim(raw: Json) -> object:
    rope = raw["rope_parameters"]
    places = (raw, rope.get("main", {}), rope.get("compress", {}))
    factors = {place.get("partial_rotary_factor") for place in places} - {None}
    if len(factors) > 1:
        raise ValueError("partial_rotary_factor must be the same wherever it is given")
    if factors:
        return int(raw["head_dim"] * factors.pop())
    return raw["qk_rope_head_dim"]


def _layer_types(raw: Json, layer_count: int) -> object:
    if raw.get("layer_types"):
        return raw["layer_types"][:layer_count]
    return [_LAYER_TYPE_OF_RATIO[ratio] for ratio in raw["compress_ratios"][:layer_count]]
