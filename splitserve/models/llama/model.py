"""Grouped-query attention. Every rank computes and caches all the key and value heads."""

import torch
from torch import Tensor

from splitserve.kernels.formats.matrix import join_rows
from splitserve.kernels.plain import rotate_ends
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Decoder
from splitserve.models.layers.rope import interleaving
from splitserve.models.llama.config import LlamaConfig

LlamaMetadata = tuple[Tensor, Tensor, Tensor]  # each token's turns, block and offset


class GroupedQueryAttention:
    def __init__(self, build: BuildContext, layer: int) -> None:
        config, prefix, read = build.config, f"model.layers.{layer}.self_attn", build.read
        assert isinstance(config, LlamaConfig)
        heads, width = build.shard.coords.tensor_share(config.num_attention_heads), config.head_dim
        groups, own = config.num_key_value_heads, range(heads.start * width, heads.stop * width)
        members = config.num_attention_heads // groups
        self.kernels, self.layer, self.heads = build.kernels, layer, len(heads)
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
        self.qkv, self.bias = build.pack([join_rows(join_rows(q, k), v)[order]]), None
        if config.has_biases:
            q_bias, *others = (read.vector(f"{prefix}.{name}_proj.bias") for name in "qkv")
            self.bias = build.keep(torch.cat([q_bias[own.start : own.stop], *others])[order])
        self.out = build.pack([read.matrix(f"{prefix}.o_proj.weight", columns=own)])

    def store(self, x: Tensor, where: LlamaMetadata, cache: KvCache, batch: Batch) -> Tensor:
        (cos_sin, blocks, offsets), (groups, _, width) = where, self.entry_shape
        projected = self.kernels.linear(x, self.qkv)
        if self.bias is not None:
            projected.add_(self.bias)
        heads: Tensor = projected.unflatten(1, (-1, width))
        rotate_ends(heads[:, :-groups], cos_sin)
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


class LlamaModel(Decoder):
    attention = GroupedQueryAttention

    def locate(self, batch: Batch, cache: KvCache) -> LlamaMetadata:
        size = cache.spec.block_size
        return self.rope.cos_sin(batch.positions), batch.slots // size, batch.slots % size
