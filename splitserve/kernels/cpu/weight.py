"""Weights as the C library reads them: packed into panels."""

from collections.abc import Sequence
from ctypes import addressof, c_bool, c_int64
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.kernels.cpu import library
from splitserve.kernels.cpu.sizes import packed_bytes
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.fp4 import FP4_FORMAT
from splitserve.kernels.formats.fp8 import FP8_FORMAT
from splitserve.kernels.formats.integer import INT4_FORMAT, INT8_FORMAT
from splitserve.kernels.formats.plain import PLAIN_FORMATS

Memory = NDArray[np.uint8]

# A format's place in this list is its code in the C library.
_FORMATS: list[WeightFormat] = [
    PLAIN_FORMATS["float32"],
    PLAIN_FORMATS["bfloat16"],
    FP8_FORMAT,
    FP4_FORMAT,
    INT8_FORMAT,
    INT4_FORMAT,
]
_FORMAT_CODES = {each.name: code for code, each in enumerate(_FORMATS)}


class WeightForm(NamedTuple):
    format_name: str
    groups: int
    rows: int
    inputs: int

    @property
    def nbytes(self) -> int:
        weight_format = _FORMATS[_FORMAT_CODES[self.format_name]]
        return self.groups * packed_bytes(weight_format, self.rows, self.inputs)


class PackedWeight:
    """Owns the memory that its C structure points to."""

    def __init__(
        self,
        form: WeightForm,
        memory: Memory,
        phases: Sequence[int] = (),
        is_compact: Sequence[bool] = (),
        *,
        gated: bool,
        limit: float,
        is_exact: bool,
    ) -> None:
        """With `is_exact`, a product keeps its inputs' precision, at more work."""
        self.form = form
        self.outputs = form.rows // 2 if gated else form.rows
        self.phases = (c_int64 * form.groups)(*phases)
        self.is_compact = (c_bool * form.groups)(*is_compact)
        self.matrix = library.Matrix(
            phases=addressof(self.phases),
            is_compact=addressof(self.is_compact),
            type=_FORMAT_CODES[form.format_name],
            gated=gated,
            groups=form.groups,
            outputs=self.outputs,
            inputs=form.inputs,
            limit=limit,
            is_exact=is_exact,
        )
        self.address = addressof(self.matrix)
        self.use(memory)

    def use(self, memory: Memory) -> None:
        """From now on, the kernels read the packed values there."""
        self.memory = memory
        self.matrix.data = memory.ctypes.data
