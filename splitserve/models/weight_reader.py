"""Where a model gets its weights from."""

from abc import ABC, abstractmethod

from torch import Tensor

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.matrix import Matrix, read_matrix
from splitserve.models.tensors import UNQUANTISED


class WeightReader(ABC):
    """Its matrices may be views of mapped files, so whoever keeps one must copy it."""

    @abstractmethod
    def _tensor(self, name: str) -> Tensor:
        """A whole tensor, in the type in which it is stored."""

    def _format(self, name: str) -> WeightFormat:
        return UNQUANTISED

    def vector(self, name: str) -> Tensor:
        """A float32 copy of a small tensor."""
        return self._tensor(name).float().clone()

    def matrix(
        self,
        name: str,
        rows: range | None = None,
        columns: range | None = None,
        transposed: bool = False,
    ) -> Matrix:
        """`rows` and `columns` count in the stored matrix. Only their bytes are touched."""
        return read_matrix(
            self._format(name), self._tensor, name, _slice(rows), _slice(columns), transposed
        )


def _slice(indices: range | None) -> slice:
    return slice(indices.start, indices.stop) if indices else slice(None)
