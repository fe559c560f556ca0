"""FP8 (e4m3) weights with a scale for each square block, as DeepSeek publishes them."""

from collections.abc import Mapping
from typing import Any

from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat
from splitserve.kernels.sizes import ceil_div

# Weights share a scale in squares of this side, and cached latents in runs of this length.
FP8_BLOCK = 128

# The stored scale multiplies the values, whatever its name says.
SCALE_SUFFIX = "_scale_inv"
# A scale may also be stored as a bare power of two.
EXPONENT_TYPES = ("F8_E8M0", "U8")

_VALUE_TYPE = "F8_E4M3"
_SCALE_BYTES = 4


def scale_spans(inputs: int) -> int:
    """The most blocks that a row of this length touches, wherever a shard cuts it."""
    return ceil_div(inputs + FP8_BLOCK - 1, FP8_BLOCK)


def fp8_entry_bytes(latent: int, rope: int) -> int:
    """An FP8 cache entry has float32 scales, the RoPE key in bf16, and the latent, word-padded."""
    return _SCALE_BYTES * ceil_div(latent, FP8_BLOCK) + 2 * rope + 4 * ceil_div(latent, 4)


class Fp8Format(WeightFormat):
    name = "fp8"
    matrix_class = "splitserve.kernels.formats.fp8_matrix:Fp8Matrix"

    def is_announced_by(self, quantization_config: Mapping[str, Any]) -> bool:
        return quantization_config.get("quant_method") == "fp8"

    def recognises(self, dtype: str, shape: Shape) -> bool:
        return dtype == _VALUE_TYPE

    def stored_forms(self, name: str, shape: Shape) -> dict[str, StoredForm]:
        blocks = tuple(ceil_div(size, FP8_BLOCK) for size in shape)
        return {
            name: StoredForm(shape, (_VALUE_TYPE,)),
            name + SCALE_SUFFIX: StoredForm(blocks, ("F32", "BF16", "F16", *EXPONENT_TYPES)),
        }

    def row_bytes(self, inputs: int) -> int:
        return inputs + _SCALE_BYTES * scale_spans(inputs)

    def compact_bytes(self, rows: int, inputs: int) -> int:
        blocks = ceil_div(rows, FP8_BLOCK) * ceil_div(inputs, FP8_BLOCK)
        return rows * inputs + _SCALE_BYTES * blocks


FP8_FORMAT = Fp8Format()
