"""Weights as the C library reads them: packed into panels."""

from ctypes import addressof, c_int64

import torch

from splitserve.kernels.cpu import library
from splitserve.kernels.cpu.sizes import packed_bytes
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.memory import Arena

# These are the C library's codes for the formats of weights.
_FORMAT_CODES = {"float32": 0, "bfloat16": 1, "fp8": 2, "fp4": 3, "int8": 4, "int4": 5}


class PackedWeight:
    """Owns the memory that its C structure points to."""

    def __init__(
        self,
        arena: Arena,
        weight_format: WeightFormat,
        shape: torch.Size,
        *,
        groups: int,
        gated: bool,
        limit: float,
        is_exact: bool,
    ) -> None:
        """With `is_exact`, an integer product keeps its inputs' precision, at twice the work."""
        rows, inputs = shape
        self.format = weight_format
        self.outputs = rows // 2 if gated else rows
        self.memory = arena.take(groups * packed_bytes(weight_format, rows, inputs))
        self.phases = (c_int64 * groups)()
        self.matrix = library.Matrix(
            data=self.memory.data_ptr(),
            phases=addressof(self.phases),
            type=_FORMAT_CODES[weight_format.name],
            gated=gated,
            groups=groups,
            outputs=self.outputs,
            inputs=inputs,
            limit=limit,
            input_parts=2 if is_exact else 1,
        )
        self.address = addressof(self.matrix)
