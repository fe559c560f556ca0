"""The bytes that a rank needs. It mirrors what model/ allocates, and tests hold the two equal."""

from dataclasses import dataclass

from splitserve.kernels.formats import (
    EXPANDED_WINDOW,
    FP8_BLOCK,
    MOST_SPLITS,
    ceil_div,
    packed_bytes,
    scale_spans,
)
from splitserve.layout import Layout, Place
from splitserve.model.cache_spec import ELEMENT_BYTES
from splitserve.model.config import ModelConfig
from splitserve.model.exchange_size import ExchangeSize
from splitserve.planner.devices import Device
from splitserve.planner.experts import slots_per_group
from splitserve.planner.options import Options

# An allowance for NCCL's own buffers, for each communicator. It has not been measured.
_COMMUNICATOR_BYTES = 512 << 20
_GRAPH_BYTES = 16 << 20  # likewise, for the driver's copy of each graph
_EXPANDED_KEYS = 512  # the most that a CPU expands at once
_SPLIT_PROGRAMS = 4 * 304  # of absorbed attention, on the card with the most processors


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    layout: Layout
    options: Options
    device: Device

    @property
    def _is_packed(self) -> bool:
        return self.device.native_kernels and not self.device.is_gpu

    @property
    def _weight_size(self) -> int:
        stays_narrow = self._is_packed and self.config.dtype == "bfloat16"
        return 2 if stays_narrow else ELEMENT_BYTES[self.options.weight_dtype(self.config)]

    @property
    def _activation_size(self) -> int:
        return 4 if self._is_packed else self._weight_size

    @property
    def exchange(self) -> ExchangeSize | None:
        if self.layout.dp == 1 or not self.config.expert_layers:
            return None
        return ExchangeSize(
            self.layout,
            self.config.hidden_size * self._activation_size,
            self.config.num_experts_per_tok,
            self.options.max_num_batched_tokens,
            self.options.step_streams,
        )

    @property
    def expert_slots(self) -> int:
        experts = self.config.n_routed_experts
        return slots_per_group(experts, self.options.redundant_experts, self.layout.ep)

    @property
    def redundant_experts(self) -> int:
        return self.expert_slots * self.layout.ep - self.config.n_routed_experts

    def weights(self, place: Place, layers: range) -> int:
        sparse = sum(map(self.config.has_experts, layers))
        total = (len(layers) - sparse) * self.layer(place, False)
        total += sparse * self.layer(place, True) if sparse else 0
        total += self.embedding(place) if place.is_first_stage else 0
        return total + (self.head(place) if place.is_last_stage else 0)

    def embedding(self, place: Place) -> int:
        rows = len(place.tensor_share(self.config.vocab_size))
        return rows * self.config.hidden_size * self._weight_size

    def head(self, place: Place) -> int:
        rows, hidden = len(place.tensor_share(self.config.vocab_size)), self.config.hidden_size
        return self._matrix(rows, hidden, quantised=False) + 4 * hidden

    def layer(self, place: Place, has_experts: bool) -> int:
        config = self.config
        common = self._attention() + 2 * 4 * config.hidden_size
        if not has_experts:
            return common + self._feed_forward(place.tensor_share(config.intermediate_size))
        experts = config.n_routed_experts
        routed = self.expert_slots * self._feed_forward(
            place.expert_share(config.moe_intermediate_size)
        )
        gate = self._matrix(experts, config.hidden_size, quantised=False) + 4 * experts
        return common + gate + routed + self._feed_forward(place.tensor_share(config.shared_size))

    def workspace(self, place: Place) -> int:
        """An upper bound for one step, with the graphs. Nothing in it grows with a context."""
        tokens = self.options.max_num_batched_tokens
        return self._step(place, tokens) + self._expanding(tokens) + self.graphs(place)

    def graphs(self, place: Place) -> int:
        """They share a pool that holds the largest one's step, and static inputs and outputs."""
        config, sizes = self.config, self.options.graph_sizes
        if not (self.device.is_gpu and sizes):
            return 0
        blocks = ceil_div(
            config.context_length(self.options.max_model_len), self.options.block_size
        )
        static = (
            4 * sizes[-1] * (blocks + config.hidden_size + config.vocab_size * place.is_last_stage)
        )
        return self._step(place, sizes[-1]) + static + len(sizes) * _GRAPH_BYTES

    def _step(self, place: Place, tokens: int) -> int:
        config = self.config
        hidden, latent = config.hidden_size, config.kv_lora_rank
        heads = config.num_attention_heads // self.layout.tp
        attention = (2 * (config.q_lora_rank or 0) + latent + config.qk_rope_head_dim) + heads * (
            2 * config.qk_head_dim + 2 * latent + 2 * config.v_head_dim
        )
        dense = 2 * len(place.tensor_share(max(config.intermediate_size, config.shared_size)))
        inner = len(place.expert_share(config.moe_intermediate_size))
        experts = config.n_routed_experts + config.num_experts_per_tok * (hidden + 2 * inner + 8)
        total = tokens * (8 * hidden + attention + dense + experts) * self._activation_size
        if self.device.is_gpu:  # the splits' results
            total += (
                4 * min(tokens * heads * MOST_SPLITS, _SPLIT_PROGRAMS * min(heads, 64)) * latent
            )
        elif config.is_fp8 and not self._is_packed:
            # Plain torch widens a whole matrix at each use, through float32 temporaries.
            total += 16 * max(hidden, latent) * max(dense, 2 * inner, attention)
        if place.is_last_stage:
            total += 3 * 4 * self.options.step_streams * config.vocab_size
        return total

    def _expanding(self, tokens: int) -> int:
        config = self.config
        heads, head = config.num_attention_heads // self.layout.tp, config.qk_head_dim
        latent, value = config.kv_lora_rank, config.v_head_dim
        if self.device.is_gpu:
            window = EXPANDED_WINDOW * (2 * latent + heads * (head + value)) * self._activation_size
            return window + 4 * tokens * heads * (value + 1)
        one = 4 * ((tokens + _EXPANDED_KEYS) * (head + value) + _EXPANDED_KEYS * (latent + head))
        if self._is_packed:
            return self.device.threads * one
        return heads * (one + 16 * tokens * _EXPANDED_KEYS)  # all at once, with their scores

    def communication(self) -> int:
        layout, exchange = self.layout, self.exchange
        communicators = (layout.tp > 1) + (layout.pp > 1) + (exchange is not None)
        library = communicators * _COMMUNICATOR_BYTES if self.device.is_gpu else 0
        return library + (exchange.nbytes if exchange else 0)

    def _attention(self) -> int:
        config = self.config
        hidden, latent, q_rank = config.hidden_size, config.kv_lora_rank, config.q_lora_rank
        heads = config.num_attention_heads // self.layout.tp
        nope, value, queries = (
            config.qk_nope_head_dim,
            config.v_head_dim,
            heads * config.qk_head_dim,
        )
        down = self._matrix((q_rank or queries) + latent + config.qk_rope_head_dim, hidden)
        q_up = self._matrix(queries, q_rank) + 4 * q_rank if q_rank else 0
        # The keys' projection is kept both ways round, for expanding and for absorbing.
        kv_up = (
            self._matrix(nope, latent) + self._matrix(latent, nope) + self._matrix(value, latent)
        )
        return down + q_up + 4 * latent + heads * kv_up + self._matrix(hidden, heads * value)

    def _feed_forward(self, inner: range) -> int:
        hidden = self.config.hidden_size
        if not inner:
            return 0
        return self._matrix(len(inner), hidden, gated=True) + self._matrix(hidden, len(inner))

    def _matrix(
        self, outputs: int, inputs: int, gated: bool = False, quantised: bool = True
    ) -> int:
        size = 1 if quantised and self.config.is_fp8 else self._weight_size
        if self._is_packed:
            return packed_bytes(outputs, inputs, size, gated)
        rows = outputs * (1 + gated)
        if size > 1:
            return rows * inputs * size
        if self.device.is_gpu:  # the scales as published
            return rows * inputs + 4 * ceil_div(rows, FP8_BLOCK) * ceil_div(inputs, FP8_BLOCK)
        return rows * (inputs + 4 * scale_spans(inputs))
