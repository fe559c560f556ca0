"""Multi-head latent attention. Only the latent and the shared RoPE key are cached."""

from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.interface import Kernels, Pages
from splitserve.model.batch import Batch
from splitserve.model.config import LATENT_NORM_EPS, ModelConfig
from splitserve.model.weights import WeightReader


def absorbing_is_cheaper(config: ModelConfig, queries: int, context: int) -> bool:
    """Absorbing projects each query. Expanding projects each key, but compares fewer numbers."""
    projection = config.kv_lora_rank * (config.qk_nope_head_dim + config.v_head_dim)
    pairs = queries * (context - queries / 2)
    absorbed = queries * projection + pairs * (2 * config.kv_lora_rank + config.qk_rope_head_dim)
    expanded = context * projection + pairs * (config.qk_head_dim + config.v_head_dim)
    return queries == 1 or absorbed < expanded


class LatentAttention:
    def __init__(
        self, config: ModelConfig, kernels: Kernels[Any], read: WeightReader, prefix: str
    ) -> None:
        self.kernels = kernels
        self.heads, self.nope = config.num_attention_heads, config.qk_nope_head_dim
        self.scale = config.softmax_scale

        kv_down = _interleaved(config, read(f"{prefix}.kv_a_proj_with_mqa.weight"), 1)
        if config.q_lora_rank is None:
            q_first = _interleaved(config, read(f"{prefix}.q_proj.weight"), self.heads)
            self.q_up = None
        else:
            q_first = read(f"{prefix}.q_a_proj.weight")
            self.q_norm = read.vector(f"{prefix}.q_a_layernorm.weight")
            self.q_up = kernels.pack(
                [_interleaved(config, read(f"{prefix}.q_b_proj.weight"), self.heads)]
            )
        self.q_width = len(q_first)
        self.q_and_kv = kernels.pack([torch.cat([q_first, kv_down])])
        self.kv_norm = read.vector(f"{prefix}.kv_a_layernorm.weight")

        kv_up = read(f"{prefix}.kv_b_proj.weight").view(self.heads, -1, config.kv_lora_rank)
        self.key_up = kernels.pack(kv_up[:, : self.nope], self.heads)
        self.key_absorb = kernels.pack(kv_up[:, : self.nope].transpose(1, 2), self.heads)
        self.value_up = kernels.pack(kv_up[:, self.nope :], self.heads)
        self.out = kernels.pack([read(f"{prefix}.o_proj.weight")])

    def store(self, x: Tensor, turns: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Caches the tokens' entries and returns their queries, [T, H, nope + rope]."""
        kernels = self.kernels
        projected = kernels.linear(x, self.q_and_kv)
        q, kv = projected[:, : self.q_width], projected[:, self.q_width :]
        if self.q_up is not None:
            q = kernels.linear(kernels.rms_norm(q, self.q_norm, LATENT_NORM_EPS), self.q_up)
        q = q.view(x.shape[0], self.heads, -1)
        kernels.rope_and_cache(q, kv, self.kv_norm, LATENT_NORM_EPS, turns, cache, batch.slots)
        return q

    def attend(self, q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        values = []
        split = 0
        if batch.absorbed:
            split = batch.absorbed.positions.shape[0]
            values.append(self._absorbed(q[:split], cache, batch.absorbed))
        if batch.expanded:
            values.append(self._expanded(q[split:], cache, batch.expanded))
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


def _interleaved(config: ModelConfig, matrix: Tensor, heads: int) -> Tensor:
    """Orders each head's RoPE rows so that the two that turn together are neighbours."""
    if config.rope_interleave:
        return matrix
    rope = config.qk_rope_head_dim
    rows = torch.arange(len(matrix)).view(heads, -1)
    rows[:, -rope:] = rows[:, -rope:].reshape(heads, 2, -1).transpose(1, 2).flatten(1).clone()
    return matrix[rows.flatten()]
