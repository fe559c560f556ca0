"""Matrices in the FP4 format."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from splitserve.kernels.formats.fp4 import FP4_BLOCK, FP4_FORMAT
from splitserve.kernels.formats.fp8 import SCALE_SUFFIX
from splitserve.kernels.formats.matrix import ReadTensor, RowScaledMatrix, float_scales

# These are the values of e2m1's codes 0 to 7. Codes 8 to 15 are their negatives.
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Fp4Matrix(RowScaledMatrix):
    format = FP4_FORMAT

    # The values are [outputs, inputs / 2] uint8, with the even input in the low bits.
    values: Tensor
    # The scales are [outputs, inputs / FP4_BLOCK] uint8 exponents.
    scales: Tensor

    @classmethod
    def read(
        cls, read_tensor: ReadTensor, name: str, rows: slice, columns: slice, transposed: bool
    ) -> Self:
        assert not transposed, "only experts are in FP4, and no expert is transposed"
        whole = cls(read_tensor(name), read_tensor(name + SCALE_SUFFIX))
        return whole.cut(range(whole.shape[0])[rows], range(whole.shape[1])[columns])

    def cut(self, rows: range, columns: range) -> Self:
        assert columns.start % FP4_BLOCK == 0 and columns.stop % FP4_BLOCK == 0
        row_slice = slice(rows.start, rows.stop)
        values = self.values[row_slice, columns.start // 2 : columns.stop // 2]
        scales = self.scales[row_slice, columns.start // FP4_BLOCK : columns.stop // FP4_BLOCK]
        return type(self)(values, scales)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.values.shape[0], 2 * self.values.shape[1]])

    def to(self, dtype: torch.dtype) -> Tensor:
        numbers = [*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)]
        table = torch.tensor(numbers, device=self.values.device)
        codes = torch.stack([self.values & 15, self.values >> 4], -1).flatten(1)
        scales = float_scales(self.scales).repeat_interleave(FP4_BLOCK, 1)
        return (table[codes.long()] * scales).to(dtype)
