"""Multi-head latent attention. Only the latent and the shared RoPE key are cached."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from splitserve.kernels.formats.matrix import Matrix, join_rows
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Attention, Decoder
from splitserve.models.deepseek_v3.config import LATENT_NORM_EPS, DeepseekV3Config
from splitserve.models.layers.rope import interleaving


class MlaAttention:
    def __init__(self, build: BuildContext, layer: int) -> None:
        config, prefix, self.layer = build.config, f"model.layers.{layer}.self_attn", layer
        assert isinstance(config, DeepseekV3Config)
        heads = build.shard.coords.tensor_share(config.num_attention_heads)
        self.kernels, self.scale = build.kernels, config.softmax_scale
        self.heads, self.nope = len(heads), config.qk_nope_head_dim
        self.head_shape = self.heads, config.qk_head_dim

        def read(name: str, **cut: Any) -> Matrix:
            return build.read.matrix(f"{prefix}.{name}.weight", **cut)

        def of_heads(width: int) -> range:
            return range(heads.start * width, heads.stop * width)

        q_name = "q_b_proj" if config.q_lora_rank else "q_proj"
        q = _interleaved(config, read(q_name, rows=of_heads(config.qk_head_dim)), self.heads)
        self.q_up = None
        if config.q_lora_rank:
            self.q_norm = build.vector(f"{prefix}.q_a_layernorm.weight")
            self.q_up, q = build.pack([q]), read("q_a_proj")
        self.q_width = q.shape[0]
        self.q_and_kv = build.pack(
            [join_rows(q, _interleaved(config, read("kv_a_proj_with_mqa"), 1))]
        )
        self.kv_norm = build.vector(f"{prefix}.kv_a_layernorm.weight")

        both = self.nope + config.v_head_dim
        keys = [range(head * both, head * both + self.nope) for head in heads]
        values = [range(rows.stop, rows.start + both) for rows in keys]
        self.key_up = build.pack((read("kv_b_proj", rows=rows) for rows in keys), self.heads)
        self.key_absorb = build.pack(
            (read("kv_b_proj", rows=rows, transposed=True) for rows in keys), self.heads
        )
        self.value_up = build.pack((read("kv_b_proj", rows=rows) for rows in values), self.heads)
        self.value_width = config.v_head_dim
        self.out = build.pack([read("o_proj", columns=of_heads(config.v_head_dim))])

    def store(self, x: Tensor, cos_sin: Tensor, cache: KvCache, batch: Batch) -> Any:
        return self._project(x, cos_sin, cache, batch)[0]

    def attend(self, q: Any, cache: KvCache, batch: Batch) -> Tensor:
        return self._attend(q, cache, batch, None)

    def _project(
        self, x: Tensor, cos_sin: Tensor, cache: KvCache, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Caches the entries. Returns the queries, [T, H, nope + rope], and their low-rank form."""
        kernels, entries = self.kernels, cache.entries("latent", self.layer)
        projected = kernels.linear(x, self.q_and_kv)
        q = low_rank = projected[:, : self.q_width]
        if self.q_up is not None:
            low_rank = kernels.rms_norm(q, self.q_norm, LATENT_NORM_EPS)
            q = kernels.linear(low_rank, self.q_up)
        q, kv = q.view(x.shape[0], *self.head_shape), projected[:, self.q_width :]
        kernels.rope_and_cache(q, kv, self.kv_norm, LATENT_NORM_EPS, cos_sin, entries, batch.slots)
        return q, low_rank

    def _attend(
        self, q: Tensor, kv: KvCache, batch: Batch, listed: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """`listed` has the slots that absorbed queries are to read, and their counts."""
        cache = kv.entries("latent", self.layer)
        values = []
        split = 0
        if batch.absorbed:
            split = batch.absorbed.positions.shape[0]
            values.append(self._absorbed(q[:split], cache, batch.absorbed, listed))
        if batch.expanded:
            values.append(self._expanded(q[split:], cache, batch.expanded))
        if not values:
            values.append(q.new_empty(0, self.heads, self.value_width))
        joined = values[0] if len(values) == 1 else torch.cat(values)
        return self.kernels.linear(joined.flatten(1), self.out)

    def _absorbed(
        self,
        q: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        listed: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        kernels, q_rope = self.kernels, q[..., self.nope :]
        q_latent = kernels.linear_per_head(q[..., : self.nope], self.key_absorb)
        if listed:
            latents, _ = kernels.listed_attention(q_latent, q_rope, cache, *listed, self.scale)
        else:
            latents = kernels.absorbed_attention(q_latent, q_rope, cache, metadata, self.scale)
        return kernels.linear_per_head(latents, self.value_up)

    def _expanded(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self.kernels.expanded_attention(
            q, self.key_up, self.value_up, cache, metadata, self.scale
        )


class DeepseekV3Model(Decoder):
    attention: ClassVar[type[Attention]] = MlaAttention
    can_expand = True
    config: DeepseekV3Config

    def absorbs(self, queries: int, context: int) -> bool:
        """Absorbing projects each query. Expanding projects each key, but compares less."""
        config, pairs = self.config, queries * (context - queries / 2)
        projection = config.kv_lora_rank * (config.qk_nope_head_dim + config.v_head_dim)
        absorbed = queries * projection + pairs * (2 * config.kv_lora_rank + config.rope_width)
        expanded = context * projection + pairs * (config.qk_head_dim + config.v_head_dim)
        return queries == 1 or absorbed < expanded


def _interleaved(config: DeepseekV3Config, matrix: Matrix, heads: int) -> Matrix:
    if config.rope_interleave:
        return matrix
    return matrix[interleaving(matrix.shape[0], heads, config.rope_width)]
