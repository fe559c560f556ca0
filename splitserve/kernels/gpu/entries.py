"""What the attention kernels are told about a cache."""

import math
from typing import Any

from triton import next_power_of_2

from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gpu.launch import Stride, TensorForm
from splitserve.kernels.gpu.targets import Target

# The kernels take exponentials in base 2, so their scale includes this factor.
LOG2_E = math.log2(math.e)
# Triton's `dot` takes no side shorter than this.
_MIN_DOT_SIDE = 16


def padded(size: int) -> int:
    """The side of a tile that holds this many numbers."""
    return max(_MIN_DOT_SIDE, int(next_power_of_2(size)))


def entry_arguments(cache: TensorForm, block_size: int, latent: int, rope: int) -> dict[str, Any]:
    """The arguments by which a kernel finds the parts of an MLA cache's entries."""
    return {
        "block_stride": Stride(cache.strides[0]),
        "BLOCK": block_size,
        "ENTRY": cache.strides[1],
        "LATENT": latent,
        "ROPE": rope,
        "LATENT2": padded(latent),
        "ROPE2": padded(rope),
        "RUN": min(FP8_BLOCK, padded(latent)),
    }


def cache_format(target: Target) -> str:
    """An FP8 cache is e4m3 on every card, so that any two can exchange it.

    A card that lacks that type widens it by moving bits.
    """
    return "e4m3" if target.fp8 == "e4m3" else "bits"
