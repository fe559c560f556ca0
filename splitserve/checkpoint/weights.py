"""Reads the parts of a checkpoint's tensors that a rank needs."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from splitserve.checkpoint.folder import Checkpoint
from splitserve.kernels.fp4 import Fp4Matrix, from_exponents
from splitserve.kernels.fp8 import FP8, Fp8Matrix, Matrix

Progress = Callable[[float], None]  # given the finished fraction

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.uint8,
    "I8": torch.uint8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class WeightReader(ABC):
    """Matrices may be views of mapped files: whoever keeps one must copy it."""

    @abstractmethod
    def _tensor(self, name: str) -> Tensor: ...

    def vector(self, name: str) -> Tensor:
        return self._tensor(name).float().clone()

    def matrix(
        self,
        name: str,
        rows: range | None = None,
        columns: range | None = None,
        transposed: bool = False,
    ) -> Matrix:
        """`rows` and `columns` count in the stored matrix. Only their bytes are touched."""
        values = self._tensor(name)
        if values.dtype == torch.uint8:
            whole = Fp4Matrix(values, self._tensor(f"{name}_scale_inv"))
            return whole.cut(rows or range(whole.shape[0]), columns or range(whole.shape[1]))
        rows, columns = rows or range(values.shape[0]), columns or range(values.shape[1])
        if values.dtype != FP8:
            piece = values[rows.start : rows.stop, columns.start : columns.stop]
            return piece.T if transposed else piece
        scales = self._tensor(f"{name}_scale_inv")  # multiplies, whatever its name says
        scales = from_exponents(scales) if scales.dtype == torch.uint8 else scales
        if transposed:
            return Fp8Matrix.cut(values.T, scales.T, columns, rows)
        return Fp8Matrix.cut(values, scales, rows, columns)


class CheckpointReader(WeightReader):
    """Each tensor has a mapping of its own, so its pages leave this process when it is dropped."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = checkpoint.tensors

    def _tensor(self, name: str) -> Tensor:
        stored = self._stored[name]
        skipped = stored.start % mmap.ALLOCATIONGRANULARITY
        with stored.file.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(),
                skipped + stored.size,
                access=mmap.ACCESS_COPY,
                offset=stored.start - skipped,
            )
        return torch.frombuffer(pages, dtype=_TYPES[stored.dtype], offset=skipped).view(
            stored.shape
        )
