"""Weights as the Triton products read them: rows as published, with FP8's scales beside them."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd, inf
from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.formats.fp4_matrix import Fp4Matrix
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.formats.fp8_matrix import Fp8Matrix
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gpu.launch import Size, Stride
from splitserve.kernels.sizes import ceil_div


@dataclass(frozen=True)
class GpuWeight:
    values: Tensor  # [groups, rows, inputs]; FP8 as bytes, and FP4 two to a byte
    gated: bool
    scales: Tensor | None = None  # [groups, rows / row_run, spans]
    row_run: int = 1
    phases: Tensor | None = None  # [groups] int32, in units of `phase_unit`
    phase_unit: int = 16  # lets the compiler see that loads are aligned
    limit: float = inf

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None and not self.is_fp4

    @property
    def is_fp4(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.uint8

    @property
    def outputs(self) -> int:
        return self.values.shape[1] // (1 + self.gated)

    @property
    def spans(self) -> int:
        return 0 if self.scales is None else self.scales.shape[2]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def arguments(self, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        values = self.values if dtype is None else self.values.view(dtype)
        scales = None if self.scales is None else self.scales.view(-1)
        return (
            values,
            Stride(values.stride(1)),
            Stride(values.stride(0)),
            scales,
            0 if scales is None else len(scales) // len(values),
            self.phases,
            self.spans,
            Size(self.outputs),
            Size(values.shape[2] * (1 + self.is_fp4)),
        )


def pack(
    matrices: Iterable[Matrix],
    groups: int,
    gated: bool,
    dtype: torch.dtype,
    device: torch.device,
    is_fnuz: bool,
) -> GpuWeight:
    values, scales, phases, run = None, [], [], FP8_BLOCK
    exponents = []
    for group, matrix in zip(range(groups), matrices, strict=True):
        if isinstance(matrix, Fp8Matrix):
            scales.append(matrix.scales)
            phases.append(matrix.phase)
            run = min(run, matrix.row_run)
            matrix, dtype = matrix.values.view(torch.uint8), torch.uint8
        elif isinstance(matrix, Fp4Matrix):
            exponents.append(matrix.scales.to(device, copy=True))
            matrix, dtype = matrix.values, torch.uint8
        assert isinstance(matrix, Tensor)
        if values is None:
            values = torch.empty(groups, *matrix.shape, dtype=dtype, device=device)
        values[group] = matrix
        if scales and is_fnuz:
            values[group].masked_fill_(values[group] == 0x80, 0)  # -0 is that format's NaN
    assert values is not None
    if exponents:
        zeros = torch.zeros(groups, dtype=torch.int32, device=device)
        return GpuWeight(values, gated, torch.stack(exponents), 1, zeros)
    if not scales:
        return GpuWeight(values, gated)
    spans = ceil_div(values.shape[2] + max(phases), FP8_BLOCK)
    if gated:  # so that the up rows begin a run
        run = gcd(run, values.shape[1] // 2)
    # The same bits mean half as much in e4m3fnuz.
    shared = torch.stack([by_row[::run, :spans] for by_row in scales]) * (1 + is_fnuz)
    unit = 1 if any(phase % 16 for phase in phases) else 16
    in_units = torch.tensor(phases, dtype=torch.int32) // unit
    return GpuWeight(values, gated, shared.to(device), run, in_units.to(device), unit)
