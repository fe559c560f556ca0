"""How tokens choose experts. It is apart from the interface, so that configs need no torch."""

from dataclasses import dataclass
from typing import Literal

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Gate:
    """A token keeps its `top_groups` best groups of experts, and takes `top_k` experts of those."""

    experts: int
    top_k: int
    groups: int
    top_groups: int
    # A group's score is the sum of the scores of this many of its best experts.
    group_score_terms: int
    scoring: Scoring
    # The chosen experts' weights are made to add up to 1, if this is set, and then scaled.
    normalize: bool
    scale: float
