"""Reads the parts of a checkpoint's tensors that a rank needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from splitserve.kernels.fp8 import FP8, Fp8Matrix, Matrix
from splitserve.model.checkpoint import Checkpoint

Progress = Callable[[float], None]  # given the finished fraction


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
        rows, columns = rows or range(values.shape[0]), columns or range(values.shape[1])
        if values.dtype != FP8:
            piece = values[rows.start : rows.stop, columns.start : columns.stop]
            return piece.T if transposed else piece
        scales = self._tensor(f"{name}_scale_inv")  # multiplies, whatever its name says
        if transposed:
            return Fp8Matrix.cut(values.T, scales.T, columns, rows)
        return Fp8Matrix.cut(values, scales, rows, columns)


class CheckpointReader(WeightReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = checkpoint.tensors
        self._files: dict[Path, Any] = {}

    def _tensor(self, name: str) -> Tensor:
        path = self._stored[name].file
        if path not in self._files:
            self._files[path] = safe_open(path, "pt")
        tensor: Tensor = self._files[path].get_tensor(name)
        return tensor
