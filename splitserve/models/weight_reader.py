"""Where a model gets its weights from."""

from abc import ABC, abstractmethod

from torch import Tensor

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.formats.plain import PLAIN_FORMATS


class WeightReader(ABC):
    """Matrices may be views of mapped files: whoever keeps one must copy it."""

    @abstractmethod
    def _tensor(self, name: str) -> Tensor: ...

    def _format(self, name: str) -> WeightFormat:
        return PLAIN_FORMATS["bfloat16"]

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
        return self._format(name).cut(self._tensor, name, _slice(rows), _slice(columns), transposed)


def _slice(indices: range | None) -> slice:
    return slice(indices.start, indices.stop) if indices else slice(None)
