"""DeepSeek-V2, V3 and R1."""

from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.interface import Kernels
from splitserve.model.attention import LatentAttention, absorbing_is_cheaper
from splitserve.model.batch import Batch
from splitserve.model.cache import KvCache
from splitserve.model.config import ModelConfig
from splitserve.model.feed_forward import FeedForward, MixtureOfExperts
from splitserve.model.rope import Rope
from splitserve.model.weights import WeightReader


class Layer:
    def __init__(
        self, config: ModelConfig, kernels: Kernels[Any], read: WeightReader, index: int
    ) -> None:
        prefix = f"model.layers.{index}"
        self.index = index
        self.attention_norm = read.vector(f"{prefix}.input_layernorm.weight")
        self.attention = LatentAttention(config, kernels, read, f"{prefix}.self_attn")
        self.feed_forward_norm = read.vector(f"{prefix}.post_attention_layernorm.weight")
        self.feed_forward = (
            MixtureOfExperts(config, kernels, read, f"{prefix}.mlp")
            if config.has_experts(index)
            else FeedForward(kernels, read, f"{prefix}.mlp")
        )


class DeepSeek:
    def __init__(
        self, config: ModelConfig, kernels: Kernels[Any], read: WeightReader, context_length: int
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.rope = Rope(config, context_length)
        self.embedding = read("model.embed_tokens.weight").clone()
        self.layers = [Layer(config, kernels, read, i) for i in range(config.num_hidden_layers)]
        self.norm = read.vector("model.norm.weight")
        self.head = kernels.pack(
            [self.embedding if config.tie_word_embeddings else read("lm_head.weight")]
        )

    def absorbs(self, queries: int, context: int) -> bool:
        return absorbing_is_cheaper(self.config, queries, context)

    def forward(self, batch: Batch, cache: KvCache) -> Tensor:
        """Caches the batch's tokens and returns float32 logits for `batch.logit_rows`."""
        kernels, eps = self.kernels, self.config.rms_norm_eps
        turns = self.rope.turns(batch.positions)
        residual = self.embedding[batch.tokens].to(kernels.activation_dtype)
        update = None
        for layer in self.layers:
            entries = cache.entries("latent", layer.index)
            x = kernels.rms_norm(residual, layer.attention_norm, eps, update)
            q = layer.attention.store(x, turns, entries, batch)
            if layer is self.layers[-1] and not batch.logit_rows.numel():
                return torch.empty(0, self.config.vocab_size)  # the rest would change no entry
            update = layer.attention.attend(q, entries, batch)
            x = kernels.rms_norm(residual, layer.feed_forward_norm, eps, update)
            update = layer.feed_forward(x)
        x = kernels.rms_norm(residual, self.norm, eps, update)
        return kernels.linear(x[batch.logit_rows], self.head).float()
