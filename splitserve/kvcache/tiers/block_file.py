"""The format of the disk tier's files. Each has one run of blocks. Numbers are little-endian.

    4 bytes          "SSKV"
    uint32           the format's version
    uint64           the bytes in a block
    uint32           the number of the first block in its sequence
    uint32           the number of blocks, n
    n x 16 bytes     their hashes
    n x int64        their checksums
    8 bytes          BLAKE2b of "FOLDER/GROUP" and all of the above
    n blocks         each with every layer of the model, in order

FOLDER is the name of the file's folder, which stands for the weights and the cache's format. A file
that is copied into another model's folder is therefore refused there.
"""

import os
import re
import struct
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from splitserve.kvcache.blocks import HASH_BYTES, split_hashes
from splitserve.kvcache.tiers.tier import Bytes, Run, Stored

FORMAT_VERSION = 1
# Nothing is ever removed unless its path within the cache's folder has this form.
NAME = re.compile(r"(?P<folder>\w[\w-]*)/(?P<group>[a-z]+)-\d+-[0-9a-f]{32}\.kv")

_MAGIC = b"SSKV"
_START = struct.Struct("<4sIQII")
_CHECKSUM = np.dtype("<i8")
_DIGEST_BYTES = 8


class BadFileError(Exception):
    """A file is not what its name says. The message completes "The file ..."."""


class Header(NamedTuple):
    run: Run
    block_bytes: int
    checksums: list[int]


def name_of(folder: str, run: Run) -> str:
    """The last hash covers all before it, so files with the same name have the same blocks."""
    return f"{folder}/{run.group}-{run.first}-{run.hashes[-1].hex()}.kv"


def encode_header(folder: str, header: Header) -> bytes:
    run = header.run
    fields = [
        _START.pack(_MAGIC, FORMAT_VERSION, header.block_bytes, run.first, len(run.hashes)),
        *run.hashes,
        np.array(header.checksums, _CHECKSUM).tobytes(),
    ]
    described = b"".join(fields)
    return described + _digest(folder, run.group, described)


def read_header(root: Path, name: str) -> Header:
    with (root / name).open("rb") as file:
        return _read_header(file, name)


def read_blocks(root: Path, name: str, wanted: Run, block_bytes: int) -> Stored:
    """Reads a part of the file's run."""
    with (root / name).open("rb") as file:
        header = _read_header(file, name)
        skipped = wanted.first - header.run.first
        count = len(wanted.hashes)
        if header.run.after(skipped).head(count) != wanted or header.block_bytes != block_bytes:
            raise BadFileError("has other blocks than the index says")
        rows: Bytes = np.empty((count, block_bytes), np.uint8)
        file.seek(skipped * block_bytes, os.SEEK_CUR)
        if file.readinto(rows.data) != rows.nbytes:
            raise BadFileError("is cut short")
    return Stored(list(rows), header.checksums[skipped : skipped + count])


def _read_header(file: BinaryIO, name: str) -> Header:
    named = NAME.fullmatch(name)
    start = file.read(_START.size)
    if not named or len(start) < _START.size or not start.startswith(_MAGIC):
        raise BadFileError("is no block file")
    _, version, block_bytes, first, count = _START.unpack(start)
    if version != FORMAT_VERSION:
        raise BadFileError(f"has format {version}, and this release reads {FORMAT_VERSION}")
    size = _START.size + count * (HASH_BYTES + _CHECKSUM.itemsize + block_bytes) + _DIGEST_BYTES
    if os.fstat(file.fileno()).st_size != size:
        raise BadFileError("is not as long as its header says")
    hashes = file.read(count * HASH_BYTES)
    checksums = file.read(count * _CHECKSUM.itemsize)
    digest = _digest(named["folder"], named["group"], start + hashes + checksums)
    if file.read(_DIGEST_BYTES) != digest:
        raise BadFileError("has a damaged header, or one of another model")
    run = Run(named["group"], first, split_hashes(hashes))
    return Header(run, block_bytes, np.frombuffer(checksums, _CHECKSUM).tolist())


def _digest(folder: str, group: str, described: bytes) -> bytes:
    return blake2b(f"{folder}/{group}".encode() + described, digest_size=_DIGEST_BYTES).digest()
