"""DeepSeek-V3.2: sparse attention (DSA), which is MLA on the tokens that an indexer selects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitserve.config import CacheDType, DType
from splitserve.kernels.backend import Backend
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kvcache.spec import CacheSpec, EntrySpec
from splitserve.models.config import VECTOR_ELEMENT_BYTES, MatrixBytes, Shapes, with_prefix
from splitserve.models.config_fields import Json, count_leading
from splitserve.models.deepseek_v3.config import DeepseekV3Config
from splitserve.models.precision import Precision

# This kind of cache entry holds a token's key for the indexer.
INDEXER_KEY_ENTRY = "index"

# Turning a selected entry's index into its slot holds at most this many values at once.
ACTIVATIONS_PER_SLOT = 16

# This bounds the copies of a token's indexer queries that exist at once.
_INDEXER_QUERY_COPIES = 6


@dataclass(frozen=True, kw_only=True)
class DeepseekV32Config(DeepseekV3Config):
    q_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        if "mlp_layer_types" in raw:
            dense_layers = count_leading(raw, "mlp_layer_types", "dense", "sparse")
            raw = raw | {"first_k_dense_replace": dense_layers}
        return super().fields_of(raw)

    @classmethod
    def fixed_fields(cls, model_type: str) -> Json:
        return super().fixed_fields(model_type) | {"rope_interleave": True}

    @property
    def indexer_layers(self) -> Sequence[int]:
        return range(self.layer_count)

    def attention_tensors(self, layer: int) -> Shapes:
        if layer not in self.indexer_layers:
            return super().attention_tensors(layer)
        indexer: Shapes = {
            "wq_b.weight": (self.index_n_heads * self.index_head_dim, self.q_lora_rank),
            "wk.weight": (self.index_head_dim, self.hidden_size),
            "k_norm.weight": (self.index_head_dim,),
            "k_norm.bias": (self.index_head_dim,),
            "weights_proj.weight": (self.index_n_heads, self.hidden_size),
        }
        return super().attention_tensors(layer) | with_prefix("self_attn.indexer", indexer)

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        if layer not in self.indexer_layers:
            return super().attention_bytes(layer, tp, matrix)
        queries = matrix(self.index_n_heads * self.index_head_dim, self.q_lora_rank)
        key = matrix(self.index_head_dim, self.hidden_size)
        key_norm = 2 * VECTOR_ELEMENT_BYTES * self.index_head_dim
        head_weights = matrix(self.index_n_heads, self.hidden_size, precision=Precision.WIDE)
        return super().attention_bytes(layer, tp, matrix) + queries + key + key_norm + head_weights

    def attention_activations(self, tp: int, context: int) -> int:
        queries = _INDEXER_QUERY_COPIES * self.index_n_heads * self.index_head_dim
        slots = ACTIVATIONS_PER_SLOT * self.index_topk
        return super().attention_activations(tp, context) + queries + slots

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        mla = super().attention_scratch(backend, tp, tokens, element_bytes)
        return mla + backend.selection_scratch()

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        spec = super().cache_spec(dtype, block_size)
        # The indexer's keys have no FP8 form.
        key_dtype: DType = "bfloat16" if dtype == "fp8" else dtype
        key_bytes = self.index_head_dim * PLAIN_FORMATS[key_dtype].element_bytes
        key_entry = EntrySpec(INDEXER_KEY_ENTRY, self.indexer_layers, key_dtype, key_bytes)
        full = replace(spec.full, entries=(*spec.full.entries, key_entry))
        return replace(spec, full=full)
