"""Matrices in the integer formats, and the rounding of a plain matrix to one."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.formats.integer import INT4_FORMAT, INT_GROUP, INT_SCALE_SUFFIX, IntFormat
from splitserve.kernels.formats.matrix import ReadTensor, RowScaledMatrix
from splitserve.kernels.sizes import ceil_div

# A piece of this many weights stays in a CPU's cache through all the passes over it.
_CPU_PIECE_WEIGHTS = 1 << 16
_GPU_PIECE_WEIGHTS = 1 << 22
# In 4 bits, a group's largest weight is tried at each of these codes. Beyond -8 it is clipped.
_TRIED_EXTREMES = (-7.3, -8.0, -8.7)
_TINY = 1e-30


@dataclass(frozen=True)
class IntMatrix(RowScaledMatrix):
    # The values are [outputs, groups * group_bytes] uint8, with the first input in the low bits.
    values: Tensor
    scales: Tensor  # [outputs, groups] bfloat16
    format: IntFormat
    inputs: int

    @classmethod
    def read(
        cls, read_tensor: ReadTensor, name: str, rows: slice, columns: slice, transposed: bool
    ) -> Self:
        """A checkpoint's words have the first input in their lowest bits, as these bytes do."""
        assert not transposed, "only experts are stored as integers, and no expert is transposed"
        scales = read_tensor(name + INT_SCALE_SUFFIX)
        start, stop, _ = columns.indices(scales.shape[1] * INT_GROUP)
        assert start % INT_GROUP == 0 and stop % INT_GROUP == 0
        return cls(
            format=INT4_FORMAT,
            values=read_tensor(name).view(torch.uint8)[rows, start // 2 : stop // 2],
            scales=scales[rows, start // INT_GROUP : stop // INT_GROUP],
            inputs=stop - start,
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.values.shape[0], self.inputs])

    def to(self, dtype: torch.dtype) -> Tensor:
        codes = self.values
        if self.format.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        groups = codes.reshape(*self.scales.shape, INT_GROUP).float() - self.format.offset
        return (groups * self.scales[..., None]).flatten(1)[:, : self.inputs].to(dtype)


def quantise(
    matrix: Tensor, int_format: IntFormat, device: torch.device, square: bool = False
) -> IntMatrix:
    """Rounds a matrix on `device`, a piece at a time.

    With `square`, runs of rows share their scales too, so the transpose rounds to the same values.
    """
    rows, inputs = matrix.shape
    groups = ceil_div(inputs, INT_GROUP)
    values = torch.empty(rows, groups * int_format.group_bytes, dtype=torch.uint8, device=device)
    scales = torch.empty(rows, groups, dtype=torch.bfloat16, device=device)
    # A meta tensor has no values to round.
    if not matrix.is_meta:
        piece_weights = _CPU_PIECE_WEIGHTS if device.type == "cpu" else _GPU_PIECE_WEIGHTS
        piece_rows = INT_GROUP if square else ceil_div(piece_weights, inputs)
        for start in range(0, rows, piece_rows):
            piece = slice(start, start + piece_rows)
            values[piece], scales[piece] = _round(matrix[piece].to(device), int_format, square)
    return IntMatrix(values, scales, int_format, inputs)


def _round(piece: Tensor, int_format: IntFormat, square: bool) -> tuple[Tensor, Tensor]:
    offset = int_format.offset
    padded = functional.pad(piece.float(), (0, -piece.shape[1] % INT_GROUP))
    groups = padded.reshape(len(piece), -1, INT_GROUP)
    if int_format.bits == 4 and not square:
        scales = _searched_scales(groups, offset)
    else:
        scales = groups.abs().amax((0, 2) if square else 2, keepdim=True) / (offset - 1)
    scales = scales.bfloat16()
    codes = _codes(groups, scales.float(), offset).add_(offset).flatten(1)
    if int_format.bits == 4:
        codes = codes[:, 0::2].add(codes[:, 1::2], alpha=16)
    return codes.to(torch.uint8), scales[..., 0]


def _codes(groups: Tensor, scales: Tensor, offset: int) -> Tensor:
    inverses = torch.where(scales.abs() > _TINY, 1 / scales, 0)
    return (groups * inverses).round_().clamp_(-offset, offset - 1)


def _searched_scales(groups: Tensor, offset: int) -> Tensor:
    """Tries a few roundings of each group, and gives the least-squares scale of the best.

    There is one more negative code than positive, so the largest weight is given a negative one.
    """
    least = groups.amin(2, keepdim=True)
    most = groups.amax(2, keepdim=True)
    extremes = torch.where(most > -least, most, least)
    tried = extremes / groups.new_tensor(_TRIED_EXTREMES).view(-1, 1, 1, 1)
    codes = _codes(groups, tried, offset)
    products = (codes * groups).sum(3, keepdim=True)
    scales = products / codes.square_().sum(3, keepdim=True).clamp_(min=1)
    # With such a scale, the squared error is that of rounding to zero, less this.
    gains = scales * products
    return scales.gather(0, gains.max(0, keepdim=True).indices)[0]
