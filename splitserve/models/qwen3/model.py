"""Grouped-query attention that normalises each head's query and key before RoPE."""

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations
from splitserve.models.build_context import BuildContext
from splitserve.models.layers.rope import interleaving_order
from splitserve.models.llama.model import GroupedQueryAttention, LlamaModel


class NormalisedAttention(GroupedQueryAttention):
    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__(build, layer)
        prefix = f"model.layers.{layer}.self_attn"
        self.eps = build.config.rms_norm_eps
        q_weights = build.read.vector(f"{prefix}.q_norm.weight").expand(self.heads, -1)
        k_weights = build.read.vector(f"{prefix}.k_norm.weight").expand(self.kv_heads, -1)
        # A head's values are interleaved for RoPE, so their weights must be too.
        order = interleaving_order(self.head_dim, 1, self.head_dim)
        self.norm_weights = build.keep(torch.cat([q_weights, k_weights])[:, order])
        self.unit_weight = build.keep(torch.ones(self.head_dim))

    def _project(self, x: Activations) -> Tensor:
        qkv = super()._project(x)
        # One call normalises every head. The values' results are then left unused.
        normalised = self.kernels.rms_norm(qkv.flatten(0, 1), self.unit_weight, self.eps)
        queries_and_keys = normalised.view(qkv.shape)[:, : -self.kv_heads]
        qkv[:, : -self.kv_heads] = queries_and_keys * self.norm_weights
        return qkv


class Qwen3Model(LlamaModel):
    attention_class = NormalisedAttention
