"""Grouped-query attention (GQA). A rank has only the KV heads that its query heads read."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations
from splitserve.kernels.formats.fp8_matrix import encode_entries
from splitserve.kernels.formats.matrix import join_rows
from splitserve.kernels.torch_ops import rotate_ends
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Attention, Decoder
from splitserve.models.layers.rope import interleaving_order
from splitserve.models.llama.config import KV_ENTRY, LlamaConfig
from splitserve.models.shard import rows_of


class LlamaMetadata(NamedTuple):
    cos_sin: Tensor  # [T, head_dim / 2, 2]
    # A token's cache entry goes into this block, at this offset.
    blocks: Tensor  # [T]
    offsets: Tensor  # [T]


class GroupedQueryAttention:
    def __init__(self, build: BuildContext, layer: int) -> None:
        config = build.config
        assert isinstance(config, LlamaConfig)
        heads = build.shard.coords.tensor_share(config.num_attention_heads)
        self.kernels = build.kernels
        self.layer = layer
        self.heads = len(heads)
        self.head_dim = config.head_dim
        self.scale = config.attention_multiplier or self.head_dim**-0.5
        group_size = config.num_attention_heads // config.num_key_value_heads
        kv_heads = range(heads.start // group_size, heads[-1] // group_size + 1)
        self.kv_heads = len(kv_heads)

        prefix = f"model.layers.{layer}.self_attn"
        q_rows = rows_of(heads, self.head_dim)
        kv_rows = rows_of(kv_heads, self.head_dim)
        order = self._qkv_row_order()
        q = build.read.matrix(f"{prefix}.q_proj.weight", rows=q_rows)
        k = build.read.matrix(f"{prefix}.k_proj.weight", rows=kv_rows)
        v = build.read.matrix(f"{prefix}.v_proj.weight", rows=kv_rows)
        self.qkv_proj = build.pack([join_rows(join_rows(q, k), v)[order]])
        self.qkv_bias = None
        if config.has_qkv_bias:
            biases = [
                build.read.vector(f"{prefix}.q_proj.bias")[q_rows.start : q_rows.stop],
                build.read.vector(f"{prefix}.k_proj.bias")[kv_rows.start : kv_rows.stop],
                build.read.vector(f"{prefix}.v_proj.bias")[kv_rows.start : kv_rows.stop],
            ]
            self.qkv_bias = build.keep(torch.cat(biases)[order])
        self.o_proj = build.pack([build.read.matrix(f"{prefix}.o_proj.weight", columns=q_rows)])

    def _qkv_row_order(self) -> Tensor:
        """The query and key rows are interleaved for RoPE. The value rows stay as they are."""
        rotated_heads = self.heads + self.kv_heads
        rotated_rows = rotated_heads * self.head_dim
        qk_order = interleaving_order(rotated_rows, rotated_heads, self.head_dim)
        v_order = rotated_rows + torch.arange(self.kv_heads * self.head_dim)
        return torch.cat([qk_order, v_order])

    def _project(self, x: Activations) -> Tensor:
        """The queries, keys and values before RoPE, [T, H + 2 KV heads, head_dim]."""
        projected = self.kernels.linear(x, self.qkv_proj)
        if self.qkv_bias is not None:
            projected.add_(self.qkv_bias)
        qkv: Tensor = projected.unflatten(1, (-1, self.head_dim))
        return qkv

    def write_cache(
        self, x: Activations, metadata: LlamaMetadata, cache: KvCache, batch: Batch
    ) -> Tensor:
        kv_heads = self.kv_heads
        qkv = self._project(x)
        rotate_ends(qkv[:, :-kv_heads], metadata.cos_sin)
        # In the cache, each KV head's key is followed by its value.
        entries = cache.entries(KV_ENTRY, self.layer)
        kv = qkv[:, self.heads :].unflatten(1, (2, kv_heads)).transpose(1, 2)
        if entries.dtype == torch.uint8:
            kv = encode_entries(kv.flatten(0, 2))
        kv = kv.to(entries.dtype).reshape(len(qkv), *entries.shape[2:])
        entries[metadata.blocks, metadata.offsets] = kv
        return qkv[:, : self.heads]

    def attend(self, q: Tensor, cache: KvCache, batch: Batch) -> Tensor:
        # An idle replica has no queries, and so an output of the same empty shape.
        out = q
        if batch.absorbed:
            entries = cache.entries(KV_ENTRY, self.layer)
            out = self.kernels.grouped_attention(q, entries, batch.absorbed, self.scale)
        return self.kernels.linear(out.flatten(1), self.o_proj)


class LlamaModel(Decoder):
    attention_class: ClassVar[type[Attention]] = GroupedQueryAttention

    def attention_metadata(self, batch: Batch, cache: KvCache) -> LlamaMetadata:
        block_size = cache.spec.block_size
        return LlamaMetadata(
            cos_sin=self.rope.cos_sin(batch.positions),
            blocks=batch.slots // block_size,
            offsets=batch.slots % block_size,
        )
