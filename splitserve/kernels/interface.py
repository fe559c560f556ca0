"""What a backend provides. Shapes use T tokens, S sequences, H heads and E experts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from splitserve.kernels.fp8 import Matrix
from splitserve.kernels.gate import Gate

# A matrix, or a group of equal ones, in whatever form its backend multiplies fastest.
Weight = TypeVar("Weight")

CHECKSUM_FACTOR = 0x9E3779B1


@dataclass(frozen=True, eq=False)
class Pages:
    """Where some sequences' cache entries lie, and which of their tokens are queries."""

    block_tables: Tensor  # [S, blocks] int32
    query_starts: Tensor  # [S + 1] int32; a sequence's queries are its last tokens
    sequence_of: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    # Only expanded attention reads these, so graphs leave them out.
    key_starts: Tensor | None = None  # [S + 1] int64: the running sum of `lengths`
    lengths: tuple[int, ...] = ()
    query_counts: tuple[int, ...] = ()


class Kernels(Protocol[Weight]):
    """`cache` is one layer, [blocks, block size, latent + rope], in any block stride.

    An FP8 cache is [blocks, block size, entry bytes] uint8.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype

    def pack(self, matrices: Iterable[Matrix], groups: int = 1, gated: bool = False) -> Weight:
        """Copies `groups` [outputs, inputs] matrices. Gated ones are gate rows, then up rows."""

    def stored_type(self, matrix: Matrix) -> torch.dtype:
        """The type that `pack` would keep this matrix in."""

    def weight_bytes(self, weight: Weight) -> int: ...

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """x [T, inputs] @ weight.T; for a gated weight, silu(gate) * up."""

    def linear_per_head(self, x: Tensor, weight: Weight) -> Tensor:
        """[T, H, inputs] to [T, H, outputs], with one matrix for each head."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        """Adds `addend` to x in place, then returns x normalised. `weight` is float32."""

    def rope_and_cache(
        self,
        q: Tensor,  # [T, H, nope + rope]
        kv: Tensor,  # [T, latent + rope]
        norm_weight: Tensor,  # [latent] float32
        eps: float,
        turns: Tensor,  # [T, rope / 2, 2] float32: cosine and sine
        cache: Tensor,
        slots: Tensor,  # [T] int64: block * block size + offset
    ) -> None:
        """Rotates q in place, and stores the normalised latent with the rotated key."""

    def absorbed_attention(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, pages: Pages, scale: float
    ) -> Tensor:
        """Causal attention on the entries themselves. Returns latents, [T, H, latent]."""

    def expanded_attention(
        self, q: Tensor, key_up: Weight, value_up: Weight, cache: Tensor, pages: Pages, scale: float
    ) -> Tensor:
        """Causal attention on keys and values expanded a stretch at a time: [T, H, value]."""

    def route(self, x: Tensor, weight: Weight, bias: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32) and their weights (float32), both [T, top k]."""

    def add_experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Weight, down: Weight
    ) -> None:
        """Adds the chosen experts' weighted outputs to `out`. A choice of -1 adds nothing."""

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        """One int64 for each of the listed rows of `pool`, [blocks, bytes] uint8.

        It is the wrapping sum of 32-bit word i times ((2i + 1) * CHECKSUM_FACTOR mod 2^32). The
        factors are odd and distinct, so any changed word or swapped pair of words changes it, and
        a device can compute it in parallel. Words count from `first_word`, so the sums of a
        block's pipeline pieces add up to the block's. It guards against faults, not forgery.
        """
