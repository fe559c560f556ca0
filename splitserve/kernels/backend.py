"""What a rank computes on, as the planner and start-up see it. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from splitserve.config import DType, EngineConfig
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.plain import PLAIN_FORMATS, PlainFormat
from splitserve.kernels.sizes import readable
from splitserve.layout import Layout

if TYPE_CHECKING:
    from splitserve.kernels.interface import Kernels

# A host has other work, where a GPU has none, so its cache takes only this much of what is left.
_HOST_CACHE_SHARE = 0.25


@dataclass(frozen=True)
class MlaShape:
    """The widths of multi-head latent attention on one rank."""

    heads: int
    qk_head_dim: int
    v_head_dim: int
    latent: int


@dataclass(frozen=True)
class GraphNeeds:
    """What a model's decode step takes, for a backend to work out what its graphs keep."""

    # The working memory of a step with this many rows.
    step_bytes: Callable[[int], int]
    # The static inputs and outputs of one row.
    static_row_bytes: int
    # Everything that one row computes, in all layers.
    computed_row_bytes: int
    graphs_per_size: int


class Rehearsal(Protocol):
    @property
    def dtype(self) -> DType: ...

    def run(self, kernels: "Kernels[Any]", expanded_keys: int) -> None:
        """Makes every call that serving can make, on kernels that compute nothing.

        Expanded attention takes at most `expanded_keys` at once, so longer contexts add nothing.
        """


@dataclass(frozen=True)
class RankSetup:
    """What a backend may need to know to serve as one rank of a worker."""

    rank: int
    local_rank: int
    local_ranks: int
    planned_bytes: int
    rehearsal: Rehearsal
    kernel_cache: Path | None
    # Where the worker says that it is busy, among those that lend each other cores.
    busy_flag: str | None


@dataclass(frozen=True)
class Backend(ABC):
    """The defaults here are those of a backend that computes in host memory."""

    # Every tensor-parallel rank samples on its device, and so needs all the logits.
    samples_on_device: ClassVar[bool] = False
    # The collective library takes this much for each of its communicators.
    communicator_bytes: ClassVar[int] = 0
    # The kernels keep this much scratch for as long as they are open.
    kept_scratch_bytes: ClassVar[int] = 0

    # The bytes that the rank has to itself.
    memory: int

    @property
    @abstractmethod
    def name(self) -> str:
        """All ranks of a worker must have the same."""

    @abstractmethod
    def open(self, dtype: DType, setup: RankSetup | None = None) -> "Kernels[Any]":
        """Imports torch and makes the kernels. This also sets torch's thread count."""

    @property
    def gpu_index(self) -> int | None:
        """The GPU that the rank's collectives use. None means Gloo on the CPU."""
        return None

    def with_defaults(self, config: EngineConfig, layout: Layout) -> EngineConfig:
        """Resolves the settings whose default depends on the backend."""
        return config

    def usable_bytes(self, config: EngineConfig) -> int:
        return self.memory

    def describe_usable_bytes(self, config: EngineConfig) -> str:
        """A clause for the message that says why a rank does not fit."""
        return f"its share of the free memory is {readable(self.memory)}"

    def default_cache_blocks(self, room: int, ever_needed: int) -> int:
        """The cache's size without --kv-cache-tokens, if `room` blocks would fit."""
        return min(ever_needed, int(room * _HOST_CACHE_SHARE))

    def plain_format(self, dtype: DType, stored_dtype: str) -> PlainFormat:
        """The format in which unquantised weights are kept."""
        return PLAIN_FORMATS[dtype]

    def activation_bytes(self, dtype: DType) -> int:
        """The size of one number of the activations."""
        return PLAIN_FORMATS[dtype].element_bytes

    @abstractmethod
    def matrix_bytes(self, weight_format: WeightFormat, rows: int, inputs: int) -> int:
        """The size of one matrix once it is packed."""

    def dequantising_bytes(self, largest_matrix: int) -> int:
        """The scratch of a product with quantised weights of this many numbers."""
        return 0

    @abstractmethod
    def mla_scratch(self, shape: MlaShape, tokens: int, element_bytes: int) -> int:
        """What latent attention needs beside the activations, at any context."""

    def grouped_attention_scratch(self, heads: int, tokens: int) -> int:
        return 0

    def split_scratch(self, heads: int, latent: int) -> int:
        """What absorbed attention keeps for contexts that it splits. `mla_scratch` includes it."""
        return 0

    def selection_scratch(self) -> int:
        """What an indexer needs to select entries for sparse attention."""
        return 0

    def graph_sizes(self, config: EngineConfig, ranks: int) -> list[int]:
        """The numbers of rows for which decode steps are captured, in rising order."""
        return []

    def graph_bytes(self, sizes: list[int], needs: GraphNeeds) -> int:
        return 0

    def pads_graphs(self, config: EngineConfig) -> bool:
        """Whether steps are padded to a graph's size, which takes a spare cache block."""
        return False
