"""MXFP4 matrices: e2m1 values, two to a byte, with a power of two for each 32 inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitserve.kernels.formats import FP4_BLOCK

FP4 = torch.float4_e2m1fn_x2

_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Fp4Matrix:
    values: Tensor  # [outputs, inputs / 2] uint8; the even input is in the low bits
    scales: Tensor  # [outputs, inputs / FP4_BLOCK] uint8: exponents, biased by 127

    def cut(self, rows: range, columns: range) -> "Fp4Matrix":
        assert columns.start % FP4_BLOCK == columns.stop % FP4_BLOCK == 0
        values, scales = (
            part[rows.start : rows.stop, columns.start // run : columns.stop // run]
            for part, run in [(self.values, 2), (self.scales, FP4_BLOCK)]
        )
        return Fp4Matrix(values, scales)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.values.shape[0], 2 * self.values.shape[1]])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def __getitem__(self, rows: Tensor) -> "Fp4Matrix":
        return Fp4Matrix(self.values[rows], self.scales[rows])

    def copy_to(self, device: torch.device) -> "Fp4Matrix":
        return Fp4Matrix(self.values.to(device, copy=True), self.scales.to(device, copy=True))

    def to(self, dtype: torch.dtype) -> Tensor:
        meanings = torch.tensor([*_SIZES, *(-size for size in _SIZES)], device=self.values.device)
        codes = torch.stack([self.values & 15, self.values >> 4], -1).flatten(1)
        scales = from_exponents(self.scales).repeat_interleave(FP4_BLOCK, 1)
        return (meanings[codes.long()] * scales).to(dtype)


def from_exponents(exponents: Tensor) -> Tensor:
    return (exponents.view(torch.uint8).float() - 127).exp2()
