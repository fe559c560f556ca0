"""DeepSeek-V3.2: an indexer, with keys of its own in the cache, selects what attention reads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.plain import rotated, write_slots
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import Parts
from splitserve.models.deepseek_v3.model import LatentAttention, LatentModel
from splitserve.models.deepseek_v32.config import SparseConfig

_KEY_NORM_EPS = 1e-6


class SparseAttention(LatentAttention):
    """Every rank runs the whole indexer, so all select alike without a collective."""

    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__(parts, layer)
        config, prefix = parts.config, f"model.layers.{layer}.self_attn.indexer"
        assert isinstance(config, SparseConfig)
        self.top_k, self.index_shape = config.index_topk, (config.index_n_heads, -1)
        self.index_q, self.index_key, self.index_weights = (
            parts.pack([parts.read.matrix(f"{prefix}.{name}.weight")])
            for name in ("wq_b", "wk", "weights_proj")
        )
        self.key_norm = [parts.vector(f"{prefix}.k_norm.{name}") for name in ("weight", "bias")]

    def store(self, x: Tensor, turns: Tensor, cache: KvCache, batch: Batch) -> Any:
        key, (weight, bias) = self.kernels.linear(x, self.index_key), self.key_norm
        key = functional.layer_norm(key.float(), weight.shape, weight, bias, _KEY_NORM_EPS)
        write_slots(cache.entries("index", self.layer), batch.slots, _turn_halves(key, turns))
        return x, turns, *self._project(x, turns, cache, batch)

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        (x, turns, q, low_rank), kernels, listed = queries, self.kernels, None
        if pages := batch.absorbed:
            rows, size = len(pages.positions), cache.spec.block_size
            index_q = kernels.linear(low_rank[:rows], self.index_q).unflatten(1, self.index_shape)
            chosen = kernels.select_entries(
                _turn_halves(index_q, turns[:rows, None]),
                kernels.linear(x[:rows], self.index_weights).float(),  # no scale changes the order
                cache.entries("index", self.layer), pages, self.top_k, 1, size,
            )  # fmt: skip
            listed = pages.slots(chosen, 1, size), (pages.positions + 1).clamp(max=self.top_k)
        return self._attend(q, cache, batch, listed)


class SparseModel(LatentModel):
    attention = SparseAttention
    config: SparseConfig

    def absorbs(self, queries: int, context: int) -> bool:
        """Only the absorbed form selects. In a short context, all tokens would be selected."""
        return context > self.config.index_topk or super().absorbs(queries, context)


def _turn_halves(x: Tensor, turns: Tensor) -> Tensor:
    """The first values turn, in halves. They come out in pairs, for queries and keys alike."""
    width = 2 * turns.shape[-2]
    pairs = x[..., :width].unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
    return torch.cat([rotated(pairs, turns), x[..., width:]], -1)
