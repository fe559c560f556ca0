"""Sizes that the CPU kernels allocate and the planner counts. It needs no torch."""

from splitserve.kernels.backend import MlaShape
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.sizes import ceil_div

# Attention on a CPU expands at most this many keys at a time.
KEYS_AT_ONCE = 512

# This is the panel width of the widest instruction set, so that a size is the same on all.
_PANEL_ROWS = 32
_FLOAT_BYTES = 4


def packed_bytes(weight_format: WeightFormat, rows: int, inputs: int) -> int:
    """The size of one matrix in the kernels' panels."""
    return ceil_div(rows, _PANEL_ROWS) * _PANEL_ROWS * weight_format.row_bytes(inputs)


def expansion_scratch(shape: MlaShape, tokens: int) -> int:
    """What expanded attention takes for one head."""
    head_width = shape.qk_head_dim + shape.v_head_dim
    entry_width = shape.latent + shape.qk_head_dim
    return _FLOAT_BYTES * ((tokens + KEYS_AT_ONCE) * head_width + KEYS_AT_ONCE * entry_width)
