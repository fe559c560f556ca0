"""What replicas that share experts (DP attention) agree on before each step."""

from typing import NamedTuple


class StepShape(NamedTuple):
    """Among several replicas, each field is the largest that any of them has."""

    tokens: int
    has_prompts: bool
    wants_logits: bool
