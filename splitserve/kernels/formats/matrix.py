"""A weight matrix in any format, between the checkpoint and a backend's `pack`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Self

import torch
from torch import Tensor

from splitserve.kernels.formats.base import WeightFormat

# This gives a checkpoint's tensor by name.
ReadTensor = Callable[[str], Tensor]

_EXPONENT_BIAS = 127


class QuantisedMatrix(ABC):
    """It offers as much of a tensor's interface as the models use."""

    format: WeightFormat
    values: Tensor
    scales: Tensor

    @classmethod
    @abstractmethod
    def read(
        cls, read_tensor: ReadTensor, name: str, rows: slice, columns: slice, transposed: bool
    ) -> Self:
        """A rectangle of a stored matrix. Only its own bytes are touched."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The outputs and inputs, however the values are packed."""

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @abstractmethod
    def __getitem__(self, rows: Tensor) -> Self: ...

    @abstractmethod
    def join(self, below: Self) -> Self:
        """These rows and then the other's, which must cover the same columns."""

    @abstractmethod
    def copy_to(self, device: torch.device) -> Self: ...

    @abstractmethod
    def to(self, dtype: torch.dtype) -> Tensor:
        """The dequantised matrix."""


@dataclass(frozen=True)
class RowScaledMatrix(QuantisedMatrix):
    """Each row has scales of its own, so rows can be picked and joined freely."""

    values: Tensor
    scales: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(self, values=self.values[rows], scales=self.scales[rows])

    def join(self, below: Self) -> Self:
        values = torch.cat([self.values, below.values])
        return replace(self, values=values, scales=torch.cat([self.scales, below.scales]))

    def copy_to(self, device: torch.device) -> Self:
        values = self.values.to(device, copy=True)
        return replace(self, values=values, scales=self.scales.to(device, copy=True))


Matrix = Tensor | QuantisedMatrix


def read_matrix(
    weight_format: WeightFormat,
    read_tensor: ReadTensor,
    name: str,
    rows: slice,
    columns: slice,
    transposed: bool,
) -> Matrix:
    """A rectangle of a stored matrix in any format. It may be a view of the stored tensor."""
    if weight_format.matrix_class is None:
        piece = read_tensor(name)[rows, columns]
        return piece.T if transposed else piece
    matrix_class: type[QuantisedMatrix] = resolve_name(weight_format.matrix_class)
    return matrix_class.read(read_tensor, name, rows, columns, transposed)


def join_rows(first: Matrix, second: Matrix) -> Matrix:
    """Both must cover the same columns. If only one is quantised, it is widened."""
    if isinstance(first, Tensor):
        return torch.cat([first, second.to(first.dtype)])
    if isinstance(second, Tensor):
        return torch.cat([first.to(second.dtype), second])
    assert first.format is second.format
    return first.join(second)


def float_scales(scales: Tensor) -> Tensor:
    """Turns scales that are stored as bare exponents into numbers."""
    if scales.dtype != torch.uint8:
        return scales
    return (scales.float() - _EXPONENT_BIAS).exp2()
