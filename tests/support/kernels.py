"""Inputs for the kernels' tests. It needs only torch, as `make gpu-check` uses it."""

import random

import torch

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.formats.fp8 import fp8_entry_bytes
from splitserve.kernels.formats.fp8_matrix import FP8, Fp8Matrix, encode_entries
from splitserve.kernels.gate import Gate

GATES = {
    "softmax": Gate(20, 3, 1, 1, 1, "softmax", False, 1.0),
    "group-limited": Gate(20, 3, 5, 2, 1, "softmax", False, 16.0),
    "bias-corrected sigmoid": Gate(20, 4, 4, 2, 2, "sigmoid", True, 2.5),
    "square root of softplus": Gate(20, 4, 1, 1, 1, "sqrtsoftplus", True, 1.5),
}


def random_matrices(groups, rows, inputs, dtype, first=0, step=0):
    """FP8 ones are cut from their blocks at `first`, and each further group `step` later."""
    if dtype != FP8:
        return (torch.randn(groups, rows, inputs) / inputs**0.5).to(dtype)
    values = torch.randn(rows + 300, inputs + 300).to(FP8)
    scales = torch.rand(9, 16) / inputs**0.5
    starts = [first + step * group for group in range(groups)]
    return [Fp8Matrix.cut(values, scales, range(s, s + rows), range(s, s + inputs)) for s in starts]


def nan_cache(blocks, block_size, latent, rope, dtype, device="cpu"):
    """The middle layer of three."""
    size = fp8_entry_bytes(latent, rope) if dtype == FP8 else (latent + rope) * dtype.itemsize
    memory = torch.full((blocks, 3, block_size, size), 0xFF, dtype=torch.uint8, device=device)
    return memory.view(torch.uint8 if dtype == FP8 else dtype)[:, 1]


def paged_contexts(spans, latent, rope, dtype, device="cpu", block_size=16):
    """Sequences of (earlier tokens, queries) in scattered blocks. Unused slots hold NaN."""
    blocks, chunks = random.Random(0).sample(range(200), 200), []
    cache = nan_cache(200, block_size, latent, rope, dtype, device)
    for start, count in spans:
        table = [blocks.pop() for _ in range(-(-(start + count) // block_size))]
        positions, plain = torch.arange(start + count), torch.randn(start + count, latent + rope)
        entries = (
            encode_entries(*plain.split([latent, rope], 1)) if dtype == FP8 else plain.to(dtype)
        )
        cache[torch.tensor(table)[positions // block_size], positions % block_size] = entries.to(
            device
        )
        chunks.append(Chunk([0] * count, start, table, None))
    return cache, make_attention_metadata(chunks, torch.device(device))
