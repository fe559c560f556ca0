"""How tokens choose experts. Apart from the interface, so that configs load without torch."""

from dataclasses import dataclass
from typing import Literal

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Gate:
    experts: int
    top_k: int
    groups: int
    top_groups: int
    group_score_terms: int  # a group scores the sum of this many of its best experts
    scoring: Scoring
    normalize: bool
    scale: float
