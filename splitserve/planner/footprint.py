"""The bytes that a rank needs. It mirrors what model/ allocates, and tests hold the two equal."""

import math
from collections import Counter
from dataclasses import dataclass

from splitserve.config import EngineConfig
from splitserve.distributed.exchange_size import ExchangeSize
from splitserve.kernels.formats import FP4_BYTES, FP8_BLOCK, ceil_div, packed_bytes, row_bytes
from splitserve.kvcache.spec import ELEMENT_BYTES
from splitserve.layout import Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.planner.devices import Device
from splitserve.planner.experts import slots_per_group

# An allowance for NCCL's own buffers, for each communicator. It has not been measured.
_COMMUNICATOR_BYTES = 512 << 20
_GRAPH_BYTES = 16 << 20  # likewise, for the driver's copy of each graph


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    layout: Layout
    engine_config: EngineConfig
    device: Device

    @property
    def _is_packed(self) -> bool:
        return self.device.native_kernels and not self.device.is_gpu

    @property
    def _weight_size(self) -> int:
        stays_narrow = self._is_packed and self.config.dtype == "bfloat16"
        return 2 if stays_narrow else ELEMENT_BYTES[self.engine_config.weight_dtype(self.config)]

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
            self.engine_config.max_num_batched_tokens,
            self.engine_config.step_streams,
        )

    @property
    def expert_slots(self) -> int:
        experts = self.config.n_routed_experts
        return slots_per_group(experts, self.engine_config.redundant_experts, self.layout.ep)

    @property
    def redundant_experts(self) -> int:
        return self.expert_slots * self.layout.ep - self.config.n_routed_experts

    @property
    def graph_sizes(self) -> list[int]:
        if self.device.is_gpu:
            return self.engine_config.graph_sizes
        return (
            self.engine_config.replayed_sizes if self._is_packed and self.layout.ranks == 1 else []
        )

    def weights(self, coords: RankCoords, layers: range) -> int:
        config = self.config
        firsts: dict[object, int] = {}
        kinds = Counter(firsts.setdefault(config.layer_kind(i), i) for i in layers)
        total = sum(count * self.layer(coords, layer) for layer, count in kinds.items())
        if coords.is_first_stage or config.num_hidden_layers in layers:
            total += self.embedding(coords)
        return total + (self.head(coords) if coords.is_last_stage else 0)

    def embedding(self, coords: RankCoords) -> int:
        rows = len(coords.tensor_share(self.config.vocab_size))
        return rows * self.config.hidden_size * self._weight_size

    def head(self, coords: RankCoords) -> int:
        """With what the MTP layer has beyond other layers."""
        config = self.config
        rows, hidden = len(coords.tensor_share(config.vocab_size)), config.hidden_size
        vectors = hidden + sum(map(math.prod, config.head_tensors().values()))
        mtp_layer = self._matrix(hidden, 2 * hidden, quantised=False) + 12 * hidden
        return (
            self._matrix(rows, hidden, quantised=False) + 4 * vectors + mtp_layer * config.uses_mtp
        )

    def layer(self, coords: RankCoords, index: int) -> int:
        config = self.config
        common = config.own_bytes(index, self.layout.tp, self._matrix) + 2 * 4 * config.hidden_size
        if not config.has_experts(index):
            return common + self._feed_forward(coords.tensor_share(config.intermediate_size))
        inner, experts = coords.expert_share(config.moe_intermediate_size), config.n_routed_experts
        routed = self.expert_slots * self._feed_forward(inner, config.has_fp4_experts)
        is_hashed = index < config.num_hash_layers
        choosing = 4 * (config.vocab_size * config.num_experts_per_tok if is_hashed else experts)
        gate = self._matrix(experts, config.hidden_size, quantised=False) + choosing
        return common + gate + routed + self._feed_forward(coords.tensor_share(config.shared_size))

    def workspace(self, coords: RankCoords) -> int:
        """An upper bound for one step at any context, with the graphs."""
        return self._step(coords, self.engine_config.max_num_batched_tokens) + self.graphs(coords)

    def graphs(self, coords: RankCoords) -> int:
        """On a GPU they share a pool that holds the largest one's step, and static inputs and
        outputs. A CPU's keep all that they compute."""
        config, sizes = self.config, self.graph_sizes
        if not sizes:
            return 0
        if not self.device.is_gpu:
            return sum(sizes) * (config.layer_count * self._token(coords) + 8 * config.vocab_size)
        blocks = ceil_div(self._context, self.engine_config.block_size)
        row = blocks + config.residual_width + config.vocab_size * coords.is_last_stage
        return self._step(coords, sizes[-1]) + 4 * sizes[-1] * row + len(sizes) * _GRAPH_BYTES

    def communication(self) -> int:
        layout, exchange = self.layout, self.exchange
        communicators = (layout.tp > 1) + (layout.pp > 1) + (exchange is not None)
        library = communicators * _COMMUNICATOR_BYTES if self.device.is_gpu else 0
        return library + (exchange.nbytes if exchange else 0)

    @property
    def _context(self) -> int:
        return self.config.context_length(self.engine_config.max_model_len)

    def _token(self, coords: RankCoords) -> int:
        """The activations of one token in one layer."""
        config, hidden = self.config, self.config.hidden_size
        attention = config.own_activations(self.layout.tp, self._context)
        dense = 2 * len(coords.tensor_share(max(config.intermediate_size, config.shared_size)))
        inner = len(coords.expert_share(config.moe_intermediate_size))
        experts = config.n_routed_experts + config.num_experts_per_tok * (hidden + 2 * inner + 8)
        streams = 8 + 6 * config.uses_mtp
        return (streams * hidden + attention + dense + experts) * self._activation_size

    def _step(self, coords: RankCoords, tokens: int) -> int:
        config, size = self.config, self._activation_size
        total = tokens * self._token(coords)
        total += config.attention_scratch(self.layout.tp, tokens, self.device, size)
        if config.is_fp8 and not (self.device.is_gpu or self._is_packed):
            # Plain torch widens a whole matrix at each use, through float32 temporaries.
            total += 16 * config.hidden_size * self._token(coords) // size
        if coords.is_last_stage:
            total += 3 * 4 * self.engine_config.step_streams * config.vocab_size
        return total

    def _feed_forward(self, inner: range, is_fp4: bool = False) -> int:
        hidden = self.config.hidden_size
        if not inner:
            return 0
        gate_up = self._matrix(len(inner), hidden, gated=True, is_fp4=is_fp4)
        return gate_up + self._matrix(hidden, len(inner), is_fp4=is_fp4)

    def _matrix(
        self,
        outputs: int,
        inputs: int,
        *,
        quantised: bool = True,
        gated: bool = False,
        is_fp4: bool = False,
    ) -> int:
        size = FP4_BYTES if is_fp4 else 1 if quantised and self.config.is_fp8 else self._weight_size
        if self._is_packed:
            return packed_bytes(outputs, inputs, size, gated)
        rows = outputs * (1 + gated)
        if size == 1 and self.device.is_gpu:  # the scales as published
            return rows * inputs + 4 * ceil_div(rows, FP8_BLOCK) * ceil_div(inputs, FP8_BLOCK)
        return rows * row_bytes(inputs, size)
