"""One step's tokens, as tensors."""

from dataclasses import dataclass

from torch import Tensor

from splitserve.kernels.interface import Pages


@dataclass(frozen=True)
class Batch:
    """Sequences that attend in absorbed form come first, then those in expanded form."""

    tokens: Tensor  # [T] int64
    positions: Tensor  # [T] int32
    slots: Tensor  # [T] int64: where each token's cache entry goes
    absorbed: Pages | None
    expanded: Pages | None
    logit_rows: Tensor  # int64: the tokens whose successors are wanted
