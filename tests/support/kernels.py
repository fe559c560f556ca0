"""Inputs for the kernels' tests. It needs only torch and pytest, as `make gpu-check` uses it."""

import random
from dataclasses import replace
from typing import Any, NamedTuple

import pytest
import torch

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.formats.fp8 import FP8_BLOCK, fp8_entry_bytes
from splitserve.kernels.formats.fp8_matrix import FP8, Fp8Matrix, encode_entries
from splitserve.kernels.gate import Gate
from splitserve.kernels.sizes import ceil_div

BLOCK_SIZE = 16
_POOL_BLOCKS = 200

_SOFTMAX_GATE = Gate(
    experts=20,
    top_k=3,
    groups=1,
    top_groups=1,
    group_score_terms=1,
    scoring="softmax",
    normalize=False,
    scale=1.0,
)
_NORMALISING_GATE = replace(_SOFTMAX_GATE, top_k=4, normalize=True)
GATES = {
    "bias-corrected sigmoid": replace(
        _NORMALISING_GATE, groups=4, top_groups=2, group_score_terms=2, scoring="sigmoid", scale=2.5
    ),
    "softmax": _SOFTMAX_GATE,
    "group-limited": replace(_SOFTMAX_GATE, groups=5, top_groups=2, scale=16.0),
    "square root of softplus": replace(_NORMALISING_GATE, scoring="sqrtsoftplus", scale=1.5),
}


def first_by_default(names, cases, ids=str):
    """Parametrises a test so that `make test` runs its first case, and `test-full` the others."""
    params = []
    for index, case in enumerate(cases):
        values = [case] if isinstance(names, str) else case
        params.append(pytest.param(*values, marks=[pytest.mark.full] if index > 0 else []))
    return pytest.mark.parametrize(names, params, ids=ids)


class Weights(NamedTuple):
    """The same matrices, packed by the backend under test and by the reference."""

    tested: Any
    reference: Any


def random_matrices(groups, outputs, inputs, dtype, gated=False, first=0, step=0):
    """FP8 matrices are cut from their blocks at `first`, and each further group `step` later."""
    rows = 2 * outputs if gated else outputs
    if dtype != FP8:
        return (torch.randn(groups, rows, inputs) / inputs**0.5).to(dtype)
    values = torch.randn(rows + 300, inputs + 300).to(FP8)
    scales = torch.rand(9, 16) / inputs**0.5
    starts = [first + step * group for group in range(groups)]
    return [
        Fp8Matrix.cut(values, scales, range(start, start + rows), range(start, start + inputs))
        for start in starts
    ]


def random_bias(gate):
    """Gates that score by softmax have no bias."""
    bias = torch.randn(gate.experts)
    return bias.zero_() if gate.scoring == "softmax" else bias


def every_fp8_number():
    """All 254 of them, with the positive ones first and in rising order."""
    codes = [code for code in range(256) if code not in (0x7F, 0xFF)]
    return torch.tensor(codes, dtype=torch.uint8).view(FP8)


def unscaled(values):
    """An FP8 matrix whose scales are all 1."""
    rows, inputs = values.shape
    scales = torch.ones(ceil_div(rows, FP8_BLOCK), ceil_div(inputs, FP8_BLOCK))
    return Fp8Matrix.cut(values, scales, range(rows), range(inputs))


def nan_cache(blocks, block_size, latent, rope, dtype, device="cpu"):
    """One layer of a cache that is full of NaN. It is the middle of three, so it has gaps."""
    size = fp8_entry_bytes(latent, rope) if dtype == FP8 else (latent + rope) * dtype.itemsize
    memory = torch.full((blocks, 3, block_size, size), 0xFF, dtype=torch.uint8, device=device)
    return memory.view(torch.uint8 if dtype == FP8 else dtype)[:, 1]


def paged_contexts(spans, latent, rope, dtype, device="cpu"):
    """Sequences of (earlier tokens, queries) in scattered blocks. Unused slots hold NaN."""
    free_blocks = random.Random(0).sample(range(_POOL_BLOCKS), _POOL_BLOCKS)
    cache = nan_cache(_POOL_BLOCKS, BLOCK_SIZE, latent, rope, dtype, device)
    chunks = []
    for earlier, queries in spans:
        length = earlier + queries
        table = [free_blocks.pop() for _ in range(ceil_div(length, BLOCK_SIZE))]
        numbers = torch.randn(length, latent + rope)
        if dtype == FP8:
            entries = encode_entries(numbers[:, :latent], numbers[:, latent:])
        else:
            entries = numbers.to(dtype)
        positions = torch.arange(length)
        blocks = torch.tensor(table)[positions // BLOCK_SIZE]
        cache[blocks, positions % BLOCK_SIZE] = entries.to(device)
        chunks.append(Chunk([0] * queries, earlier, table))
    return cache, make_attention_metadata(chunks, torch.device(device))
