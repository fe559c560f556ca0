"""DeepSeek-V3.2: an indexer, with keys of its own in the cache, selects what attention reads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.plain import rotated, write_slots
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.deepseek_v3.model import DeepseekV3Model, MlaAttention
from splitserve.models.deepseek_v32.config import DeepseekV32Config

_KEY_NORM_EPS = 1e-6


class SparseMlaAttention(MlaAttention):
    """Every rank runs the whole indexer, so all select alike without a collective."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__(build, layer)
        config, prefix = build.config, f"model.layers.{layer}.self_attn.indexer"
        assert isinstance(config, DeepseekV32Config)
        self.top_k, self.index_shape = config.index_topk, (config.index_n_heads, -1)
        self.index_q, self.index_key, self.index_weights = (
            build.pack([build.read.matrix(f"{prefix}.{name}.weight")])
            for name in ("wq_b", "wk", "weights_proj")
        )
        self.key_norm = [build.vector(f"{prefix}.k_norm.{name}") for name in ("weight", "bias")]

    def store(self, x: Tensor, cos_sin: Tensor, cache: KvCache, batch: Batch) -> Any:
        key, (weight, bias) = self.kernels.linear(x, self.index_key), self.key_norm
        key = functional.layer_norm(key.float(), weight.shape, weight, bias, _KEY_NORM_EPS)
        write_slots(cache.entries("index", self.layer), batch.slots, _turn_halves(key, cos_sin))
        return x, cos_sin, *self._project(x, cos_sin, cache, batch)

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        (x, cos_sin, q, low_rank), kernels, listed = queries, self.kernels, None
        if metadata := batch.absorbed:
            rows, size = len(metadata.positions), cache.spec.block_size
            index_q = kernels.linear(low_rank[:rows], self.index_q).unflatten(1, self.index_shape)
            chosen = kernels.select_entries(
                _turn_halves(index_q, cos_sin[:rows, None]),
                kernels.linear(x[:rows], self.index_weights).float(),  # no scale changes the order
                cache.entries("index", self.layer),
                metadata,
                self.top_k,
                1,
                size,
            )
            listed = metadata.slots(chosen, 1, size), (metadata.positions + 1).clamp(max=self.top_k)
        return self._attend(q, cache, batch, listed)


class DeepseekV32Model(DeepseekV3Model):
    attention = SparseMlaAttention
    config: DeepseekV32Config

    def absorbs(self, queries: int, context: int) -> bool:
        """Only the absorbed form selects. In a short context, all tokens would be selected."""
        return context > self.config.index_topk or super().absorbs(queries, context)


def _turn_halves(x: Tensor, cos_sin: Tensor) -> Tensor:
    """The first values turn, in halves. They come out in pairs, for queries and keys alike."""
    width = 2 * cos_sin.shape[-2]
    pairs = x[..., :width].unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
    return torch.cat([rotated(pairs, cos_sin), x[..., width:]], -1)
