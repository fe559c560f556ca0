"""Matrices in the FP8 format, and the rounding of activations and cache entries to FP8."""

from dataclasses import dataclass
from math import gcd
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.formats.fp8 import FP8_BLOCK, FP8_FORMAT, SCALE_SUFFIX, scale_spans
from splitserve.kernels.formats.matrix import QuantisedMatrix, ReadTensor, float_scales
from splitserve.kernels.sizes import ceil_div

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class Fp8Matrix(QuantisedMatrix):
    """Any rectangle of a block-scaled matrix, even one that cuts through blocks."""

    format = FP8_FORMAT

    # The values are [outputs, inputs], and the scales [outputs, scale_spans(inputs)] float32.
    values: Tensor
    scales: Tensor
    # Input i takes scale (i + phase) // FP8_BLOCK of its row.
    phase: int
    # Aligned runs of this many rows are known to have equal scales.
    row_run: int = 1

    @classmethod
    def read(
        cls, read_tensor: ReadTensor, name: str, rows: slice, columns: slice, transposed: bool
    ) -> Self:
        values = read_tensor(name)
        scales = float_scales(read_tensor(name + SCALE_SUFFIX))
        row_range = range(values.shape[0])[rows]
        column_range = range(values.shape[1])[columns]
        if transposed:
            return cls.cut(values.T, scales.T, column_range, row_range)
        return cls.cut(values, scales, row_range, column_range)

    @classmethod
    def cut(cls, values: Tensor, block_scales: Tensor, rows: range, columns: range) -> Self:
        first_block, phase = divmod(columns.start, FP8_BLOCK)
        row_blocks = torch.arange(rows.start, rows.stop) // FP8_BLOCK
        column_blocks = first_block + torch.arange(scale_spans(len(columns)))
        column_blocks = column_blocks.clamp(max=block_scales.shape[1] - 1)
        return cls(
            values=values[rows.start : rows.stop, columns.start : columns.stop],
            scales=block_scales[row_blocks[:, None], column_blocks].float(),
            phase=phase,
            row_run=gcd(rows.start, FP8_BLOCK),
        )

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    # torch cannot index or join FP8 tensors, so these two go through bytes.
    def __getitem__(self, rows: Tensor) -> Self:
        values = self.values.view(torch.uint8)[rows]
        return type(self)(values.view(FP8), self.scales[rows], self.phase)

    def join(self, below: Self) -> Self:
        values = torch.cat([self.values.view(torch.uint8), below.values.view(torch.uint8)])
        scales = torch.cat([self.scales, below.scales])
        row_run = gcd(self.row_run, len(self.values), below.row_run)
        return type(self)(values.view(FP8), scales, self.phase, row_run)

    def copy_to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device, copy=True), self.scales.to(device), self.phase)

    def to(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.repeat_interleave(FP8_BLOCK, 1)
        return (self.values.float() * scales.narrow(1, self.phase, self.shape[1])).to(dtype)


def quantised(x: Tensor, phase: int = 0) -> Tensor:
    """Rounds x as an FP8 product sees it, with a scale for each row and run of inputs."""
    width = x.shape[1]
    runs = functional.pad(x.float(), (phase, -(width + phase) % FP8_BLOCK))
    runs = runs.unflatten(1, (-1, FP8_BLOCK))
    scales = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / FP8_MAX
    rounded: Tensor = (runs / scales).to(FP8).float() * scales
    return rounded.flatten(1).narrow(1, phase, width).to(x.dtype)


def encode_entries(latent: Tensor, rope: Tensor | None = None) -> Tensor:
    """Turns cache entries into the bytes that `fp8_entry_bytes` describes."""
    width = latent.shape[1]
    runs = functional.pad(latent.float(), (0, -width % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scales = runs.abs().amax(-1).clamp(min=1e-30) / FP8_MAX
    values = (runs / scales[..., None]).flatten(1)[:, : _padded_to_words(width)]
    ropes = [] if rope is None else [rope.bfloat16()]
    parts = [scales, *ropes, values.to(FP8)]
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)


def decode_entries(entries: Tensor, latent: int) -> Tensor:
    """Turns those bytes back into float32 rows of the latent and then the RoPE key."""
    rope_start = 4 * ceil_div(latent, FP8_BLOCK)
    latent_start = entries.shape[1] - _padded_to_words(latent)
    scales = entries[:, :rope_start].view(torch.float32).repeat_interleave(FP8_BLOCK, 1)
    values = entries.narrow(1, latent_start, latent).view(FP8).float() * scales[:, :latent]
    rope = entries[:, rope_start:latent_start].view(torch.bfloat16).float()
    return torch.cat([values, rope], dim=1)


def _padded_to_words(size: int) -> int:
    return 4 * ceil_div(size, 4)
