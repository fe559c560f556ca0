"""What layers are built from."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from splitserve.config import Quantisation
from splitserve.distributed.collectives import Collectives
from splitserve.kernels.activations import Activations
from splitserve.kernels.formats.fp8 import FP8_FORMAT
from splitserve.kernels.formats.integer import IntFormat
from splitserve.kernels.formats.integer_matrix import quantise
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.interface import Kernels
from splitserve.models.config import ModelConfig
from splitserve.models.precision import Precision
from splitserve.models.quantisation import check_can_quantise
from splitserve.models.shard import ModelShard
from splitserve.models.weight_reader import WeightReader

# This is called with the fraction of the layers that have been loaded.
Progress = Callable[[float], None]


@dataclass
class BuildContext:
    """Everything that a layer keeps passes through here, and is counted against the plan."""

    config: ModelConfig
    shard: ModelShard
    kernels: Kernels[Any]
    collectives: Collectives
    read: WeightReader
    quantisation: Quantisation | None = None
    weight_bytes: int = 0

    def __post_init__(self) -> None:
        check_can_quantise(self.config, self.quantisation)

    def pack(
        self,
        matrices: Iterable[Matrix],
        groups: int = 1,
        gated: bool = False,
        precision: Precision = Precision.USUAL,
    ) -> Any:
        """Copies `groups` matrices into the backend's own form. See `Kernels.pack`."""
        if made := precision.format_under(self.quantisation):
            matrices = (self._quantised(matrix, made, precision) for matrix in matrices)
        limit = self.config.swiglu_limit if gated else math.inf
        weight = self.kernels.pack(matrices, groups, gated, limit)
        self.weight_bytes += self.kernels.weight_bytes(weight)
        return weight

    def _quantised(self, matrix: Matrix, made: IntFormat, precision: Precision) -> Matrix:
        assert isinstance(matrix, Tensor)
        return quantise(matrix, made, self.kernels.device, square=precision is Precision.LATENT)

    @property
    def input_norm(self) -> Callable[..., Activations]:
        """The kernels' RMS norm for what the model's projections take."""
        is_fp8 = self.config.weight_format == FP8_FORMAT.name
        return self.kernels.rms_norm_for_fp8 if is_fp8 else self.kernels.rms_norm

    def keep(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device as it is."""
        self.weight_bytes += tensor.nbytes
        return tensor.to(self.kernels.device)

    def vector(self, name: str) -> Tensor:
        """Reads a small tensor whole, and keeps it in float32."""
        return self.keep(self.read.vector(name))
