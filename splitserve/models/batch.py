"""One step's tokens, as tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.kernels.interface import AttentionMetadata


@dataclass(frozen=True)
class Batch:
    """The sequences that attend in absorbed form come first, then those in expanded form.

    Only MLA has an expanded form, so in other models every sequence counts as absorbed.
    An idle replica's batch is empty. It runs only to take part in the expert exchange.
    """

    tokens: Tensor  # [T] int64
    positions: Tensor  # [T] int32
    # A token's slot is the place of its cache entry: block * block size + offset.
    slots: Tensor  # [T] int64
    absorbed: AttentionMetadata | None
    expanded: AttentionMetadata | None
    # These rows are the tokens whose logits are wanted.
    logit_rows: Tensor  # int64
    step_shape: StepShape
    # Padding rows only fill a graph's fixed size.
    is_padding: Tensor | None = None  # [T] bool
    # A graph runs this batch, so the expert exchange must keep to fixed shapes.
    is_replayed: bool = False
    # Each sliding-window group has a table of [S, 1 + blocks] int32. A row holds the index, within
    # its sequence, of the first block in the window, and then the ids of the window's blocks.
    window_tables: Mapping[str, Tensor] = field(default_factory=dict)
