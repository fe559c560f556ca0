"""What every family shares: one rank's part of the embedding, the layers and the head.

A step goes through a `Decoder` like this:

1. The first pipeline stage embeds the tokens. Each later stage receives the residual instead.
2. `attention_metadata` works out, once, what all layers need to know of the tokens' positions.
3. Each layer writes its cache entries, and then computes its attention and feed-forward outputs.
4. The last stage computes the wanted logits. Each earlier stage sends the residual on.

Decode steps are captured as graphs, so nothing here may read a tensor's values on the host.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.activations import Activations
from splitserve.kernels.interface import Kernels
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.layers.feed_forward import FeedForward, MixtureOfExperts
from splitserve.models.layers.rope import Rope
from splitserve.models.precision import Precision
from splitserve.models.tensors import EMBEDDING, FINAL_NORM, LM_HEAD


class Attention(Protocol):
    """A rank has some of the heads and all of the cache, which therefore needs no re-sharding."""

    def __init__(self, build: BuildContext, layer: int) -> None: ...

    def write_cache(self, x: Activations, metadata: Any, cache: KvCache, batch: Batch) -> Any:
        """Caches the tokens' entries, and returns their queries in any form that `attend` takes.

        `metadata` is whatever the family's `Decoder.attention_metadata` returned.
        """

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        """Returns this rank's term of a sum over the tensor-parallel ranks."""


class DecoderLayer:
    """Attention and then a feed-forward part, each behind a norm.

    A sublayer's output, its `update`, is added to the residual by the next norm, which does both
    in one pass. The layer runs in two halves, so that a step that wants no logits can stop once
    the last layer's entries are cached.
    """

    def __init__(
        self, build: BuildContext, index: int, exchange: ExpertExchange | None, attention: Attention
    ) -> None:
        prefix = f"model.layers.{index}"
        self.index = index
        self.attention = attention
        self.config = build.config
        self.kernels = build.kernels
        self.collectives = build.collectives
        self.input_norm = build.input_norm
        self.attention_norm = build.vector(f"{prefix}.input_layernorm.weight")
        self.feed_forward_norm = build.vector(f"{prefix}.post_attention_layernorm.weight")
        self.feed_forward: FeedForward | MixtureOfExperts
        if self.config.has_experts(index):
            self.feed_forward = MixtureOfExperts(build, f"{prefix}.mlp", index, exchange)
        else:
            self.feed_forward = FeedForward(build, f"{prefix}.mlp", self.config.intermediate_size)

    def write_cache(
        self, residual: Tensor, update: Tensor | None, metadata: Any, cache: KvCache, batch: Batch
    ) -> Any:
        """Runs as much of the layer as its cache entries need, and returns the queries."""
        x = self.input_norm(residual, self.attention_norm, self.config.rms_norm_eps, update)
        return self.attention.write_cache(x, metadata, cache, batch)

    def compute_update(
        self, residual: Tensor, queries: Any, cache: KvCache, batch: Batch
    ) -> Tensor | None:
        """Runs the rest of the layer, and returns what is yet to be added to the residual."""
        eps = self.config.rms_norm_eps
        update = self._all_reduce(self.attention.attend(queries, cache, batch))
        x = self.input_norm(residual, self.feed_forward_norm, eps, update)
        return self._all_reduce(self.feed_forward(x, batch))

    def _all_reduce(self, term: Tensor) -> Tensor:
        """Sums the tensor-parallel ranks' terms into a sublayer's update."""
        return _scaled(self.collectives.sum(term), self.config.residual_multiplier)


class MtpLayer:
    """The multi-token prediction (MTP) layer, which drafts tokens for speculative decoding.

    From a token's final state and the token after it, it predicts the token after that.
    """

    def __init__(self, build: BuildContext, layer: DecoderLayer) -> None:
        prefix = f"model.layers.{layer.index}"
        self.layer = layer
        self._embedding_norm = build.vector(f"{prefix}.enorm.weight")
        self._state_norm = build.vector(f"{prefix}.hnorm.weight")
        self.final_norm = build.vector(f"{prefix}.shared_head.norm.weight")
        self._input_proj = build.pack(
            [build.read.matrix(f"{prefix}.eh_proj.weight")], precision=Precision.WIDE
        )

    def project_inputs(self, embedded: Tensor, states: Tensor) -> Tensor:
        """Joins the two inputs into the residual that the layer starts from."""
        kernels = self.layer.kernels
        eps = self.layer.config.rms_norm_eps
        halves = [
            kernels.rms_norm(embedded, self._embedding_norm, eps),
            kernels.rms_norm(states, self._state_norm, eps),
        ]
        return kernels.linear(torch.cat(halves, 1), self._input_proj)


class Decoder:
    """One rank's shard of a model. A family subclasses it, and sets at least `attention_class`."""

    attention_class: ClassVar[type[Attention]]
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer
    # Only MLA has an expanded form of attention beside the absorbed one.
    can_expand: ClassVar[bool] = False

    def __init__(
        self,
        build: BuildContext,
        context_length: int,
        exchange: ExpertExchange | None,
        progress: Progress,
    ) -> None:
        self._build = build
        self.config = build.config
        self.kernels: Kernels[Any] = build.kernels
        self.collectives = build.collectives
        self.exchange = exchange
        self.coords = build.shard.coords
        self.rope = Rope(self.config, context_length, self.kernels.device)
        # This rank has the embedding's and the head's rows for these token ids.
        self.vocabulary = self.coords.tensor_share(self.config.vocab_size)

        has_mtp_layer = self.config.num_hidden_layers in build.shard.layers
        # The head is the largest matrix that is mapped at once, so it loads while memory is free.
        if self.coords.is_last_stage:
            self.norm = build.vector(FINAL_NORM)
            head_name = EMBEDDING if self.config.tie_word_embeddings else LM_HEAD
            self.head = self._pack_vocabulary(build, head_name, Precision.HEAD)
        if self.coords.is_first_stage or has_mtp_layer:
            self._look_up = self._load_embedding(build)

        self.layers: list[DecoderLayer] = []
        for index in build.shard.layers:
            attention = self.attention_class(build, index)
            self.layers.append(self.layer_class(build, index, exchange, attention))
            progress(len(self.layers) / len(build.shard.layers))
        self.mtp_layer = MtpLayer(build, self.layers.pop()) if has_mtp_layer else None
        # `keep_final_states` sets this.
        self.final_states: Tensor | None = None

    def _pack_vocabulary(self, build: BuildContext, name: str, precision: Precision) -> Any:
        return build.pack([build.read.matrix(name, self.vocabulary)], precision=precision)

    def _load_embedding(self, build: BuildContext) -> Callable[[Tensor], Tensor]:
        """Returns a function that gives rows of this rank's share, as activations."""
        is_tied = self.config.tie_word_embeddings
        if is_tied and self.coords.is_last_stage:
            return partial(self.kernels.look_up, self.head)
        precision = Precision.HEAD if is_tied else Precision.USUAL
        return partial(self.kernels.look_up, self._pack_vocabulary(build, EMBEDDING, precision))

    @property
    def weight_bytes(self) -> int:
        return self._build.weight_bytes

    def absorbs(self, queries: int, context: int) -> bool:
        """Whether a chunk of this size attends in absorbed form, in a batch's first part."""
        return True

    def attention_metadata(self, batch: Batch, cache: KvCache) -> Any:
        """What all layers' attention needs to know of the tokens' positions."""
        return self.rope.cos_sin(batch.positions)

    def expert_counts(self) -> dict[int, Tensor]:
        """The tokens routed to each expert so far, by layer."""
        return {
            layer.index: layer.feed_forward.expert_map.token_counts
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

    def new_hidden(self, tokens: int) -> Tensor:
        """An uninitialised buffer for the residual of this many tokens."""
        return self._new_activations(tokens, self.config.residual_width)

    def new_stage_buffer(self, tokens: int) -> Tensor:
        """An uninitialised buffer for what one pipeline stage passes to the next."""
        carried_bytes = self.config.carried_words * torch.int32.itemsize
        carried = carried_bytes // self.kernels.activation_dtype.itemsize
        return self._new_activations(tokens, self.config.residual_width + carried)

    def _new_activations(self, tokens: int, width: int) -> Tensor:
        kernels = self.kernels
        return torch.empty(tokens, width, dtype=kernels.activation_dtype, device=kernels.device)

    def stage_output(self, residual: Tensor, metadata: Any) -> Tensor:
        """What this stage passes on. A family with `carried_words` adds them to the residual."""
        return residual

    def stage_input(self, received: Tensor, metadata: Any) -> Tensor:
        """The inverse of `stage_output`, which returns the residual."""
        return received

    def forward(self, batch: Batch, cache: KvCache) -> Tensor | None:
        """Caches the batch's tokens. The rank that samples gets the wanted logits, in float32."""
        received = None
        if not self.coords.is_first_stage:
            received = self.new_stage_buffer(len(batch.tokens))
            self.collectives.receive_from_previous_stage(received)
        result = self.compute(batch, cache, received)
        if self.coords.is_last_stage:
            return result
        assert result is not None
        self.collectives.send_to_next_stage(result)
        return None

    def compute(self, batch: Batch, cache: KvCache, received: Tensor | None) -> Tensor | None:
        """Runs this stage alone. The last stage returns logits, and the others their output."""
        metadata = self.attention_metadata(batch, cache)
        if received is None:
            residual = self.embed(batch.tokens)
        else:
            residual = self.stage_input(received, metadata)
        update = self._run_layers(self.layers, residual, metadata, batch, cache)
        if not self.coords.is_last_stage:
            return self.stage_output(residual if update is None else residual + update, metadata)
        if not batch.logit_rows.numel() and self.final_states is None:
            return None
        states = self.apply_final_norm(residual, update)
        if self.final_states is not None:
            self.final_states[: len(states)] = states
        return self._logits(states, batch)

    def predict(self, batch: Batch, cache: KvCache, states: Tensor) -> tuple[Tensor | None, Tensor]:
        """Runs the MTP layer, and returns its logits and its own final states.

        The batch's tokens are the successors of the tokens that gave `states`.
        """
        mtp = self.mtp_layer
        assert mtp
        residual = mtp.project_inputs(self.embed(batch.tokens), states)
        metadata = self.attention_metadata(batch, cache)
        update = self._run_layers([mtp.layer], residual, metadata, batch, cache)
        if batch.logit_rows.numel():
            eps = self.config.rms_norm_eps
            states = self.kernels.rms_norm(residual, mtp.final_norm, eps, update)
        return self._logits(states, batch), states

    def embed(self, tokens: Tensor) -> Tensor:
        multiplier = self.config.embedding_multiplier
        if self.coords.layout.tp == 1:
            return _scaled(self._look_up(tokens), multiplier)
        # Each rank looks up the tokens that it holds, and masks the other tokens' rows to zero.
        rows = tokens - self.vocabulary.start
        held_rows = rows.clamp(0, len(self.vocabulary) - 1)
        term = self._look_up(held_rows) * (rows == held_rows)[:, None]
        return _scaled(self.collectives.sum(term), multiplier)

    def apply_final_norm(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self.kernels.rms_norm(residual, self.norm, self.config.rms_norm_eps, update)

    def _run_layers(
        self,
        layers: Sequence[DecoderLayer],
        residual: Tensor,
        metadata: Any,
        batch: Batch,
        cache: KvCache,
    ) -> Tensor | None:
        """Changes the residual in place, and returns what is yet to be added to it."""
        last_index = self.config.layer_count - 1
        update = None
        for layer in layers:
            self.collectives.pulse += 1
            queries = layer.write_cache(residual, update, metadata, cache, batch)
            # Without logits, the rest of the last layer is not needed: it changes no cache entry.
            if layer.index == last_index and not batch.step_shape.wants_logits:
                return None
            update = layer.compute_update(residual, queries, cache, batch)
        return update

    def _logits(self, states: Tensor, batch: Batch) -> Tensor | None:
        if not batch.logit_rows.numel():
            return None
        share = self.kernels.linear(states[batch.logit_rows], self.head)
        logits = self.collectives.gather_columns(share, self.config.vocab_size)
        if logits is None:
            return None
        return _scaled(logits.float(), 1 / self.config.logits_scaling)


def _scaled(x: Tensor, factor: float) -> Tensor:
    """Scales in place. Most models' factors are 1, and those cost no kernel."""
    return x if factor == 1 else x.mul_(factor)
