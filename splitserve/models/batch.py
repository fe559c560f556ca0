"""One step's tokens, as tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.kernels.interface import AttentionMetadata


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
    # For each sliding-window group, [S, 1 + blocks] int32: the number of each sequence's first
    # block in the window, then the ids of those blocks.
    # A model with a window absorbs every sequence.
    window_tables: Mapping[str, Tensor] = field(default_factory=dict)
