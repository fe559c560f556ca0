"""What every weight format states about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class StoredForm(NamedTuple):
    """What a tensor of a checkpoint must look like."""

    shape: Shape
    # These are the allowed types as safetensors names them, with the usual one first.
    dtypes: tuple[str, ...]


class WeightFormat(ABC):
    name: str
    # Its `QuantisedMatrix` is given as "module:name", because importing that imports torch.
    matrix_class: str | None = None
    # Checkpoints use this format only for routed experts, beside another for the other matrices.
    is_for_experts_only = False
    # A shard can begin and end only at multiples of this many inputs.
    input_alignment = 1

    def is_announced_by(self, quantization_config: Mapping[str, Any]) -> bool:
        """Whether a config.json with these settings has matrices in this format."""
        return False

    @abstractmethod
    def recognises(self, dtype: str, shape: Shape) -> bool:
        """Whether a matrix of this shape, whose values are stored as `dtype`, is in this format."""

    @abstractmethod
    def stored_forms(self, name: str, shape: Shape) -> dict[str, StoredForm]:
        """The tensors that hold a matrix in a checkpoint: its values and any scales."""

    @abstractmethod
    def row_bytes(self, inputs: int) -> int:
        """The size of one row that has its own copy of any scales."""

    def compact_bytes(self, rows: int, inputs: int) -> int:
        """The size of a matrix whose rows share scales wherever the format lets them."""
        return rows * self.row_bytes(inputs)
