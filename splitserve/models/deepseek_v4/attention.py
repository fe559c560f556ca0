"""DeepSeek-V4's attention, on a sliding window and on compressed entries."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.formats.matrix import join_rows
from splitserve.kernels.interface import AttentionMetadata, Compression
from splitserve.kernels.torch_ops import rotate_ends, write_slots
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.deepseek_v4.config import (
    COMPRESSOR,
    INDEXER,
    WINDOW_ENTRY,
    DeepseekV4Config,
    raw_entry_name,
)
from splitserve.models.precision import Precision
from splitserve.models.shard import rows_of


class CompressionTarget(NamedTuple):
    """The compressed entry of each token's group, at one compression ratio."""

    # An entry is rotated by the position of its group's first token.
    cos_sin: Tensor  # [T, pairs, 2]
    slots: Tensor  # [T]


@dataclass(frozen=True)
class DeepseekV4Metadata:
    # This locates the blocks that hold compressed entries.
    paged: AttentionMetadata
    # Column 0 is each token's own slot in the window, and column i that of the token i before it.
    window_slots: Tensor  # [T, window tokens]
    # Layers that have only a window rotate by the first, and layers that compress by the second.
    cos_sin: Tensor
    compress_cos_sin: Tensor
    # The keys are the compression ratios.
    targets: dict[int, CompressionTarget]
    # These are the slots of all the HCA entries that each token's block table has room for.
    hca_slots: Tensor  # [T, entries]


class Compressor:
    """Caches each token's raw input, and pools a group into one entry when its last token comes."""

    def __init__(self, build: BuildContext, name: str, layer: int, ratio: int) -> None:
        prefix = f"model.layers.{layer}.self_attn.{name}"
        self._kernels = build.kernels
        self._layer = layer
        self._ratio = ratio
        self._entry_name = name
        self._raw_entry_name = raw_entry_name(name)
        values = build.read.matrix(f"{prefix}.kv_proj.weight")
        gates = build.read.matrix(f"{prefix}.gate_proj.weight")
        self._projection = build.pack([join_rows(values, gates)], precision=Precision.WIDE)
        self._compression = Compression(
            bias=build.vector(f"{prefix}.position_bias"),
            norm_weight=build.vector(f"{prefix}.kv_norm.weight"),
            eps=build.config.rms_norm_eps,
        )

    def write_cache(self, x: Tensor, metadata: DeepseekV4Metadata, cache: KvCache) -> None:
        raw = cache.entries(self._raw_entry_name, self._layer)
        write_slots(raw, metadata.window_slots[:, 0], self._kernels.linear(x, self._projection))
        target = metadata.targets[self._ratio]
        self._kernels.compress(
            self._compression,
            raw,
            metadata.window_slots,
            metadata.paged.positions,
            target.cos_sin,
            cache.entries(self._entry_name, self._layer),
            target.slots,
        )


class Indexer:
    """Selects the compressed entries that each query of a CSA layer reads."""

    def __init__(self, build: BuildContext, config: DeepseekV4Config, layer: int) -> None:
        prefix = f"model.layers.{layer}.self_attn.{INDEXER}"
        self._kernels = build.kernels
        self._layer = layer
        self._ratio = config.compression_ratio(layer)
        self._heads = config.index_n_heads
        self._top_k = config.index_topk
        self._q_proj = build.pack([build.read.matrix(f"{prefix}.q_b_proj.weight")])
        self._weights_proj = build.pack(
            [build.read.matrix(f"{prefix}.weights_proj.weight")], precision=Precision.WIDE
        )

    def select_slots(
        self, x: Tensor, q_low_rank: Tensor, metadata: DeepseekV4Metadata, cache: KvCache
    ) -> Tensor:
        kernels = self._kernels
        block_size = cache.spec.block_size
        q = kernels.linear(q_low_rank, self._q_proj).unflatten(1, (self._heads, -1))
        rotate_ends(q, metadata.compress_cos_sin)
        selected = kernels.select_entries(
            q,
            kernels.linear(x, self._weights_proj).float(),
            cache.entries(INDEXER, self._layer),
            metadata.paged,
            top_k=self._top_k,
            ratio=self._ratio,
            block_size=block_size,
        )
        return metadata.paged.slots(selected, self._ratio, block_size)


class CompressedAttention:
    """A layer with a compression ratio of 0 has only its window."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        config = build.config
        assert isinstance(config, DeepseekV4Config)
        self.config = config
        self.kernels = build.kernels
        self.layer = layer
        self.ratio = config.compression_ratio(layer)
        self.scale = config.head_dim**-0.5

        prefix = f"model.layers.{layer}.self_attn"
        self._load_input_projections(build, prefix)
        self._load_output_projections(build, prefix)
        self.compressors = [
            Compressor(build, name, layer, self.ratio) for name in config.compressors(layer)
        ]
        self.indexer = Indexer(build, config, layer) if config.has_indexer(layer) else None

    def _load_input_projections(self, build: BuildContext, prefix: str) -> None:
        read = build.read.matrix
        heads = build.shard.coords.tensor_share(self.config.num_attention_heads)
        q_rows = rows_of(heads, self.config.head_dim)
        self.q_and_kv = build.pack(
            [join_rows(read(f"{prefix}.q_a_proj.weight"), read(f"{prefix}.kv_proj.weight"))]
        )
        self.q_up = build.pack([read(f"{prefix}.q_b_proj.weight", rows=q_rows)])
        self.q_norm = build.vector(f"{prefix}.q_a_norm.weight")
        self.kv_norm = build.vector(f"{prefix}.kv_norm.weight")
        # Each head's query is normalised too, by a norm that has no weight.
        self.q_head_norm = torch.ones_like(self.kv_norm)
        self.sinks = build.vector(f"{prefix}.sinks")[heads.start : heads.stop]

    def _load_output_projections(self, build: BuildContext, prefix: str) -> None:
        """Each group of heads is projected down by itself, and then all are projected up."""
        read = build.read.matrix
        groups = build.shard.coords.tensor_share(self.config.o_groups)
        width = self.config.o_lora_rank
        self.o_groups = len(groups)
        down_matrices = (
            read(f"{prefix}.o_a_proj.weight", rows=range(group * width, (group + 1) * width))
            for group in groups
        )
        self.o_down = build.pack(down_matrices, len(groups))
        self.o_up = build.pack([read(f"{prefix}.o_b_proj.weight", columns=rows_of(groups, width))])

    def write_cache(
        self,
        activations: Activations,
        metadata: DeepseekV4Metadata | None,
        cache: KvCache,
        batch: Batch,
    ) -> Any:
        """Returns the input, the low-rank queries and the metadata. An idle replica has only x."""
        x = unquantised(activations)
        if metadata is None:
            return x, None, None
        kernels = self.kernels
        q_width = self.config.q_lora_rank
        eps = self.config.rms_norm_eps
        projected = kernels.linear(activations, self.q_and_kv)
        kv = kernels.rms_norm(projected[:, q_width:], self.kv_norm, eps)
        rotate_ends(kv[:, None], metadata.compress_cos_sin if self.ratio else metadata.cos_sin)
        write_slots(cache.entries(WINDOW_ENTRY, self.layer), metadata.window_slots[:, 0], kv)
        for compressor in self.compressors:
            compressor.write_cache(x, metadata, cache)
        q_low_rank = kernels.rms_norm(projected[:, :q_width], self.q_norm, eps)
        return x, q_low_rank, metadata

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        x, q_low_rank, metadata = queries
        if metadata is None:
            return torch.zeros_like(x)
        kernels = self.kernels
        config = self.config
        tokens = len(x)
        cos_sin = metadata.compress_cos_sin if self.ratio else metadata.cos_sin
        lengths = metadata.paged.positions + 1
        q = kernels.linear(q_low_rank, self.q_up).view(-1, config.head_dim)
        q = kernels.rms_norm(q, self.q_head_norm, config.rms_norm_eps)
        q = q.view(tokens, -1, config.head_dim)
        rotate_ends(q, cos_sin)

        sources = [(WINDOW_ENTRY, metadata.window_slots, lengths.clamp(max=config.sliding_window))]
        if self.ratio:
            if self.indexer:
                slots = self.indexer.select_slots(x, q_low_rank, metadata, cache)
            else:
                slots = metadata.hca_slots
            sources.append((COMPRESSOR, slots, (lengths // self.ratio).clamp(max=slots.shape[1])))
        out = self._attend_to_sources(q, sources, cache)

        # The values are the rotated keys, so the output is rotated back by the query's position.
        rotate_ends(out, torch.stack([cos_sin[..., 0], -cos_sin[..., 1]], -1))
        low_rank = kernels.linear_per_head(out.view(tokens, self.o_groups, -1), self.o_down)
        return kernels.linear(low_rank.flatten(1), self.o_up)

    def _attend_to_sources(
        self, q: Tensor, sources: list[tuple[str, Tensor, Tensor]], cache: KvCache
    ) -> Tensor:
        """Each source is a kind of entry, the slots that each query reads, and their counts."""
        outputs = []
        log_sums = []
        for name, slots, counts in sources:
            # The kernel is MLA's. Here the whole query acts as its latent part.
            no_rope = q[..., :0]
            entries = cache.entries(name, self.layer)
            output, log_sum = self.kernels.listed_attention(
                q, no_rope, entries, slots, counts, self.scale
            )
            outputs.append(output)
            log_sums.append(log_sum)
        # One softmax spans the sources and the attention sink, whose share adds nothing.
        log_sums.append(self.sinks.expand(len(q), -1))
        shares = torch.stack(log_sums).softmax(0)[..., None].to(q.dtype)
        out = outputs[0] * shares[0]
        if self.ratio:
            out.addcmul_(outputs[1], shares[1])
        return out
