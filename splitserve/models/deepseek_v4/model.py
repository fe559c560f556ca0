"""DeepSeek-V4. One vector is key and value for all heads. A token attends to a window of those,
and to entries that each stand for a group of tokens: all of them, or those that an indexer selects.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.formats.matrix import Matrix, join_rows
from splitserve.kernels.interface import AttentionMetadata, Compression
from splitserve.kernels.plain import rotate_ends, write_slots
from splitserve.kvcache.spec import WINDOW
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.decoder import Decoder
from splitserve.models.deepseek_v4.config import DeepseekV4Config
from splitserve.models.deepseek_v4.hyper_connections import HyperLayer, Mixer
from splitserve.models.layers.rope import Rope


@dataclass(frozen=True)
class DeepseekV4Metadata:
    metadata: AttentionMetadata
    recent: Tensor  # [T, reach]: the window slots of each token and of those before it
    cos_sin: dict[bool, Tensor]  # by whether a layer compresses
    groups: dict[int, tuple[Tensor, Tensor]]  # by ratio: the turns and slot of a token's group
    heavy: Tensor  # the slots of all heavily compressed entries


class Compressor:
    def __init__(self, build: BuildContext, prefix: str, name: str, layer: int) -> None:
        self._kernels, self._name, self._layer = build.kernels, name, layer
        values, gates = (
            build.read.matrix(f"{prefix}.{name}.{n}_proj.weight") for n in ("kv", "gate")
        )
        self._project = build.pack([join_rows(values, gates)])
        bias, norm = (
            build.vector(f"{prefix}.{name}.{n}") for n in ("position_bias", "kv_norm.weight")
        )
        self._how = Compression(bias, norm, build.config.rms_norm_eps)

    def store(self, x: Tensor, where: DeepseekV4Metadata, cache: KvCache) -> None:
        raw, entries = (cache.entries(n, self._layer) for n in (f"raw {self._name}", self._name))
        write_slots(raw, where.recent[:, 0], self._kernels.linear(x, self._project))
        cos_sin, slots = where.groups[len(self._how.bias)]
        positions = where.metadata.positions
        self._kernels.compress(self._how, raw, where.recent, positions, cos_sin, entries, slots)


class CompressedAttention:
    def __init__(self, build: BuildContext, layer: int) -> None:
        config, prefix, coords = build.config, f"model.layers.{layer}.self_attn", build.shard.coords
        assert isinstance(config, DeepseekV4Config)
        self.config, self.kernels, self.layer = config, build.kernels, layer
        self.ratio, width, rank = config.ratio(layer), config.head_dim, config.o_lora_rank
        heads, groups = map(coords.tensor_share, [config.num_attention_heads, config.o_groups])

        def read(name: str, **cut: Any) -> Matrix:
            return build.read.matrix(f"{prefix}.{name}.weight", **cut)

        self.q_and_kv = build.pack([join_rows(read("q_a_proj"), read("kv_proj"))])
        self.q_up = build.pack(
            [read("q_b_proj", rows=range(heads.start * width, heads.stop * width))]
        )
        self.q_norm, self.kv_norm = (
            build.vector(f"{prefix}.{n}_norm.weight") for n in ("q_a", "kv")
        )
        self.ones = torch.ones_like(self.kv_norm)
        self.sinks = build.vector(f"{prefix}.sinks")[heads.start : heads.stop]
        lowering = (read("o_a_proj", rows=range(g * rank, (g + 1) * rank)) for g in groups)
        self.out_down, self.groups = build.pack(lowering, len(groups)), len(groups)
        self.out_up = build.pack(
            [read("o_b_proj", columns=range(groups.start * rank, groups.stop * rank))]
        )
        self.compressors = [Compressor(build, prefix, n, layer) for n in config.compressors(layer)]
        self.indexer = []
        if "indexer" in config.compressors(layer):
            self.indexer = [build.pack([read(f"indexer.{n}_proj")]) for n in ("q_b", "weights")]

    def store(
        self, x: Tensor, where: DeepseekV4Metadata | None, cache: KvCache, batch: Batch
    ) -> Any:
        if where is None:
            return x, None, None
        kernels, rank, eps = self.kernels, len(self.q_norm), self.config.rms_norm_eps
        projected = kernels.linear(x, self.q_and_kv)
        entries = kernels.rms_norm(projected[:, rank:], self.kv_norm, eps)
        rotate_ends(entries[:, None], where.cos_sin[bool(self.ratio)])
        write_slots(cache.entries("window", self.layer), where.recent[:, 0], entries)
        for compressor in self.compressors:
            compressor.store(x, where, cache)
        return x, kernels.rms_norm(projected[:, :rank], self.q_norm, eps), where

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        (x, low_rank, where), kernels, width = queries, self.kernels, self.config.head_dim
        if where is None:
            return torch.zeros_like(x)
        cos_sin, known = where.cos_sin[bool(self.ratio)], where.metadata.positions + 1
        q = kernels.linear(low_rank, self.q_up).view(-1, width)
        q = kernels.rms_norm(q, self.ones, self.config.rms_norm_eps).view(len(x), -1, width)
        rotate_ends(q, cos_sin)
        sources = {"window": (where.recent, known.clamp(max=self.config.sliding_window))}
        if self.ratio:
            slots = self._select(x, low_rank, where, cache) if self.indexer else where.heavy
            sources["compressor"] = slots, (known // self.ratio).clamp(max=slots.shape[1])
        build = [
            kernels.listed_attention(
                q, q[..., :0], cache.entries(name, self.layer), *listed, width**-0.5
            )
            for name, listed in sources.items()
        ]
        # One softmax spans both sources and the sink, which takes its share and adds nothing.
        masses = [*(log_mass for _, log_mass in build), self.sinks.expand(len(x), -1)]
        shares = torch.stack(masses).softmax(0)[..., None].to(q.dtype)
        out = build[0][0] * shares[0]
        if self.ratio:
            out.addcmul_(build[1][0], shares[1])
        rotate_ends(
            out, torch.stack([cos_sin[..., 0], -cos_sin[..., 1]], -1)
        )  # values were turned too
        lowered = kernels.linear_per_head(out.view(len(x), self.groups, -1), self.out_down)
        return kernels.linear(lowered.flatten(1), self.out_up)

    def _select(
        self, x: Tensor, low_rank: Tensor, where: DeepseekV4Metadata, cache: KvCache
    ) -> Tensor:
        kernels, config, size = self.kernels, self.config, cache.spec.block_size
        q = kernels.linear(low_rank, self.indexer[0]).unflatten(1, (config.index_n_heads, -1))
        rotate_ends(q, where.cos_sin[True])
        chosen = kernels.select_entries(
            q,
            kernels.linear(x, self.indexer[1]).float(),
            cache.entries("indexer", self.layer),
            where.metadata,
            config.index_topk,
            self.ratio,
            size,
        )
        return where.metadata.slots(chosen, self.ratio, size)


class DeepseekV4Model(Decoder):
    attention = CompressedAttention
    layer = HyperLayer
    config: DeepseekV4Config

    def __init__(
        self,
        build: BuildContext,
        context_length: int,
        exchange: ExpertExchange | None,
        progress: Progress,
    ) -> None:
        super().__init__(build, context_length, exchange, progress)
        config, device = self.config, self.kernels.device
        self._far_rope = Rope(config, context_length, device, config.compress_rope)
        self._back = torch.arange(config.reach, dtype=torch.int32, device=device)
        if self.coords.is_last_stage:
            self._mixer = Mixer(build, "model.hc_head.hc_")

    def locate(self, batch: Batch, cache: KvCache) -> DeepseekV4Metadata | None:
        """None for an idle replica."""
        metadata, tables, size = (
            batch.absorbed,
            batch.window_tables.get(WINDOW),
            cache.spec.block_size,
        )
        if metadata is None or tables is None:
            return None
        positions, sequences, config = (
            metadata.positions,
            metadata.sequence_of[:, None],
            self.config,
        )
        earlier = (positions[:, None] - self._back).clamp(min=0)
        recent = (
            tables[sequences, 1 + earlier // size - tables[sequences, 0]] * size + earlier % size
        )
        groups = {
            ratio: (
                self._far_rope.cos_sin(positions - positions % ratio),
                metadata.slots(positions[:, None] // ratio, ratio, size)[:, 0],
            )
            for ratio in (config.indexed_ratio, config.heavy_ratio)
        }
        most = max(1, metadata.block_tables.shape[1] * size // config.heavy_ratio)
        every = torch.arange(most, dtype=torch.int32, device=positions.device)
        cos_sin = {False: self.rope.cos_sin(positions), True: self._far_rope.cos_sin(positions)}
        return DeepseekV4Metadata(
            metadata, recent, cos_sin, groups, metadata.slots(every[None], config.heavy_ratio, size)
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens).repeat(1, self.config.hc_mult)

    def conclude(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return super().conclude(self._mixer.read(residual)[0], None)
