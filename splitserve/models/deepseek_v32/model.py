"""DeepSeek-V3.2: an indexer, with cached keys of its own, selects the tokens that MLA reads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.torch_ops import rotated, write_slots
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.deepseek_v3.model import DeepseekV3Model, MlaAttention
from splitserve.models.deepseek_v32.config import INDEXER_KEY_ENTRY, DeepseekV32Config

_KEY_NORM_EPS = 1e-6
# The indexer has a key for every token. The same kernels serve V4, whose entries are compressed.
_TOKENS_PER_ENTRY = 1


class SparseMlaAttention(MlaAttention):
    """Every rank runs the whole indexer, so all of them select alike without a collective."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__(build, layer)
        config = build.config
        assert isinstance(config, DeepseekV32Config)
        prefix = f"model.layers.{layer}.self_attn.indexer"
        read = build.read.matrix
        self.top_k = config.index_topk
        self.indexer_heads = config.index_n_heads
        self.indexer_q_proj = build.pack([read(f"{prefix}.wq_b.weight")])
        self.indexer_k_proj = build.pack([read(f"{prefix}.wk.weight")])
        self.indexer_weights_proj = build.pack([read(f"{prefix}.weights_proj.weight")])
        self.key_norm_weight = build.vector(f"{prefix}.k_norm.weight")
        self.key_norm_bias = build.vector(f"{prefix}.k_norm.bias")

    def write_cache(self, x: Activations, cos_sin: Tensor, cache: KvCache, batch: Batch) -> Any:
        """Returns the queries together with what the indexer needs to make its own."""
        key = self.kernels.linear(x, self.indexer_k_proj).float()
        weight = self.key_norm_weight
        key = functional.layer_norm(key, weight.shape, weight, self.key_norm_bias, _KEY_NORM_EPS)
        keys = cache.entries(INDEXER_KEY_ENTRY, self.layer)
        write_slots(keys, batch.slots, _indexer_rope(key, cos_sin))
        q, q_low_rank = self._project_and_cache(x, cos_sin, cache, batch)
        return q, unquantised(q_low_rank), unquantised(x), cos_sin

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        q, q_low_rank, x, cos_sin = queries
        metadata = batch.absorbed
        if not metadata:
            return self._attend(q, cache, batch, selection=None)

        kernels = self.kernels
        rows = len(metadata.positions)
        block_size = cache.spec.block_size
        indexer_q = kernels.linear(q_low_rank[:rows], self.indexer_q_proj)
        indexer_q = indexer_q.unflatten(1, (self.indexer_heads, -1))
        selected = kernels.select_entries(
            _indexer_rope(indexer_q, cos_sin[:rows, None]),
            # DeepSeek also scales the heads' weights, but a scale does not change the ranking.
            kernels.linear(x[:rows], self.indexer_weights_proj).float(),
            cache.entries(INDEXER_KEY_ENTRY, self.layer),
            metadata,
            top_k=self.top_k,
            ratio=_TOKENS_PER_ENTRY,
            block_size=block_size,
        )
        slots = metadata.slots(selected, _TOKENS_PER_ENTRY, block_size)
        counts = (metadata.positions + 1).clamp(max=self.top_k)
        return self._attend(q, cache, batch, selection=(slots, counts))


class DeepseekV32Model(DeepseekV3Model):
    attention_class = SparseMlaAttention
    config: DeepseekV32Config

    def absorbs(self, queries: int, context: int) -> bool:
        """Only the absorbed form selects. In a short context, all tokens would be selected."""
        return context > self.config.index_topk or super().absorbs(queries, context)


def _indexer_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates the leading values, which the indexer pairs up by halves.

    They come out interleaved. That changes no score, as queries and keys are treated alike.
    """
    width = 2 * cos_sin.shape[-2]
    pairs = x[..., :width].unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
    return torch.cat([rotated(pairs, cos_sin), x[..., width:]], -1)
