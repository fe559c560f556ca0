"""What every family shares: one rank's part of the embedding, the layers and the head."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.interface import Kernels
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.layers.feed_forward import FeedForward, MixtureOfExperts
from splitserve.models.layers.rope import Rope

_EMBEDDING = "model.embed_tokens.weight"


class Attention(Protocol):
    """A rank has some of the heads and all of the cache, which therefore needs no re-sharding."""

    def __init__(self, build: BuildContext, layer: int) -> None: ...

    def store(self, x: Tensor, where: Any, cache: KvCache, batch: Batch) -> Any:
        """Caches the tokens' entries, and returns their queries. `where` is from `locate`."""

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        """This rank's term of a sum over the tensor-parallel ranks."""


class Layer:
    """Each sum onto the residual is left to the next norm, which does both in one pass."""

    def __init__(
        self, build: BuildContext, index: int, exchange: ExpertExchange | None, attention: Attention
    ) -> None:
        prefix, config = f"model.layers.{index}", build.config
        self.index, self.attention = index, attention
        self.kernels, self.collectives, self.config = build.kernels, build.collectives, config
        self.attention_norm = build.vector(f"{prefix}.input_layernorm.weight")
        self.feed_forward_norm = build.vector(f"{prefix}.post_attention_layernorm.weight")
        self.feed_forward = (
            MixtureOfExperts(build, f"{prefix}.mlp", index, exchange)
            if config.has_experts(index)
            else FeedForward(build, f"{prefix}.mlp", config.intermediate_size)
        )

    def begin(
        self, residual: Tensor, update: Tensor | None, where: Any, cache: KvCache, batch: Batch
    ) -> Any:
        """As much of the layer as its cache entries need."""
        x = self.kernels.rms_norm(residual, self.attention_norm, self.config.rms_norm_eps, update)
        return self.attention.store(x, where, cache, batch)

    def finish(self, residual: Tensor, begun: Any, cache: KvCache, batch: Batch) -> Tensor | None:
        """Returns what is yet to be added to the residual."""
        update = self._whole(self.attention.attend(begun, cache, batch))
        x = self.kernels.rms_norm(
            residual, self.feed_forward_norm, self.config.rms_norm_eps, update
        )
        return self._whole(self.feed_forward(x, batch))

    def _whole(self, term: Tensor) -> Tensor:
        return _scaled(self.collectives.sum(term), self.config.residual_multiplier)


class MtpLayer:
    """The MTP layer. From a token's final state and its successor, it guesses the next after."""

    def __init__(self, build: BuildContext, layer: Layer) -> None:
        prefix, self.layer = f"model.layers.{layer.index}", layer
        names = "enorm", "hnorm", "shared_head.norm"
        *self._input_norms, self.norm = (build.vector(f"{prefix}.{n}.weight") for n in names)
        self._join = build.pack([build.read.matrix(f"{prefix}.eh_proj.weight")])

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        kernels, eps = self.layer.kernels, self.layer.config.rms_norm_eps
        inputs = zip([embedded, states], self._input_norms, strict=True)
        halves = [kernels.rms_norm(x, weight, eps) for x, weight in inputs]
        return kernels.linear(torch.cat(halves, 1), self._join)


class Decoder:
    attention: ClassVar[type[Attention]]
    layer: ClassVar[type[Layer]] = Layer
    can_expand: ClassVar[bool] = False

    def __init__(
        self,
        build: BuildContext,
        context_length: int,
        exchange: ExpertExchange | None,
        progress: Progress,
    ) -> None:
        config, shard, self._parts = build.config, build.shard, build
        self.kernels: Kernels[Any] = build.kernels
        self.config, self.coords, self.collectives = config, shard.coords, build.collectives
        self.rope = Rope(config, context_length, self.kernels.device)
        self.vocabulary = self.coords.tensor_share(config.vocab_size)
        has_mtp_layer = config.num_hidden_layers in shard.layers
        if self.coords.is_first_stage or has_mtp_layer:
            table = build.read.matrix(_EMBEDDING, self.vocabulary)
            self.embedding = build.keep(table.to(self.kernels.stored_type(table)).clone())
            del table
        if self.coords.is_last_stage:  # before the layers, as it is the most that is mapped at once
            self.norm = build.vector("model.norm.weight")
            head = _EMBEDDING if config.tie_word_embeddings else "lm_head.weight"
            self.head = build.pack([build.read.matrix(head, self.vocabulary)])
        self.layers = []
        for index in shard.layers:
            self.layers.append(self.layer(build, index, exchange, self.attention(build, index)))
            progress(len(self.layers) / len(shard.layers))
        self.mtp_layer = MtpLayer(build, self.layers.pop()) if has_mtp_layer else None
        self.final_states: Tensor | None = None  # if set, each step leaves them here

    @property
    def weight_bytes(self) -> int:
        return self._parts.weight_bytes

    def absorbs(self, queries: int, context: int) -> bool:
        """Whether such a chunk goes in a batch's first part."""
        return True

    def locate(self, batch: Batch, cache: KvCache) -> Any:
        """What all layers need to know of the tokens' positions."""
        return self.rope.cos_sin(batch.positions)

    def expert_counts(self) -> dict[int, Tensor]:
        """The tokens routed to each expert so far, by layer."""
        return {
            layer.index: layer.feed_forward.token_counts
            for layer in self.layers
            if isinstance(layer.feed_forward, MixtureOfExperts)
        }

    def reset_expert_counts(self) -> None:
        for counts in self.expert_counts().values():
            counts.zero_()

    def keep_final_states(self, tokens: int) -> Tensor:
        """Returns a buffer in which each step, from now on, leaves its tokens' final states."""
        self.final_states = self.new_hidden(tokens)
        return self.final_states

    def forward(self, batch: Batch, cache: KvCache) -> Tensor | None:
        """Caches the batch's tokens. The rank that samples gets the wanted logits, in float32."""
        hidden = None
        if not self.coords.is_first_stage:
            hidden = self.collectives.receive_from_previous_stage(
                self.new_hidden(len(batch.tokens))
            )
        result = self.compute(batch, cache, hidden)
        if self.coords.is_last_stage:
            return result
        assert result is not None
        self.collectives.send_to_next_stage(result)
        return None

    def new_hidden(self, tokens: int) -> Tensor:
        dtype, device = self.kernels.activation_dtype, self.kernels.device
        return torch.empty(tokens, self.config.residual_width, dtype=dtype, device=device)

    def compute(self, batch: Batch, cache: KvCache, hidden: Tensor | None) -> Tensor | None:
        """This stage alone. It gives the next one's hidden states or, if it is the last, logits."""
        residual = self.embed(batch.tokens) if hidden is None else hidden
        update = self._run(self.layers, residual, batch, cache)
        if not self.coords.is_last_stage:
            return residual if update is None else residual + update
        if not batch.logit_rows.numel() and self.final_states is None:
            return None
        states = self.conclude(residual, update)
        if self.final_states is not None:
            self.final_states[: len(states)] = states
        return self._logits(states, batch)

    def predict(self, batch: Batch, cache: KvCache, states: Tensor) -> tuple[Tensor | None, Tensor]:
        """Runs the MTP layer, whose tokens are the successors of those that gave `states`."""
        assert self.mtp_layer
        residual = self.mtp_layer.join(self.embed(batch.tokens), states)
        update = self._run([self.mtp_layer.layer], residual, batch, cache)
        if batch.logit_rows.numel():
            norm, eps = self.mtp_layer.norm, self.config.rms_norm_eps
            states = self.kernels.rms_norm(residual, norm, eps, update)
        return self._logits(states, batch), states

    def embed(self, tokens: Tensor) -> Tensor:
        dtype, multiplier = self.kernels.activation_dtype, self.config.embedding_multiplier
        if self.coords.layout.tp == 1:
            return _scaled(self.embedding[tokens].to(dtype), multiplier)
        rows = tokens - self.vocabulary.start
        held = rows.clamp(0, len(self.vocabulary) - 1)
        term = self.embedding[held].to(dtype) * (rows == held)[:, None]
        return _scaled(self.collectives.sum(term), multiplier)

    def conclude(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self.kernels.rms_norm(residual, self.norm, self.config.rms_norm_eps, update)

    def _run(
        self, layers: Sequence[Layer], residual: Tensor, batch: Batch, cache: KvCache
    ) -> Tensor | None:
        where, update = self.locate(batch, cache), None
        for layer in layers:
            self.collectives.pulse += 1
            begun = layer.begin(residual, update, where, cache, batch)
            if layer.index == self.config.layer_count - 1 and not batch.step_shape.wants_logits:
                return None  # the rest would change no entry
            update = layer.finish(residual, begun, cache, batch)
        return update

    def _logits(self, states: Tensor, batch: Batch) -> Tensor | None:
        if not batch.logit_rows.numel():
            return None
        logits = self.kernels.linear(states[batch.logit_rows], self.head)
        joined = self.collectives.gather_columns(logits, self.config.vocab_size)
        return None if joined is None else _scaled(joined.float(), 1 / self.config.logits_scaling)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
