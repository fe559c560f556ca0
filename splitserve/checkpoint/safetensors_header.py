"""Finds where each tensor lies in a safetensors file, without reading any of its values."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from splitserve.errors import UserError

DAMAGE_REMEDY = "Download or copy the checkpoint again."

# A file begins with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    # This is safetensors' name for the type, such as BF16.
    dtype: str
    shape: tuple[int, ...]
    # These count bytes in the file.
    start: int
    size: int


@contextlib.contextmanager
def open_weights(path: Path) -> Iterator[BinaryIO]:
    """Opens a file whose header has been read, and which may have gone since."""
    try:
        with path.open("rb", buffering=0) as file:
            yield file
    except OSError as error:
        raise UserError(
            f"{path} can no longer be read: {error.strerror or error}. "
            "Keep the model's folder in place until its workers are ready."
        ) from None


def read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        remedy = DAMAGE_REMEDY
        if any(path.parent.glob("*.bin")):
            remedy = "Pickled .bin weights can run code and are not read: convert to safetensors."
        raise UserError(f"{path} is missing. {remedy}")
    try:
        # `safe_open` is called only because it checks the header and the file's length.
        with path.open("rb") as file, safe_open(path, "numpy"):
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_bytes))
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). {DAMAGE_REMEDY}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None

    header.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + header_bytes
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = StoredTensor(
            file=path,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            start=data_start + begin,
            size=end - begin,
        )
    return tensors
