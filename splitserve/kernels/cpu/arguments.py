"""Turns tensors into the addresses and structures that the C library takes.

C trusts the addresses that it is given, so each is taken through a check of its layout.
"""

from functools import cache as memoize
from typing import get_args

import torch
from torch import Tensor

from splitserve.kernels.cpu import library
from splitserve.kernels.gate import Gate, Scoring
from splitserve.kernels.interface import AttentionMetadata

# These are the C library's codes for the types of cache entries.
_CACHE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}


def dense_address(x: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert x.dtype is dtype and x.is_contiguous()
    return x.data_ptr()


def strided_address(x: Tensor) -> int:
    """The address of a tensor whose rows are dense, but may lie apart."""
    assert x.dtype is torch.float32 and x.stride(-1) == 1
    return x.data_ptr()


def heads_address(q: Tensor) -> int:
    """The address of [T, H, width], where each token's heads follow one another."""
    assert q.shape[1] == 1 or q.stride(1) == q.shape[2]
    return strided_address(q)


def cache_struct(cache: Tensor, latent: int, rope: int = 0) -> library.Cache:
    block_stride = cache.stride(0) * cache.itemsize
    block_size = cache.shape[1]
    entry_bytes = cache.stride(1) * cache.itemsize
    width = latent + rope
    type_code = _CACHE_CODES[cache.dtype]
    # Every call builds these structures, and ctypes fills them faster by position than by name.
    return library.Cache(
        cache.data_ptr(), type_code, block_stride, block_size, entry_bytes, latent, width
    )


def pages_struct(metadata: AttentionMetadata) -> library.Pages:
    table_stride = metadata.block_tables.shape[1]
    return library.Pages(
        dense_address(metadata.block_tables, torch.int32),
        dense_address(metadata.sequence_of, torch.int32),
        dense_address(metadata.positions, torch.int32),
        dense_address(metadata.query_starts, torch.int32),
        table_stride,
    )


@memoize
def gate_struct(gate: Gate) -> library.Gate:
    # The C library numbers the kinds of scoring in the order in which `Scoring` lists them.
    fields = vars(gate) | {"scoring": get_args(Scoring).index(gate.scoring)}
    return library.Gate(**fields)
