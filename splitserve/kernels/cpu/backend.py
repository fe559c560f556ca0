"""The memory that the native CPU kernels take, and the steps that they capture."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from splitserve.config import DType, EngineConfig
from splitserve.kernels.backend import Backend, GraphNeeds, MlaShape, RankSetup
from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.cpu.library import usable_instruction_sets
from splitserve.kernels.cpu.sizes import expansion_scratch, packed_bytes
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.plain import PLAIN_FORMATS, PlainFormat

if TYPE_CHECKING:
    from splitserve.kernels.interface import Kernels

# Python takes a smaller share of a larger step, and each size adds to the time to start.
_MOST_CAPTURED_ROWS = 16
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class NativeBackend(Backend):
    threads: int = 1
    host_cores: int = 1

    @property
    def name(self) -> str:
        return "native"

    def open(self, dtype: DType, setup: RankSetup | None = None) -> "Kernels[Any]":
        import torch

        from splitserve.kernels.cpu.kernels import CpuKernels

        lending = None
        if setup and setup.busy_flag:
            # Without /proc, the worker keeps to its own cores.
            with contextlib.suppress(OSError):
                lending = CoreLending(setup.busy_flag, self.threads, self.host_cores)
        # torch's own pool would spin on the kernels' cores.
        torch.set_num_threads(1)
        fastest = usable_instruction_sets()[-1]
        return CpuKernels(fastest, getattr(torch, dtype), self.threads, lending)

    def plain_format(self, dtype: DType, stored_dtype: str) -> PlainFormat:
        """Weights stored in bfloat16 stay so even for float32 results, as widening is exact."""
        return PLAIN_FORMATS["bfloat16" if stored_dtype == "bfloat16" else dtype]

    def activation_bytes(self, dtype: DType) -> int:
        return _FLOAT_BYTES

    def matrix_bytes(self, weight_format: WeightFormat, rows: int, inputs: int) -> int:
        return packed_bytes(weight_format, rows, inputs)

    def mla_scratch(self, shape: MlaShape, tokens: int, element_bytes: int) -> int:
        """Each thread expands one head at a time, and a worker may borrow all the host's cores."""
        return max(self.threads, self.host_cores) * expansion_scratch(shape, tokens)

    def graph_sizes(self, config: EngineConfig, ranks: int) -> list[int]:
        """Every size is captured, so none is padded. Collectives cannot be captured."""
        if not config.captures_graphs or ranks > 1:
            return []
        return list(range(1, min(_MOST_CAPTURED_ROWS, config.max_decode_rows) + 1))

    def graph_bytes(self, sizes: list[int], needs: GraphNeeds) -> int:
        """The largest recorded step keeps all that it computes, and the others use its memory."""
        return max(sizes) * needs.computed_row_bytes
