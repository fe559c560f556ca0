"""Finds where each tensor lies in a safetensors file, without reading any of its values."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from splitserve.errors import UserError

DAMAGE_REMEDY = "Download or copy the checkpoint again."
# This is the format's own limit.
MAX_HEADER_BYTES = 100_000_000

# A file begins with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8
_READ_BYTES = 64 << 10
_KEEP_IN_PLACE = "Leave the model's folder as it is until its workers are ready."


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    # This is safetensors' name for the type, such as BF16.
    dtype: str
    shape: tuple[int, ...]
    # These count bytes in the file.
    start: int
    size: int
    # This is the file's time of modification when its header was read.
    modified_ns: int


Tensors = dict[str, StoredTensor]


@contextlib.contextmanager
def open_file_of(tensor: StoredTensor) -> Iterator[BinaryIO]:
    """Refuses a file that has changed since its header was read, as it may hold other weights."""
    try:
        file = tensor.file.open("rb", buffering=0)
    except OSError as error:
        raise UserError(
            f"{tensor.file} can no longer be read: {error.strerror}. {_KEEP_IN_PLACE}"
        ) from None
    with file:
        if os.fstat(file.fileno()).st_mtime_ns != tensor.modified_ns:
            raise UserError(f"{tensor.file} changed while it was being loaded. {_KEEP_IN_PLACE}")
        yield file


def read_header(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"{path} is missing. {DAMAGE_REMEDY}")
    try:
        # `safe_open` is called only because it checks the header and the file's length.
        with path.open("rb") as file, safe_open(path, "numpy"):
            pieces = iter(partial(file.read, _READ_BYTES), b"")
            return parse_header(path, pieces, os.fstat(file.fileno()).st_mtime_ns)
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). {DAMAGE_REMEDY}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None


def parse_header(path: Path, pieces: Iterable[bytes], modified_ns: int) -> Tensors:
    """Takes only as many of a file's successive `pieces` as its header fills."""
    data = bytearray()
    data_start = _LENGTH_BYTES
    for piece in pieces:
        data += piece
        data_start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        if len(data) >= data_start or data_start > MAX_HEADER_BYTES:
            break
    if len(data) < data_start:
        raise ValueError(f"{path.name} does not begin with a safetensors header.")

    header = json.loads(data[_LENGTH_BYTES:data_start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = StoredTensor(
            file=path,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            start=data_start + begin,
            size=end - begin,
            modified_ns=modified_ns,
        )
    return tensors
