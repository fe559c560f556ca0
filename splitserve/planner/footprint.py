"""The bytes that a rank needs. This mirrors what `models` allocates, and tests hold the two equal.

A model's config says what matrices and activations there are, and the backend what each one costs.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

from splitserve.config import DType, EngineConfig
from splitserve.distributed.exchange_size import ExchangeSize
from splitserve.kernels.backend import Backend, GraphNeeds
from splitserve.kernels.formats.plain import PlainFormat
from splitserve.kernels.formats.registry import QUANTISED_FORMATS
from splitserve.kvcache.blocks import blocks_for, gathered_blocks
from splitserve.layout import Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.models.precision import Precision
from splitserve.planner.experts import slots_per_group

# Norm weights, biases, index tables and logits all take four bytes a number.
_WORD_BYTES = 4
# A layer holds at most this many tensors of the hidden size at once, and an MTP layer adds more.
_HIDDEN_COPIES = 8
_MTP_HIDDEN_COPIES = 6
# Each choice of an expert has this many numbers of bookkeeping.
_NUMBERS_PER_CHOICE = 8
# Sampling holds this many copies of the logits.
_LOGIT_COPIES = 3
# The block tables that are kept grow by doubling, and a step gathers a copy of its own.
_TABLE_COPIES = 3
# With an MTP layer, each size has a graph for the step, one to catch up and one to draft.
_MTP_GRAPHS_PER_SIZE = 3
# torch gathers into a buffer of its own, and copies from there.
_GATHERED_COPIES = 2


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    layout: Layout
    engine_config: EngineConfig
    backend: Backend

    @property
    def exchange(self) -> ExchangeSize | None:
        """The buffers of the expert exchange, which only DP attention needs."""
        if self.layout.dp == 1 or not self.config.expert_layers:
            return None
        return ExchangeSize(
            self.layout,
            self.config.hidden_size,
            self.activation_bytes,
            self.config.num_experts_per_tok,
            self.engine_config.step_tokens,
            self._most_short_rows,
        )

    @property
    def expert_slots(self) -> int:
        """The experts of one layer that each expert group holds."""
        experts = self.config.n_routed_experts
        return slots_per_group(experts, self.engine_config.redundant_experts, self.layout.ep)

    @property
    def redundant_experts(self) -> int:
        return self.expert_slots * self.layout.ep - self.config.n_routed_experts

    @property
    def activation_bytes(self) -> int:
        return self.backend.activation_bytes(self._dtype)

    @cached_property
    def graph_sizes(self) -> list[int]:
        return self.backend.graph_sizes(self.engine_config, self.layout.ranks)

    def weights(self, coords: RankCoords, layers: range) -> int:
        total = sum(self.layers(coords, layers))
        has_mtp_layer = self.config.num_hidden_layers in layers
        if coords.is_first_stage or has_mtp_layer:
            total += self.embedding(coords)
        if coords.is_last_stage:
            total += self.head(coords)
        return total

    def embedding(self, coords: RankCoords) -> int:
        rows = len(coords.tensor_share(self.config.vocab_size))
        is_tied = self.config.tie_word_embeddings
        if is_tied and coords.is_last_stage:
            # The rows are looked up in the head.
            return 0
        precision = Precision.HEAD if is_tied else Precision.USUAL
        return self._matrix(None, rows, self.config.hidden_size, precision)

    def head(self, coords: RankCoords) -> int:
        """The final norm and the output projection, with whatever only an MTP layer has."""
        config = self.config
        hidden = config.hidden_size
        rows = len(coords.tensor_share(config.vocab_size))
        numbers = hidden + sum(map(math.prod, config.head_tensors().values()))
        total = self._matrix(None, rows, hidden, Precision.HEAD) + _WORD_BYTES * numbers
        if config.uses_mtp:
            three_norms = 3 * _WORD_BYTES * hidden
            total += self._matrix(None, hidden, 2 * hidden, Precision.WIDE) + three_norms
        return total

    def layers(self, coords: RankCoords, layers: range) -> list[int]:
        """The weights of each of these layers. Layers of one kind are worked out only once."""
        kinds = [self.config.layer_kind(layer) for layer in layers]
        examples = dict(zip(kinds, layers, strict=True))
        sizes = {kind: self._layer(coords, layer) for kind, layer in examples.items()}
        return [sizes[kind] for kind in kinds]

    def expert(self, coords: RankCoords) -> int:
        """This rank's slice of one routed expert."""
        inner = coords.expert_share(self.config.moe_intermediate_size)
        return self._feed_forward(self.config.expert_format, inner)

    def workspace(self, coords: RankCoords) -> int:
        """An upper bound for one step at any context, with the graphs."""
        step = self._step(coords, self.engine_config.step_tokens)
        kept = self._kept_for_sequences(coords) + self.backend.kept_scratch_bytes
        return step + self.graphs(coords) + kept + self._hand_off_bytes

    def graphs(self, coords: RankCoords) -> int:
        if not self.graph_sizes:
            return 0
        config = self.config
        table_numbers = blocks_for(self._context, self.engine_config.block_size)
        static_numbers = (1 + _TABLE_COPIES) * table_numbers
        static_numbers += config.residual_width + config.carried_words
        if config.uses_mtp:
            static_numbers += config.residual_width
        if coords.is_last_stage:
            static_numbers += config.vocab_size
        # A row's logits are computed, and then copied to the static output.
        logit_bytes = 2 * _WORD_BYTES * config.vocab_size
        computed_row_bytes = config.layer_count * self._token_bytes(coords) + logit_bytes
        if config.uses_mtp:
            computed_row_bytes += self._token_bytes(coords) + logit_bytes
        needs = GraphNeeds(
            step_bytes=partial(self._step, coords),
            static_row_bytes=_WORD_BYTES * static_numbers,
            computed_row_bytes=computed_row_bytes,
            graphs_per_size=_MTP_GRAPHS_PER_SIZE if config.uses_mtp else 1,
        )
        return self.backend.graph_bytes(self.graph_sizes, needs)

    def communication(self) -> int:
        exchange = self.exchange
        has_communicator = [self.layout.tp > 1, self.layout.pp > 1, exchange is not None]
        library = has_communicator.count(True) * self.backend.communicator_bytes
        return library + (exchange.nbytes if exchange else 0)

    @property
    def _dtype(self) -> DType:
        return self.engine_config.weight_dtype(self.config.dtype)

    @cached_property
    def _plain_format(self) -> PlainFormat:
        return self.backend.plain_format(self._dtype, self.config.dtype)

    @property
    def _context(self) -> int:
        return self.config.context_length(self.engine_config.max_model_len)

    @property
    def _most_short_rows(self) -> int:
        """The most rows of a step that only decodes or is replayed. All of them get logits."""
        return max([self.engine_config.max_decode_rows, *self.graph_sizes])

    @cached_property
    def _hand_off_bytes(self) -> int:
        """The buffers in which tensor-parallel ranks give each other the blocks that they read."""
        tp = self.layout.tp
        engine_config = self.engine_config
        dtype = engine_config.cache_dtype(self.config.dtype)
        spec = self.config.cache_spec(dtype, engine_config.block_size)
        if tp == 1 or spec.heads > 1:
            return 0
        groups = spec.groups.values()
        gathered = max(gathered_blocks(each.block_bytes, tp) * each.block_bytes for each in groups)
        return _GATHERED_COPIES * gathered + gathered // tp

    def _kept_for_sequences(self, coords: RankCoords) -> int:
        """The block tables, and a device sampler's token counts and logit biases."""
        numbers = _TABLE_COPIES * blocks_for(self._context, self.engine_config.block_size)
        if coords.is_last_stage and self.backend.samples_on_device:
            numbers += 2 * self.config.vocab_size
        return self.engine_config.max_num_seqs * _WORD_BYTES * numbers

    def _layer(self, coords: RankCoords, layer: int) -> int:
        config = self.config
        two_norms = 2 * _WORD_BYTES * config.hidden_size
        total = two_norms + config.attention_bytes(layer, self.layout.tp, self._attention_matrix)
        if not config.has_experts(layer):
            inner = coords.tensor_share(config.intermediate_size)
            return total + self._feed_forward(config.weight_format, inner)

        total += self.expert_slots * self.expert(coords)
        total += self._feed_forward(config.weight_format, coords.tensor_share(config.shared_size))
        total += self._matrix(None, config.n_routed_experts, config.hidden_size, Precision.WIDE)
        if layer < config.num_hash_layers:
            # Such a layer has a table of each token's experts, in place of the gate's bias.
            return total + _WORD_BYTES * config.vocab_size * config.num_experts_per_tok
        return total + _WORD_BYTES * config.n_routed_experts

    def _token_numbers(self, coords: RankCoords) -> int:
        """The activations of one token in one layer."""
        config = self.config
        hidden_copies = _HIDDEN_COPIES + (_MTP_HIDDEN_COPIES if config.uses_mtp else 0)
        attention = config.attention_activations(self.layout.tp, self._context)
        dense = 2 * len(coords.tensor_share(max(config.intermediate_size, config.shared_size)))
        experts = config.n_routed_experts + self._expert_numbers(coords)
        return hidden_copies * config.hidden_size + attention + dense + experts

    def _expert_numbers(self, coords: RankCoords) -> int:
        """The activations of one row in a pass over the experts."""
        config = self.config
        expert_inner = len(coords.expert_share(config.moe_intermediate_size))
        choice = config.hidden_size + 2 * expert_inner + _NUMBERS_PER_CHOICE
        return config.num_experts_per_tok * choice

    def _token_bytes(self, coords: RankCoords) -> int:
        return self._token_numbers(coords) * self.activation_bytes

    def _step(self, coords: RankCoords, tokens: int) -> int:
        config = self.config
        total = tokens * self._token_bytes(coords)
        if exchange := self.exchange:
            # The experts take other replicas' rows, which may outnumber this one's tokens.
            further_rows = max(0, exchange.fixed_rows - tokens)
            row_numbers = config.hidden_size + self._expert_numbers(coords)
            total += further_rows * row_numbers * self.activation_bytes
        total += config.attention_scratch(
            self.backend, self.layout.tp, tokens, self.activation_bytes
        )
        if config.expert_format or self.engine_config.quantization:
            # No matrix has more outputs than a token has activations.
            largest_matrix = config.hidden_size * self._token_numbers(coords)
            total += self.backend.dequantising_bytes(largest_matrix)
        if coords.is_last_stage:
            logits = self._most_short_rows * config.vocab_size
            total += _LOGIT_COPIES * _WORD_BYTES * logits
        return total

    def _feed_forward(self, format_name: str | None, inner: range) -> int:
        if not inner:
            return 0
        hidden = self.config.hidden_size
        gate_and_up = self._matrix(format_name, 2 * len(inner), hidden)
        return gate_and_up + self._matrix(format_name, hidden, len(inner))

    def _attention_matrix(
        self, outputs: int, inputs: int, precision: Precision = Precision.USUAL
    ) -> int:
        stored = None if precision is Precision.WIDE else self.config.weight_format
        return self._matrix(stored, outputs, inputs, precision)

    def _matrix(
        self, stored: str | None, rows: int, inputs: int, precision: Precision = Precision.USUAL
    ) -> int:
        """`stored` names the format in which the checkpoint has the matrix, if it is quantised."""
        as_stored = QUANTISED_FORMATS[stored] if stored else self._plain_format
        made = precision.format_under(self.engine_config.quantization)
        return self.backend.matrix_bytes(made or as_stored, rows, inputs)
