"""Grouped-query attention. Every rank computes and caches all the key and value heads."""

import torch
from torch import Tensor

from splitserve.kernels.fp8 import join_rows
from splitserve.kernels.plain import rotate_ends
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import Parts
from splitserve.models.decoder import Decoder
from splitserve.models.layers.rope import interleaving
from splitserve.models.llama.config import GroupedConfig

Where = tuple[Tensor, Tensor, Tensor]  # each token's turns, block and offset


class GroupedAttention:
    def __init__(self, parts: Parts, layer: int) -> None:
        config, prefix, read = parts.config, f"model.layers.{layer}.self_attn", parts.read
        assert isinstance(config, GroupedConfig)
        heads, width = parts.share.place.tensor_share(config.num_attention_heads), config.head_dim
        groups, own = config.num_key_value_heads, range(heads.start * width, heads.stop * width)
        members = config.num_attention_heads // groups
        self.kernels, self.layer, self.heads = parts.kernels, layer, len(heads)
        self.entry_shape, self.scale = (
            (groups, 2, width),
            config.attention_multiplier or width**-0.5,
        )
        self.own_groups = slice(heads.start // members, (heads.stop - 1) // members + 1)

        turned = (self.heads + groups) * width
        order = interleaving(turned, self.heads + groups, width)
        order = torch.cat([order, turned + torch.arange(groups * width)])
        q, k, v = (
            read.matrix(f"{prefix}.{n}_proj.weight", own if n == "q" else None) for n in "qkv"
        )
        self.qkv, self.bias = parts.pack([join_rows(join_rows(q, k), v)[order]]), None
        if config.has_biases:
            q_bias, *others = (read.vector(f"{prefix}.{name}_proj.bias") for name in "qkv")
            self.bias = parts.keep(torch.cat([q_bias[own.start : own.stop], *others])[order])
        self.out = parts.pack([read.matrix(f"{prefix}.o_proj.weight", columns=own)])

    def store(self, x: Tensor, where: Where, cache: KvCache, batch: Batch) -> Tensor:
        (turns, blocks, offsets), (groups, _, width) = where, self.entry_shape
        projected = self.kernels.linear(x, self.qkv)
        if self.bias is not None:
            projected.add_(self.bias)
        heads: Tensor = projected.unflatten(1, (-1, width))
        rotate_ends(heads[:, :-groups], turns)
        entries = cache.entries("heads", self.layer).unflatten(2, self.entry_shape)
        pairs = heads[:, self.heads :].unflatten(1, (2, groups)).transpose(1, 2)
        entries[blocks, offsets] = pairs.to(entries.dtype)
        return heads[:, : self.heads]

    def attend(self, q: Tensor, cache: KvCache, batch: Batch) -> Tensor:
        if batch.absorbed:
            entries = cache.entries("heads", self.layer).unflatten(2, (self.entry_shape[0], -1))
            own = entries[:, :, self.own_groups]
            q = self.kernels.grouped_attention(q, own, batch.absorbed, self.scale)
        return self.kernels.linear(q.flatten(1), self.out)


class GroupedModel(Decoder):
    attention = GroupedAttention

    def locate(self, batch: Batch, cache: KvCache) -> Where:
        size = cache.spec.block_size
        return self.rope.turns(batch.positions), batch.slots // size, batch.slots % size
