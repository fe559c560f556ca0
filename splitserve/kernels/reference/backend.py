"""The memory that the plain-torch kernels take."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from splitserve.config import DType
from splitserve.kernels.backend import Backend, MlaShape, RankSetup
from splitserve.kernels.cpu.library import BUILD_REMEDY
from splitserve.kernels.cpu.sizes import KEYS_AT_ONCE, expansion_scratch
from splitserve.kernels.formats.base import WeightFormat

if TYPE_CHECKING:
    from splitserve.kernels.interface import Kernels

log = logging.getLogger(__name__)

# torch makes up to four float32 temporaries of whatever it computes in one piece.
_TEMPORARY_BYTES = 16


@dataclass(frozen=True)
class ReferenceBackend(Backend):
    threads: int = 1
    # The user did not ask for this backend, but the native one is missing.
    is_fallback: bool = False

    @property
    def name(self) -> str:
        return "reference"

    def open(self, dtype: DType, setup: RankSetup | None = None) -> "Kernels[Any]":
        import torch

        from splitserve.kernels.reference.kernels import ReferenceKernels

        if self.is_fallback:
            log.warning(
                "The native CPU kernels were not built, so the slow reference backend is in use. "
                "%s",
                BUILD_REMEDY,
            )
        torch.set_num_threads(self.threads)
        return ReferenceKernels(getattr(torch, dtype))

    def matrix_bytes(self, weight_format: WeightFormat, rows: int, inputs: int) -> int:
        return rows * weight_format.row_bytes(inputs)

    def dequantising_bytes(self, largest_matrix: int) -> int:
        """Plain torch widens a whole matrix at each use."""
        return _TEMPORARY_BYTES * largest_matrix

    def mla_scratch(self, shape: MlaShape, tokens: int, element_bytes: int) -> int:
        """All heads are expanded at once."""
        scores = self.grouped_attention_scratch(shape.heads, tokens)
        return shape.heads * expansion_scratch(shape, tokens) + scores

    def grouped_attention_scratch(self, heads: int, tokens: int) -> int:
        return _TEMPORARY_BYTES * heads * tokens * KEYS_AT_ONCE
