"""Unquantised weights."""

from dataclasses import dataclass

from splitserve.config import DType
from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat

FLOAT_TYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class PlainFormat(WeightFormat):
    """A checkpoint may store any float type. `name` is the type that a backend keeps."""

    name: str
    element_bytes: int

    def recognises(self, dtype: str, shape: Shape) -> bool:
        return dtype in FLOAT_TYPES

    def stored_forms(self, name: str, shape: Shape) -> dict[str, StoredForm]:
        return {name: StoredForm(shape, FLOAT_TYPES)}

    def row_bytes(self, inputs: int) -> int:
        return inputs * self.element_bytes


PLAIN_FORMATS: dict[DType, PlainFormat] = {
    "bfloat16": PlainFormat("bfloat16", element_bytes=2),
    "float32": PlainFormat("float32", element_bytes=4),
}
