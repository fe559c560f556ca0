"""Operations so light that every backend leaves them to torch. None waits for a device."""

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.gate import Gate


def rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies RoPE: each pair of neighbours is rotated by its cosine and sine."""
    pairs = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    product = torch.view_as_complex(pairs.unflatten(-1, (-1, 2))) * torch.view_as_complex(cos_sin)
    return torch.view_as_real(product).flatten(-2).to(x.dtype)


def rotate_ends(x: Tensor, cos_sin: Tensor) -> None:
    """Applies RoPE in place to the last values of each head of [T, H, width]."""
    rope = 2 * cos_sin.shape[1]
    ends = x[..., -rope:]
    ends.copy_(rotated(ends, cos_sin[:, None]))


def read_slots(cache: Tensor, slots: Tensor) -> Tensor:
    block_size = cache.shape[1]
    return cache[slots // block_size, slots % block_size]


def write_slots(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    block_size = cache.shape[1]
    cache[slots // block_size, slots % block_size] = entries.to(cache.dtype)


def gate_scores(logits: Tensor, gate: Gate) -> Tensor:
    if gate.scoring == "sqrtsoftplus":
        return functional.softplus(logits).sqrt()
    if gate.scoring == "sigmoid":
        return logits.sigmoid()
    return logits.softmax(dim=-1)
