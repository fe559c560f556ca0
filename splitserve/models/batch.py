"""One step's tokens, as tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from splitserve.kernels.interface import AttentionMetadata


class StepShape(NamedTuple):
    """What replicas that share experts agree on before a step: each field is their largest."""

    tokens: int
    has_prompts: bool
    wants_logits: bool


@dataclass(frozen=True)
class Batch:
    """Sequences that attend in absorbed form come first, then those in expanded form.

    An idle replica's batch is empty, and only joins the exchanges of experts.
    """

    tokens: Tensor  # [T] int64
    positions: Tensor  # [T] int32
    slots: Tensor  # [T] int64: where each token's cache entry goes
    absorbed: AttentionMetadata | None
    expanded: AttentionMetadata | None
    logit_rows: Tensor  # int64: the tokens whose successors are wanted
    step_shape: StepShape
    is_padding: Tensor | None = None  # [T] bool: rows that only fill a graph's fixed size
    # [S, 1 + blocks] int32: the index of each sequence's first window block, then those blocks.
    # A model with a window absorbs every sequence.
    window_tables: Tensor | None = None
