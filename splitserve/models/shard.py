"""The part of a model that one rank holds."""

from dataclasses import dataclass
from typing import Self

from splitserve.layout import RankCoords
from splitserve.models.config import ModelConfig

# For each expert group, the expert in each of its slots. A busy expert may be in several groups.
ExpertSlots = list[list[int]]


@dataclass(frozen=True)
class ModelShard:
    coords: RankCoords
    layers: range
    experts: dict[int, ExpertSlots]  # by layer

    @classmethod
    def whole(cls, config: ModelConfig) -> Self:
        in_order = [list(range(config.n_routed_experts))]
        layers = range(config.layer_count)
        return cls(
            RankCoords(), layers, dict.fromkeys(filter(config.has_experts, layers), in_order)
        )
