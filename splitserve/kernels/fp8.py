"""Block-scaled FP8 (e4m3) matrices and cache entries."""

from dataclasses import dataclass
from math import gcd
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.formats import FP8_BLOCK, ceil_div, scale_spans
from splitserve.kernels.fp4 import FP4, Fp4Matrix

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class Fp8Matrix:
    """Any rectangle of a block-scaled matrix, even one that cuts through blocks."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, scale_spans(inputs)] float32
    phase: int  # input i takes scale (i + phase) // FP8_BLOCK of its row
    row_run: int = 1  # aligned runs of this many rows are known to have equal scales

    @classmethod
    def cut(cls, values: Tensor, block_scales: Tensor, rows: range, columns: range) -> Self:
        first, phase = divmod(columns.start, FP8_BLOCK)
        row_blocks = torch.arange(rows.start, rows.stop) // FP8_BLOCK
        spans = (first + torch.arange(scale_spans(len(columns)))).clamp(
            max=block_scales.shape[1] - 1
        )
        piece = values[rows.start : rows.stop, columns.start : columns.stop]
        return cls(
            piece,
            block_scales[row_blocks[:, None], spans].float(),
            phase,
            gcd(rows.start, FP8_BLOCK),
        )

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def __getitem__(self, rows: Tensor) -> "Fp8Matrix":
        return Fp8Matrix(
            self.values.view(torch.uint8)[rows].view(FP8), self.scales[rows], self.phase
        )

    def copy_to(self, device: torch.device) -> "Fp8Matrix":
        return Fp8Matrix(self.values.to(device, copy=True), self.scales.to(device), self.phase)

    def to(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.repeat_interleave(FP8_BLOCK, 1)[:, self.phase :][:, : self.shape[1]]
        return (self.values.float() * scales).to(dtype)


Matrix = Tensor | Fp8Matrix | Fp4Matrix


def narrow_type(matrix: Matrix) -> torch.dtype | None:
    return {Fp8Matrix: FP8, Fp4Matrix: FP4}.get(type(matrix))


def join_rows(first: Matrix, second: Matrix) -> Matrix:
    """Both must cover the same columns. If only one is quantised, it is widened."""
    if isinstance(first, Tensor):
        return torch.cat([first, second.to(first.dtype)])
    if isinstance(second, Tensor):
        return torch.cat([first.to(second.dtype), second])
    if isinstance(first, Fp4Matrix) or isinstance(second, Fp4Matrix):
        assert type(first) is type(second)
        scales = torch.cat([first.scales, second.scales])
        return Fp4Matrix(torch.cat([first.values, second.values]), scales)
    values = torch.cat([first.values.view(torch.uint8), second.values.view(torch.uint8)])
    run = gcd(first.row_run, len(first.values), second.row_run)
    return Fp8Matrix(values.view(FP8), torch.cat([first.scales, second.scales]), first.phase, run)


def quantised(x: Tensor, phase: int = 0) -> Tensor:
    """x as an FP8 product sees it: with a scale for each row and run of inputs."""
    width = x.shape[1]
    runs = functional.pad(x.float(), (phase, -(width + phase) % FP8_BLOCK))
    runs = runs.unflatten(1, (-1, FP8_BLOCK))
    scales = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / FP8_MAX
    rounded: Tensor = (runs / scales).to(FP8).float() * scales
    return rounded.flatten(1)[:, phase:][:, :width].to(x.dtype)


def encode_entries(latent: Tensor, rope: Tensor) -> Tensor:
    """To bytes, as `fp8_entry_bytes` describes."""
    width = latent.shape[1]
    runs = functional.pad(latent.float(), (0, -width % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scales = runs.abs().amax(-1).clamp(min=1e-30) / FP8_MAX
    values = (runs / scales[..., None]).flatten(1)[:, : width + -width % 4]
    parts = [scales, rope.bfloat16(), values.to(FP8)]
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)


def decode_entries(entries: Tensor, latent: int) -> Tensor:
    """From bytes to float32 [latent, RoPE key]."""
    rope_at, latent_at = 4 * ceil_div(latent, FP8_BLOCK), -(latent + -latent % 4)
    scales = entries[:, :rope_at].view(torch.float32).repeat_interleave(FP8_BLOCK, 1)[:, :latent]
    values = entries[:, latent_at:][:, :latent].view(FP8).float() * scales
    return torch.cat([values, entries[:, rope_at:latent_at].view(torch.bfloat16).float()], dim=1)
