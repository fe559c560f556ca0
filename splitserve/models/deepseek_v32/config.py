"""DeepSeek-V3.2: latent attention on the tokens that an indexer selects."""

from dataclasses import dataclass, replace

from splitserve.config import CacheDType, DType
from splitserve.kernels.backend import Backend
from splitserve.kvcache.spec import ELEMENT_BYTES, CacheSpec, EntrySpec
from splitserve.models.config import MatrixBytes, Shapes
from splitserve.models.deepseek_v3.config import DeepseekV3Config

NUMBERS_PER_SLOT = 16  # while a list of entries is turned into slots


@dataclass(frozen=True, kw_only=True)
class DeepseekV32Config(DeepseekV3Config):
    q_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int

    def attention_tensors(self, layer: int) -> Shapes:
        heads, width = self.index_n_heads, self.index_head_dim
        indexer: Shapes = {
            "wq_b.weight": (heads * width, self.q_lora_rank),
            "wk.weight": (width, self.hidden_size),
            "k_norm.weight": (width,),
            "k_norm.bias": (width,),
            "weights_proj.weight": (heads, self.hidden_size),
        }
        return super().attention_tensors(layer) | {
            f"self_attn.indexer.{n}": s for n, s in indexer.items()
        }

    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        heads, width, hidden = self.index_n_heads, self.index_head_dim, self.hidden_size
        indexer = matrix(heads * width, self.q_lora_rank) + matrix(width, hidden) + 8 * width
        return (
            super().attention_bytes(layer, tp, matrix)
            + indexer
            + matrix(heads, hidden, quantised=False)
        )

    def attention_activations(self, tp: int, context: int) -> int:
        indexer = 6 * self.index_n_heads * self.index_head_dim + NUMBERS_PER_SLOT * self.index_topk
        return super().attention_activations(tp, context) + indexer

    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        dense = super().attention_scratch(backend, tp, tokens, element_bytes)
        return dense + backend.selection_scratch()

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        spec = super().cache_spec(dtype, block_size)
        own: DType = "bfloat16" if dtype == "fp8" else dtype
        size = self.index_head_dim * ELEMENT_BYTES[own]
        keys = EntrySpec("index", range(self.layer_count), own, size)
        return replace(spec, full=replace(spec.full, entries=(*spec.full.entries, keys)))
