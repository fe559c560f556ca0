"""MXFP4 weights: e2m1 values, two to a byte, with a power of two for each run of inputs."""

from collections.abc import Mapping
from typing import Any

from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat
from splitserve.kernels.formats.fp8 import EXPONENT_TYPES, SCALE_SUFFIX

# This many inputs of one row share a scale.
FP4_BLOCK = 32

_PAIR_TYPES = ("I8", "U8")


class Fp4Format(WeightFormat):
    name = "fp4"
    matrix_class = "splitserve.kernels.formats.fp4_matrix:Fp4Matrix"
    is_for_experts_only = True
    input_alignment = FP4_BLOCK

    def is_announced_by(self, quantization_config: Mapping[str, Any]) -> bool:
        return quantization_config.get("expert_dtype") == "fp4"

    def recognises(self, dtype: str, shape: Shape) -> bool:
        return dtype in _PAIR_TYPES and shape[1] % FP4_BLOCK == 0

    def stored_forms(self, name: str, shape: Shape) -> dict[str, StoredForm]:
        rows, inputs = shape
        return {
            name: StoredForm((rows, inputs // 2), _PAIR_TYPES),
            name + SCALE_SUFFIX: StoredForm((rows, inputs // FP4_BLOCK), EXPONENT_TYPES),
        }

    def row_bytes(self, inputs: int) -> int:
        return inputs // 2 + inputs // FP4_BLOCK


FP4_FORMAT = Fp4Format()
