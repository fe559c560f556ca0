"""Multi-head latent attention. Only the latent and the shared RoPE key are cached."""

from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.fp8 import Matrix, join_rows
from splitserve.kernels.interface import Pages
from splitserve.model.batch import Batch
from splitserve.model.config import LATENT_NORM_EPS, ModelConfig
from splitserve.model.parts import Parts


def absorbing_is_cheaper(config: ModelConfig, queries: int, context: int) -> bool:
    """Absorbing projects each query. Expanding projects each key, but compares fewer numbers."""
    projection = config.kv_lora_rank * (config.qk_nope_head_dim + config.v_head_dim)
    pairs = queries * (context - queries / 2)
    absorbed = queries * projection + pairs * (2 * config.kv_lora_rank + config.qk_rope_head_dim)
    expanded = context * projection + pairs * (config.qk_head_dim + config.v_head_dim)
    return queries == 1 or absorbed < expanded


class LatentAttention:
    """A rank has some of the heads and all of the latent, so its cache needs no re-sharding."""

    def __init__(self, parts: Parts, prefix: str) -> None:
        config, heads = (
            parts.config,
            parts.share.place.tensor_share(parts.config.num_attention_heads),
        )
        self.kernels, self.scale = parts.kernels, config.softmax_scale
        self.heads, self.nope = len(heads), config.qk_nope_head_dim
        self.head_shape = self.heads, config.qk_head_dim

        def read(name: str, **cut: Any) -> Matrix:
            return parts.read.matrix(f"{prefix}.{name}.weight", **cut)

        def of_heads(width: int) -> range:
            return range(heads.start * width, heads.stop * width)

        q_name = "q_b_proj" if config.q_lora_rank else "q_proj"
        q = _interleaved(config, read(q_name, rows=of_heads(config.qk_head_dim)), self.heads)
        self.q_up = None
        if config.q_lora_rank:
            self.q_norm = parts.vector(f"{prefix}.q_a_layernorm.weight")
            self.q_up, q = parts.pack([q]), read("q_a_proj")
        self.q_width = q.shape[0]
        self.q_and_kv = parts.pack(
            [join_rows(q, _interleaved(config, read("kv_a_proj_with_mqa"), 1))]
        )
        self.kv_norm = parts.vector(f"{prefix}.kv_a_layernorm.weight")

        both = self.nope + config.v_head_dim
        keys = [range(head * both, head * both + self.nope) for head in heads]
        values = [range(rows.stop, rows.start + both) for rows in keys]
        self.key_up = parts.pack((read("kv_b_proj", rows=rows) for rows in keys), self.heads)
        self.key_absorb = parts.pack(
            (read("kv_b_proj", rows=rows, transposed=True) for rows in keys), self.heads
        )
        self.value_up = parts.pack((read("kv_b_proj", rows=rows) for rows in values), self.heads)
        self.value_width = config.v_head_dim
        self.out = parts.pack([read("o_proj", columns=of_heads(config.v_head_dim))])

    def store(self, x: Tensor, turns: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Caches the tokens' entries and returns their queries, [T, H, nope + rope]."""
        kernels = self.kernels
        projected = kernels.linear(x, self.q_and_kv)
        q, kv = projected[:, : self.q_width], projected[:, self.q_width :]
        if self.q_up is not None:
            q = kernels.linear(kernels.rms_norm(q, self.q_norm, LATENT_NORM_EPS), self.q_up)
        q = q.view(x.shape[0], *self.head_shape)
        kernels.rope_and_cache(q, kv, self.kv_norm, LATENT_NORM_EPS, turns, cache, batch.slots)
        return q

    def attend(self, q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """This rank's term of a sum over the tensor-parallel ranks."""
        values = []
        split = 0
        if batch.absorbed:
            split = batch.absorbed.positions.shape[0]
            values.append(self._absorbed(q[:split], cache, batch.absorbed))
        if batch.expanded:
            values.append(self._expanded(q[split:], cache, batch.expanded))
        if not values:
            values.append(q.new_empty(0, self.heads, self.value_width))
        joined = values[0] if len(values) == 1 else torch.cat(values)
        return self.kernels.linear(joined.flatten(1), self.out)

    def _absorbed(self, q: Tensor, cache: Tensor, pages: Pages) -> Tensor:
        kernels = self.kernels
        q_latent = kernels.linear_per_head(q[..., : self.nope], self.key_absorb)
        latents = kernels.absorbed_attention(
            q_latent, q[..., self.nope :], cache, pages, self.scale
        )
        return kernels.linear_per_head(latents, self.value_up)

    def _expanded(self, q: Tensor, cache: Tensor, pages: Pages) -> Tensor:
        return self.kernels.expanded_attention(
            q, self.key_up, self.value_up, cache, pages, self.scale
        )


def _interleaved(config: ModelConfig, matrix: Matrix, heads: int) -> Matrix:
    """Orders each head's RoPE rows so that the two that turn together are neighbours."""
    if config.rope_interleave:
        return matrix
    rope = config.qk_rope_head_dim
    rows = torch.arange(matrix.shape[0]).view(heads, -1)
    rows[:, -rope:] = rows[:, -rope:].reshape(heads, 2, -1).transpose(1, 2).flatten(1).clone()
    return matrix[rows.flatten()]
