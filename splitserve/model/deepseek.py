"""DeepSeek-V2, V3 and R1, as one rank's share of them."""

from typing import Any, Self

import torch
from torch import Tensor

from splitserve.kernels.interface import Kernels
from splitserve.model.attention import LatentAttention, absorbing_is_cheaper
from splitserve.model.batch import Batch
from splitserve.model.cache import KvCache
from splitserve.model.collectives import Collectives
from splitserve.model.config import ModelConfig
from splitserve.model.expert_exchange import ExpertExchange
from splitserve.model.feed_forward import FeedForward, MixtureOfExperts
from splitserve.model.parts import Parts
from splitserve.model.rope import Rope
from splitserve.model.share import Share
from splitserve.model.weights import Progress, WeightReader

_EMBEDDING = "model.embed_tokens.weight"


class Layer:
    def __init__(self, parts: Parts, index: int, exchange: ExpertExchange | None) -> None:
        prefix = f"model.layers.{index}"
        self.index = index
        self.attention_norm = parts.vector(f"{prefix}.input_layernorm.weight")
        self.attention = LatentAttention(parts, f"{prefix}.self_attn")
        self.feed_forward_norm = parts.vector(f"{prefix}.post_attention_layernorm.weight")
        self.feed_forward = (
            MixtureOfExperts(parts, f"{prefix}.mlp", parts.share.experts[index], exchange)
            if parts.config.has_experts(index)
            else FeedForward(parts, f"{prefix}.mlp", parts.config.intermediate_size)
        )


class DeepSeek:
    def __init__(
        self,
        parts: Parts,
        context_length: int,
        exchange: ExpertExchange | None = None,
        progress: Progress = lambda fraction: None,
    ) -> None:
        config, share = parts.config, parts.share
        self.config, self.kernels, self.place = config, parts.kernels, share.place
        self.collectives = parts.collectives
        self.rope = Rope(config, context_length, self.kernels.device)
        self.vocabulary = self.place.tensor_share(config.vocab_size)
        if self.place.is_first_stage:
            table = parts.read.matrix(_EMBEDDING, self.vocabulary)
            self.embedding = parts.keep(table.to(self.kernels.stored_type(table)).clone())
        self.layers = []
        for index in share.layers:
            self.layers.append(Layer(parts, index, exchange))
            progress(len(self.layers) / len(share.layers))
        if self.place.is_last_stage:
            self.norm = parts.vector("model.norm.weight")
            head = _EMBEDDING if config.tie_word_embeddings else "lm_head.weight"
            self.head = parts.pack([parts.read.matrix(head, self.vocabulary)])
        self.weight_bytes = parts.weight_bytes

    @classmethod
    def whole(
        cls, config: ModelConfig, kernels: Kernels[Any], read: WeightReader, context_length: int
    ) -> Self:
        share = Share.whole(config)
        collectives = Collectives(share.place, kernels.device)
        return cls(Parts(config, share, kernels, collectives, read), context_length)

    def absorbs(self, queries: int, context: int) -> bool:
        return absorbing_is_cheaper(self.config, queries, context)

    def expert_counts(self) -> dict[int, Tensor]:
        """The tokens routed to each expert so far, by layer."""
        return {
            layer.index: layer.feed_forward.token_counts
            for layer in self.layers
            if isinstance(layer.feed_forward, MixtureOfExperts)
        }

    def forward(self, batch: Batch, cache: KvCache) -> Tensor | None:
        """Caches the batch's tokens. The rank that samples gets the wanted logits, in float32."""
        hidden = None
        if not self.place.is_first_stage:
            hidden = self.collectives.receive_from_previous_stage(
                self.new_hidden(len(batch.tokens))
            )
        result = self.compute(batch, cache, hidden)
        if self.place.is_last_stage:
            return result
        assert result is not None
        self.collectives.send_to_next_stage(result)
        return None

    def new_hidden(self, tokens: int) -> Tensor:
        dtype, device = self.kernels.activation_dtype, self.kernels.device
        return torch.empty(tokens, self.config.hidden_size, dtype=dtype, device=device)

    def compute(self, batch: Batch, cache: KvCache, hidden: Tensor | None) -> Tensor | None:
        """This stage alone. It gives the next one's hidden states or, if it is the last, logits."""
        kernels, collectives, eps = self.kernels, self.collectives, self.config.rms_norm_eps
        turns = self.rope.turns(batch.positions)
        residual, update = self._embed(batch.tokens) if hidden is None else hidden, None
        for layer in self.layers:
            collectives.pulse += 1
            entries = cache.entries("latent", layer.index)
            x = kernels.rms_norm(residual, layer.attention_norm, eps, update)
            q = layer.attention.store(x, turns, entries, batch)
            if layer.index == self.config.num_hidden_layers - 1 and not batch.round.wants_logits:
                return None  # the rest would change no entry
            update = collectives.sum(layer.attention.attend(q, entries, batch))
            x = kernels.rms_norm(residual, layer.feed_forward_norm, eps, update)
            update = collectives.sum(layer.feed_forward(x, batch))
        if not self.place.is_last_stage:
            return residual if update is None else residual + update
        if not batch.logit_rows.numel():
            return None
        x = kernels.rms_norm(residual, self.norm, eps, update)
        logits = kernels.linear(x[batch.logit_rows], self.head)
        joined = collectives.gather_columns(logits, self.config.vocab_size)
        return None if joined is None else joined.float()

    def _embed(self, tokens: Tensor) -> Tensor:
        dtype = self.kernels.activation_dtype
        if self.place.layout.tp == 1:
            return self.embedding[tokens].to(dtype)
        rows = tokens - self.vocabulary.start
        held = rows.clamp(0, len(self.vocabulary) - 1)
        return self.collectives.sum(self.embedding[held].to(dtype) * (rows == held)[:, None])
