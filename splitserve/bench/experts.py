"""Measures how well expert load balancing (EPLB) carries over from one text to another.

The experts are placed by the tokens that they got in the first half of a text. The second half
then shows how evenly that placement loads the ranks.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from splitserve.bench.models import ModelAndText
from splitserve.bench.perplexity import perplexity
from splitserve.errors import UserError
from splitserve.planner.experts import group_loads, place_experts, slots_per_group

# Rank counts are tried until a rank would have fewer experts than this.
_FEWEST_EXPERTS_PER_RANK = 4


@dataclass(frozen=True)
class ExpertLoads:
    """The tokens that each half of a text sent to each expert, by layer and then by expert."""

    experts: int
    calibration: list[list[int]]
    test: list[list[int]]
    test_tokens: int


@dataclass(frozen=True)
class Imbalance:
    """The busiest rank's load over the mean load, under each way of placing the experts."""

    ranks: int
    stored_order: float
    placed: float
    redundant: float


def count_expert_loads(loaded: ModelAndText) -> ExpertLoads:
    experts = loaded.model.config.n_routed_experts
    if not experts:
        raise UserError("This model has no experts.")
    middle = len(loaded.tokens) // 2
    return ExpertLoads(
        experts=experts,
        calibration=_count_routed_tokens(loaded, loaded.tokens[:middle]),
        test=_count_routed_tokens(loaded, loaded.tokens[middle:]),
        test_tokens=len(loaded.tokens) - middle,
    )


def _count_routed_tokens(loaded: ModelAndText, tokens: list[int]) -> list[list[int]]:
    # Scoring the tokens runs them through the model, whose layers count them as they route them.
    perplexity(loaded.model, "float32", tokens, loaded.context_length)
    layers = []
    for counts in loaded.model.expert_counts().values():
        layers.append(counts.tolist())
        counts.zero_()
    return layers


def compare_placements(loads: ExpertLoads, redundant_experts: int) -> Iterator[Imbalance]:
    """Yields a row for two ranks, and for each larger power of two that suits the model."""
    # Without counts to go by, the planner leaves the experts in their stored order.
    no_counts = [[0] * loads.experts for _ in loads.test]
    most_ranks = max(2, loads.experts // _FEWEST_EXPERTS_PER_RANK)
    ranks = 2
    while ranks <= most_ranks:
        yield Imbalance(
            ranks=ranks,
            stored_order=_imbalance(loads, no_counts, ranks),
            placed=_imbalance(loads, loads.calibration, ranks),
            redundant=_imbalance(loads, loads.calibration, ranks, redundant_experts),
        )
        ranks *= 2


def _imbalance(
    loads: ExpertLoads, placed_by: list[list[int]], ranks: int, redundant_experts: int = 0
) -> float:
    slots = slots_per_group(loads.experts, redundant_experts, ranks)
    ratios = []
    for placing_counts, test_counts in zip(placed_by, loads.test, strict=True):
        rank_loads = group_loads(place_experts(placing_counts, ranks, slots), test_counts)
        ratios.append(max(rank_loads) / statistics.fmean(rank_loads))
    return statistics.fmean(ratios)
