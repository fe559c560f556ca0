"""The part of a model that one rank holds."""

from dataclasses import dataclass
from typing import Self

from splitserve.layout import RankCoords
from splitserve.models.config import ModelConfig

# This gives, for each expert group, the expert in each of its slots. With redundant experts (EPLB),
# a busy expert is in several groups.
ExpertSlots = list[list[int]]


@dataclass(frozen=True)
class ModelShard:
    coords: RankCoords
    layers: range
    # Each MoE layer has its own placement of experts.
    experts: dict[int, ExpertSlots]

    @classmethod
    def whole(cls, config: ModelConfig) -> Self:
        in_order = [list(range(config.n_routed_experts))]
        layers = range(config.layer_count)
        experts = {layer: in_order for layer in layers if config.has_experts(layer)}
        return cls(RankCoords(), layers, experts)


def rows_of(heads: range, width: int) -> range:
    """The rows that belong to these heads, in a matrix that has `width` rows for each head."""
    return range(heads.start * width, heads.stop * width)
