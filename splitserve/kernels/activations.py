"""Activations that are already in FP8, so that each product need not round them for itself."""

from typing import NamedTuple

from torch import Tensor


class Quantised(NamedTuple):
    """Rows of FP8 numbers, with a scale for each row and each run of 128. Both are contiguous."""

    codes: Tensor  # [T, inputs], in the card's FP8 type
    scales: Tensor  # [T, spans] float32
    # These are the rows before rounding. Rows that came from another rank lack them.
    values: Tensor | None = None


Activations = Tensor | Quantised


def unquantised(x: Activations) -> Tensor:
    if not isinstance(x, Quantised):
        return x
    assert x.values is not None
    return x.values
