"""The file in which a rank's packed weights are shared.

It has a header, then a table of the weights in JSON, and then each weight's bytes. The header has
a magic string, the format's version, the table's length, and an XXH3 checksum of all that follows.
"""

import json
import mmap
import os
import struct
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from splitserve.kernels.cpu.weight import Memory, PackedWeight, WeightForm

FORMAT_VERSION = 2

_MAGIC = b"splitserve-wts"
_HEADER = struct.Struct("<14sHQQ")
_CACHE_LINE = 64


class DamagedFileError(Exception):
    """The file is not whole, or not in this version of the format."""


class StoredWeight(NamedTuple):
    form: WeightForm
    memory: Memory
    phases: list[int]
    is_compact: list[bool]


def file_size(weights: list[PackedWeight]) -> int:
    return _offsets(len(_table(weights)), [weight.form for weight in weights])[-1]


def write_weights(file: BinaryIO, weights: list[PackedWeight]) -> None:
    """The file must have its size already. Each weight moves into it, which frees its memory."""
    table = _table(weights)
    pages = _map(file, mmap.ACCESS_WRITE)
    pages[_HEADER.size : _HEADER.size + len(table)] = np.frombuffer(table, np.uint8)
    offsets = _offsets(len(table), [weight.form for weight in weights])
    for weight, offset in zip(weights, offsets, strict=False):
        memory = pages[offset : offset + weight.form.nbytes]
        memory[:] = weight.memory
        weight.use(memory)
    _HEADER.pack_into(pages.data, 0, _MAGIC, FORMAT_VERSION, len(table), _checksum(pages))


def read_weights(path: Path) -> list[StoredWeight]:
    """Maps the weights read-only. It raises OSError or DamagedFileError."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < _HEADER.size:
            raise DamagedFileError("it is cut short")
        pages = _map(file, mmap.ACCESS_READ)
    magic, version, table_length, checksum = _HEADER.unpack_from(pages.data)
    if (magic, version) != (_MAGIC, FORMAT_VERSION):
        raise DamagedFileError("it is in another format")
    if checksum != _checksum(pages):
        raise DamagedFileError("its checksum does not match")
    try:
        table = json.loads(pages[_HEADER.size : _HEADER.size + table_length].tobytes())
    except ValueError:
        raise DamagedFileError("its header is damaged") from None
    forms = [WeightForm(*entry["form"]) for entry in table]
    return [
        StoredWeight(
            form, pages[offset : offset + form.nbytes], entry["phases"], entry["is_compact"]
        )
        for form, offset, entry in zip(forms, _offsets(table_length, forms), table, strict=False)
    ]


def _table(weights: list[PackedWeight]) -> bytes:
    entries = [
        {"form": each.form, "phases": each.phases[:], "is_compact": each.is_compact[:]}
        for each in weights
    ]
    return json.dumps(entries).encode()


def _offsets(table_length: int, forms: list[WeightForm]) -> list[int]:
    """Where each weight begins, and then where the file ends."""
    sizes = [_HEADER.size + table_length, *(form.nbytes for form in forms)]
    return list(accumulate(size + -size % _CACHE_LINE for size in sizes))


def _map(file: BinaryIO, access: int) -> Memory:
    pages = mmap.mmap(file.fileno(), 0, access=access)
    # Only some file systems have huge pages.
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _checksum(pages: Memory) -> int:
    # This import is here because `make gpu-check` runs without xxhash.
    import xxhash

    return xxhash.xxh3_64_intdigest(pages[_HEADER.size :].data)
