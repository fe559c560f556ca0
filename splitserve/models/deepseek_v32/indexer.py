"""The indexer, which scores a context's tokens by cached keys of its own, and selects the best."""

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.activations import Activations
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.torch_ops import rotated, write_slots
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.deepseek_v32.config import INDEXER_KEY_ENTRY, DeepseekV32Config
from splitserve.models.precision import Precision

_KEY_NORM_EPS = 1e-6
# The indexer has a key for every token. The same kernels serve V4, whose entries are compressed.
_TOKENS_PER_ENTRY = 1


class Indexer:
    """Every rank runs the whole indexer, so all of them select alike without a collective."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        config = build.config
        assert isinstance(config, DeepseekV32Config)
        prefix = f"model.layers.{layer}.self_attn.indexer"
        read = build.read.matrix
        self.kernels = build.kernels
        self.layer = layer
        self.top_k = config.index_topk
        self.heads = config.index_n_heads
        self.q_proj = build.pack([read(f"{prefix}.wq_b.weight")])
        self.k_proj = build.pack([read(f"{prefix}.wk.weight")])
        self.weights_proj = build.pack(
            [read(f"{prefix}.weights_proj.weight")], precision=Precision.WIDE
        )
        self.key_norm_weight = build.vector(f"{prefix}.k_norm.weight")
        self.key_norm_bias = build.vector(f"{prefix}.k_norm.bias")

    def write_keys(self, x: Activations, cos_sin: Tensor, cache: KvCache, batch: Batch) -> None:
        key = self.kernels.linear(x, self.k_proj).float()
        weight = self.key_norm_weight
        key = functional.layer_norm(key, weight.shape, weight, self.key_norm_bias, _KEY_NORM_EPS)
        keys = cache.entries(INDEXER_KEY_ENTRY, self.layer)
        write_slots(keys, batch.slots, self._rope(key, cos_sin))

    def select(
        self,
        q_low_rank: Tensor,
        x: Tensor,
        cos_sin: Tensor,
        cache: KvCache,
        paged: AttentionMetadata,
    ) -> Tensor:
        """The slots that each of `paged`'s queries reads, [T, top k]."""
        kernels = self.kernels
        rows = len(paged.positions)
        block_size = cache.spec.block_size
        q = kernels.linear(q_low_rank[:rows], self.q_proj).unflatten(1, (self.heads, -1))
        selected = kernels.select_entries(
            self._rope(q, cos_sin[:rows, None]),
            # DeepSeek also scales the heads' weights, but a scale does not change the ranking.
            kernels.linear(x[:rows], self.weights_proj).float(),
            cache.entries(INDEXER_KEY_ENTRY, self.layer),
            paged,
            top_k=self.top_k,
            ratio=_TOKENS_PER_ENTRY,
            block_size=block_size,
        )
        return paged.slots(selected, _TOKENS_PER_ENTRY, block_size)

    def _rope(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        """Rotates the leading values."""
        width = 2 * cos_sin.shape[-2]
        return torch.cat([rotated(self._in_pairs(x[..., :width]), cos_sin), x[..., width:]], -1)

    def _in_pairs(self, x: Tensor) -> Tensor:
        """Interleaves the halves. That changes no score, as queries and keys are treated alike."""
        return torch.unflatten(x, -1, (2, -1)).transpose(-1, -2).flatten(-2)
