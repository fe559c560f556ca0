"""What replicas that share experts (DP attention) agree on before each step."""

from typing import NamedTuple


class StepShape(NamedTuple):
    """Among several replicas, each field is the largest that any of them has."""

    tokens: int
    has_prompts: bool
    wants_logits: bool
    # A graph would attend to these prompts more slowly than an eager step does.
    has_long_prompts: bool = False
