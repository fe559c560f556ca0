"""Weights of 8 or 4 bits: symmetric integers, with a bfloat16 scale for each group of inputs.

`--quantization` makes both while loading. The 4-bit format is also that of compressed-tensors'
`pack-quantized` checkpoints, in which Kimi's experts are published.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat
from splitserve.kernels.sizes import ceil_div

# This many inputs of one row share a scale. A row is padded with zeros to whole groups.
INT_GROUP = 32
INT_SCALE_SUFFIX = "_scale"

_SCALE_BYTES = 2
_WORD_BITS = 32


@dataclass(frozen=True)
class IntFormat(WeightFormat):
    name: str
    bits: int

    matrix_class = "splitserve.kernels.formats.integer_matrix:IntMatrix"
    is_for_experts_only = True
    input_alignment = INT_GROUP

    @property
    def group_bytes(self) -> int:
        """The size of a group's values, without its scale."""
        return INT_GROUP * self.bits // 8

    @property
    def offset(self) -> int:
        """A value is stored with this added, so that it has no sign."""
        return 1 << (self.bits - 1)

    def is_announced_by(self, quantization_config: Mapping[str, Any]) -> bool:
        is_compressed = quantization_config.get("quant_method") == "compressed-tensors"
        return is_compressed and quantization_config.get("format") == "pack-quantized"

    def recognises(self, dtype: str, shape: Shape) -> bool:
        return dtype == "I32" and shape[1] % INT_GROUP == 0

    def stored_forms(self, name: str, shape: Shape) -> dict[str, StoredForm]:
        rows, inputs = shape
        return {
            name: StoredForm((rows, inputs * self.bits // _WORD_BITS), ("I32",)),
            name + INT_SCALE_SUFFIX: StoredForm((rows, inputs // INT_GROUP), ("BF16",)),
        }

    def row_bytes(self, inputs: int) -> int:
        return ceil_div(inputs, INT_GROUP) * (self.group_bytes + _SCALE_BYTES)


INT8_FORMAT = IntFormat("int8", bits=8)
INT4_FORMAT = IntFormat("int4", bits=4)
