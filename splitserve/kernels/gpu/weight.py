"""Weights as the Triton products read them: rows as published, with any scales beside them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.fp8 import FP8_BLOCK, FP8_FORMAT
from splitserve.kernels.formats.fp8_matrix import Fp8Matrix
from splitserve.kernels.formats.integer import IntFormat
from splitserve.kernels.formats.integer_matrix import IntMatrix
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.gpu.launch import Size, Stride
from splitserve.kernels.gpu.targets import Target
from splitserve.kernels.gpu.tiling import ProductShape
from splitserve.kernels.sizes import ceil_div

# Phases that are multiples of this are counted in it, so the compiler sees that loads are aligned.
_ALIGNED_PHASE_UNIT = 16
# These bits mean -0 in e4m3, but NaN in AMD's e4m3fnuz.
_NEGATIVE_ZERO = 0x80
# Any other bits mean half as much in e4m3fnuz, so its scales are this much larger.
_FNUZ_GAIN = 2.0
_ROW_FORMATS = {"fp4": "e2m1", "int8": "int8", "int4": "int4"}
FP8_TYPES = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}


class WeightForm(NamedTuple):
    """All that a product's launch takes from a weight, but for addresses. Layers share forms."""

    shape: ProductShape
    outputs: int
    dtype: torch.dtype
    is_fp8: bool
    # This is the kernels' name for a format that has scales in each row, if the weight is in one.
    row_format: str | None
    gated: bool
    limit: float
    row_stride: int
    group_stride: int
    # These are the numbers of scales along a row and in a group.
    spans: int
    group_scales: int
    row_run: int
    has_phases: bool
    phase_unit: int

    def arguments(self) -> dict[str, Any]:
        return {
            "w_stride": Stride(self.row_stride),
            "w_group_stride": Stride(self.group_stride),
            "scale_group_stride": self.group_scales,
            "spans": self.spans,
            "outputs": Size(self.outputs),
            "inputs": Size(self.shape.inputs),
            "GATED": self.gated,
            "LIMIT": self.limit if self.limit < inf else None,
            "PHASE_UNIT": self.phase_unit,
            "ROW_RUN": self.row_run,
        }


@dataclass(frozen=True)
class GpuWeight:
    """A group of matrices of one shape. `Fp8Matrix` explains phases and runs of rows."""

    format: WeightFormat
    # Quantised values are kept as bytes, and those of 4 bits two to a byte.
    values: Tensor  # [groups, rows, inputs or bytes]
    inputs: int
    gated: bool
    limit: float
    scales: Tensor | None = None  # [groups, rows / row_run, spans]
    row_run: int = 1
    # Phases are counted in units of `phase_unit`. There are none if all would be zero.
    phases: Tensor | None = None  # [groups] int32
    phase_unit: int = _ALIGNED_PHASE_UNIT

    @cached_property
    def form(self) -> WeightForm:
        groups, rows, _ = self.values.shape
        return WeightForm(
            shape=ProductShape(groups, rows, self.inputs),
            outputs=rows // 2 if self.gated else rows,
            dtype=self.values.dtype,
            is_fp8=self.format is FP8_FORMAT,
            row_format=_ROW_FORMATS.get(self.format.name),
            gated=self.gated,
            limit=self.limit,
            row_stride=self.values.stride(1),
            group_stride=self.values.stride(0),
            spans=0 if self.scales is None else self.scales.shape[2],
            group_scales=0 if self.scales is None else self.scales[0].numel(),
            row_run=self.row_run,
            has_phases=self.phases is not None,
            phase_unit=self.phase_unit,
        )

    @property
    def outputs(self) -> int:
        return self.form.outputs

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @cached_property
    def first_matrix(self) -> Tensor:
        return self.values[0]

    @cached_property
    def int_matrix(self) -> IntMatrix:
        """The first matrix of a weight in an integer format."""
        assert isinstance(self.format, IntFormat) and self.scales is not None
        return IntMatrix(self.first_matrix, self.scales[0], self.format, self.inputs)

    def tensors(self, fp8_type: torch.dtype | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The values, scales and phases. A product in FP8 sees the bytes as `fp8_type`."""
        values = self.values if fp8_type is None else self._fp8_views[fp8_type]
        return values, self._flat_scales, self.phases

    @cached_property
    def _fp8_views(self) -> dict[torch.dtype, Tensor]:
        return {dtype: self.values.view(dtype) for dtype in FP8_TYPES.values()}

    @cached_property
    def _flat_scales(self) -> Tensor | None:
        return None if self.scales is None else self.scales.view(-1)


class WeightPacker:
    """Copies matrices to the device one at a time, so that the host never holds a whole group."""

    def __init__(self, target: Target, dtype: torch.dtype, device: torch.device) -> None:
        self._is_fnuz = target.fp8 == "e4m3fnuz"
        self._dtype = dtype
        self._device = device

    def pack(
        self, matrices: Iterable[Matrix], groups: int = 1, gated: bool = False, limit: float = inf
    ) -> GpuWeight:
        weight = None
        scales = []
        phases = []
        row_run = FP8_BLOCK
        for group, matrix in zip(range(groups), matrices, strict=True):
            stored = matrix if isinstance(matrix, Tensor) else matrix.values.view(torch.uint8)
            if weight is None:
                weight = self._allocate(matrix, (groups, *stored.shape), gated, limit)
            values = weight.values[group]
            values.copy_(stored)
            if isinstance(matrix, Fp8Matrix):
                if self._is_fnuz:
                    values.masked_fill_(values == _NEGATIVE_ZERO, 0)
                scales.append(matrix.scales)
                phases.append(matrix.phase)
                row_run = min(row_run, matrix.row_run)
            elif not isinstance(matrix, Tensor) and matrix.format.name in _ROW_FORMATS:
                scales.append(matrix.scales.to(self._device, copy=True))
            elif not isinstance(matrix, Tensor):
                raise NotImplementedError(
                    f"The Triton kernels have no {matrix.format.name} format."
                )
        assert weight is not None
        if weight.format is FP8_FORMAT:
            return self._with_fp8_scales(weight, scales, phases, row_run)
        if scales:
            return replace(weight, scales=torch.stack(scales))
        return weight

    def _allocate(
        self, matrix: Matrix, shape: tuple[int, ...], gated: bool, limit: float
    ) -> GpuWeight:
        weight_format: WeightFormat
        if isinstance(matrix, Tensor):
            # Tests under the interpreter use float16 in place of bfloat16.
            weight_format = PLAIN_FORMATS["float32" if self._dtype == torch.float32 else "bfloat16"]
            dtype = self._dtype
        else:
            weight_format = matrix.format
            dtype = torch.uint8
        values = torch.empty(shape, dtype=dtype, device=self._device)
        return GpuWeight(weight_format, values, matrix.shape[1], gated, limit)

    def _with_fp8_scales(
        self, weight: GpuWeight, row_scales: list[Tensor], phases: list[int], row_run: int
    ) -> GpuWeight:
        """Keeps only one row of scales for each run of rows that share them."""
        spans = ceil_div(weight.form.shape.inputs + max(phases), FP8_BLOCK)
        if weight.gated:
            # The up rows must begin a run.
            row_run = gcd(row_run, weight.outputs)
        scales = torch.stack([each[::row_run, :spans] for each in row_scales])
        if self._is_fnuz:
            scales = scales * _FNUZ_GAIN
        is_aligned = all(phase % _ALIGNED_PHASE_UNIT == 0 for phase in phases)
        phase_unit = _ALIGNED_PHASE_UNIT if is_aligned else 1
        phases_in_units = torch.tensor(phases, dtype=torch.int32) // phase_unit
        return replace(
            weight,
            scales=scales.to(self._device),
            row_run=row_run,
            phases=phases_in_units.to(self._device) if any(phases) else None,
            phase_unit=phase_unit,
        )
