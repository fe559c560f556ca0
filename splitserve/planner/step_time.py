"""Estimates the time of a step on a GPU, from its bandwidth and arithmetic.

Each part takes the longer of reading its bytes and doing its multiplications, and no parts overlap.
The constants here are assumptions. None has been measured.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.kernels.formats.fp8 import FP8_FORMAT
from splitserve.layout import RankCoords
from splitserve.models.precision import Precision
from splitserve.planner.cards import Card
from splitserve.planner.footprint import Footprint

# Kernels and collectives reach these shares of the card's peaks.
_BANDWIDTH_SHARE = 0.75
_ARITHMETIC_SHARE = 0.6
# Beside its work, each launch in a graph and each collective takes this long.
_LAUNCH_SECONDS = 2e-6
_COLLECTIVE_SECONDS = 15e-6
# A step with prompts is not replayed, so the host spends this long on each of its launches.
_EAGER_LAUNCH_SECONDS = 20e-6
_LAUNCHES_PER_LAYER = 22
_LAUNCHES_PER_HOP = 4
# A host has this many GPUs, each with its own 400 Gb/s network card.
_HOST_GPUS = 8
_NETWORK_BYTES_PER_SECOND = 50e9
# An MLP has gate, up and down matrices.
_MLP_MATRICES = 3


class StepTime(NamedTuple):
    """Each part is in milliseconds."""

    dense: float
    experts: float
    attention: float
    launches: float
    communication: float

    @property
    def total(self) -> float:
        return sum(self)


def estimate_step(footprint: Footprint, card: Card, streams: int, context: int) -> StepTime:
    """A replayed step. `streams` are those in one step of each replica, through every stage."""
    step = _Step(footprint, card, streams, context)
    parts = [step.dense(), step.experts(), step.attention(), step.launches(), step.communication()]
    return StepTime(*(1000 * seconds for seconds in parts))


def estimate_prompt_step(footprint: Footprint, card: Card, tokens: int, start: int) -> float:
    """The milliseconds of a step in which each replica computes one chunk of a prompt."""
    step = _Step(footprint, card, tokens, start)
    parts = [step.dense(), step.experts(), step.chunk_attention(), step.communication()]
    host_seconds = step.launches() * _EAGER_LAUNCH_SECONDS / _LAUNCH_SECONDS
    return 1000 * max(host_seconds, sum(parts) + step.launches())


@dataclass(frozen=True)
class _Step:
    """Its methods give seconds, on a layout's first rank, which has the largest shares."""

    footprint: Footprint
    card: Card
    streams: int
    context: int

    def dense(self) -> float:
        footprint = self.footprint
        config = footprint.config
        layers = range(config.num_hidden_layers)
        nbytes = sum(footprint.layers(self._coords, layers)) + footprint.head(self._coords)
        nbytes -= self._moe_layers * footprint.expert_slots * footprint.expert(self._coords)

        tp = footprint.layout.tp
        weights = config.vocab_size * config.hidden_size // tp
        for layer in layers:
            inner = config.shared_size if config.has_experts(layer) else config.intermediate_size
            weights += _MLP_MATRICES * config.hidden_size * inner // tp
            weights += config.attention_bytes(layer, tp, _count_weights)
        return self._roofline(nbytes, self.streams * weights, config.weight_format)

    def experts(self) -> float:
        """A layer waits for the expert group that has the most of its experts chosen."""
        if not self._moe_layers:
            return 0.0
        footprint = self.footprint
        config = footprint.config
        layout = footprint.layout
        tokens = layout.dp * self.streams
        top_k = config.num_experts_per_tok
        is_chosen = 1 - (1 - top_k / (footprint.expert_slots * layout.ep)) ** tokens
        experts_read = _expected_most(footprint.expert_slots, is_chosen, layout.ep)
        inner = len(self._coords.expert_share(config.moe_intermediate_size))
        products = tokens * top_k / layout.ep * _MLP_MATRICES * config.hidden_size * inner
        nbytes = experts_read * footprint.expert(self._coords)
        return self._moe_layers * self._roofline(nbytes, products, config.expert_format)

    def attention(self) -> float:
        keys = self.streams * self.context
        return self._roofline(keys * self._token_bytes, keys * self._products_per_pair, None)

    def chunk_attention(self) -> float:
        """Here the streams are the tokens of one chunk, which reads its context only once."""
        config = self.footprint.config
        keys = self.context + self.streams
        pairs = self.streams * (self.context + self.streams / 2)
        products = pairs * self._products_per_pair
        if expanded := config.expanded_products():
            each_key, each_pair = expanded
            each_head = keys * each_key + pairs * each_pair
            products = min(products, config.num_hidden_layers * self._heads * each_head)
        return self._roofline(keys * self._token_bytes, products, None)

    @property
    def _token_bytes(self) -> int:
        config = self.footprint.config
        dtype = self.footprint.engine_config.cache_dtype(config.dtype)
        spec = config.cache_spec(dtype, block_size=256)
        return spec.token_bytes // spec.head_share(self.footprint.layout.tp, 0).shares

    @property
    def _products_per_pair(self) -> int:
        """Each head multiplies every number that it reads twice: as a key, and as a value."""
        # An FP8 cache has fewer bytes for the same numbers.
        spec = self.footprint.config.cache_spec("bfloat16", block_size=256)
        numbers = spec.token_bytes // spec.heads // 2
        return 2 * numbers * self._heads

    @property
    def _heads(self) -> int:
        return self.footprint.config.num_attention_heads // self.footprint.layout.tp

    def launches(self) -> float:
        launches = self.footprint.config.num_hidden_layers * _LAUNCHES_PER_LAYER
        return _LAUNCH_SECONDS * (launches + self._moe_layers * self._hops * _LAUNCHES_PER_HOP)

    def communication(self) -> float:
        config = self.footprint.config
        layout = self.footprint.layout
        hidden_bytes = self.streams * config.hidden_size * self.footprint.activation_bytes
        seconds = (layout.pp - 1) * self._collective(hidden_bytes, layout.ranks)
        if layout.tp > 1:
            # A layer has two all-reduces, in each of which a rank sends its tensor about twice.
            seconds += 2 * config.num_hidden_layers * self._collective(2 * hidden_bytes, layout.tp)
        return seconds + self._moe_layers * self._exchange()

    def _exchange(self) -> float:
        size = self.footprint.exchange
        if size is None:
            return 0.0
        route = size.route(self.streams)
        in_fp8 = self._is_in_fp8(self.footprint.config.expert_format)
        seconds = 0.0
        for row_bytes in (size.row(in_fp8).nbytes, size.result_bytes):
            seconds += self._collective(route.delivered_rows * row_bytes, route.ranks)
            if route.pooled_rows:
                seconds += self._collective(route.pooled_rows * row_bytes, route.pool)
        return seconds

    @property
    def _coords(self) -> RankCoords:
        return RankCoords(self.footprint.layout, 0)

    @property
    def _moe_layers(self) -> int:
        return len(self.footprint.config.expert_layers)

    @property
    def _hops(self) -> int:
        size = self.footprint.exchange
        if size is None:
            return 0
        return 2 if size.route(self.streams).pooled_rows else 1

    def _is_in_fp8(self, weight_format: str | None) -> bool:
        return weight_format == FP8_FORMAT.name and self.card.has_fp8

    def _roofline(self, nbytes: float, multiplications: float, weight_format: str | None) -> float:
        flops = self.card.teraflops * 1e12 * (2 if self._is_in_fp8(weight_format) else 1)
        reading = nbytes / (self.card.memory_gb_per_second * 1e9 * _BANDWIDTH_SHARE)
        return max(reading, 2 * multiplications / (flops * _ARITHMETIC_SHARE))

    def _collective(self, nbytes: int, ranks: int) -> float:
        """A rank sends equal parts to these many ranks, over its host's links or the network."""
        within_host = min(1, _HOST_GPUS / ranks)
        on_links = nbytes * within_host / (self.card.link_gb_per_second * 1e9)
        on_network = nbytes * (1 - within_host) / _NETWORK_BYTES_PER_SECOND
        return _COLLECTIVE_SECONDS + max(on_links, on_network) / _BANDWIDTH_SHARE


def _count_weights(outputs: int, inputs: int, precision: Precision = Precision.USUAL) -> int:
    return outputs * inputs


def _expected_most(trials: int, chance: float, groups: int) -> float:
    """The mean of the largest of several independent binomial counts."""
    if groups == 1:
        return trials * chance
    at_most = 0.0
    expected = 0.0
    for count in range(trials):
        at_most += math.comb(trials, count) * chance**count * (1 - chance) ** (trials - count)
        expected += 1 - at_most**groups
    return expected
