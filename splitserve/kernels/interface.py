"""What a backend provides. Shapes use T tokens, S sequences, H heads and E experts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.runtime import Runtime
from splitserve.kernels.sizes import ceil_div

# A matrix, or a group of equal ones, in whatever form its backend multiplies fastest.
Weight = TypeVar("Weight")

CHECKSUM_FACTOR = 0x9E3779B1


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where some sequences' cache entries lie, and which of their tokens are queries."""

    block_tables: Tensor  # [S, blocks] int32
    query_starts: Tensor  # [S + 1] int32; a sequence's queries are its last tokens
    sequence_of: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    # Only expanded attention reads these, so graphs leave them out.
    key_starts: Tensor | None = None  # [S + 1] int64: the running sum of `lengths`
    lengths: tuple[int, ...] = ()
    query_counts: tuple[int, ...] = ()

    def slots(self, indices: Tensor, ratio: int, block_size: int) -> Tensor:
        """Finds each query's entries, [T, n], in a cache that has one for every `ratio` tokens.

        An entry lies in the block of its last token. One that does not exist gets any slot.
        """
        last = (indices + 1) * ratio - 1
        places = (last // block_size).clamp(0, self.block_tables.shape[1] - 1)
        blocks = self.block_tables[self.sequence_of[:, None], places]
        return (blocks * ceil_div(block_size, ratio) + last % block_size // ratio).int()


@dataclass(frozen=True, eq=False)
class Compression:
    """Pools `ratio` tokens, or with two spans those before them too, by a softmax of their gates.

    A raw entry is a value for each span, earliest first, and then a gate for each.
    """

    bias: Tensor  # [ratio, spans * width] float32, added to the gates
    norm_weight: Tensor  # [width] float32
    eps: float


class Kernels(Protocol[Weight]):
    """`cache` is one layer, [blocks, block size, latent + rope], in any block stride.

    An FP8 cache is [blocks, block size, entry bytes] uint8.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype

    @property
    def runtime(self) -> Runtime: ...

    def pack(
        self,
        matrices: Iterable[Matrix],
        groups: int = 1,
        gated: bool = False,
        limit: float = math.inf,
    ) -> Weight:
        """Copies `groups` [outputs, inputs] matrices. Gated ones are gate rows, then up rows.

        Their gates are capped at `limit`, and so is the size of their up values.
        """

    def stored_type(self, matrix: Matrix) -> torch.dtype:
        """The type to keep an unquantised matrix in, such as the embedding table."""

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
        cos_sin: Tensor,  # [T, rope / 2, 2] float32: cosine and sine
        cache: Tensor,
        slots: Tensor,  # [T] int64: block * block size + offset
    ) -> None:
        """Rotates q in place, and stores the normalised latent with the rotated key."""

    def absorbed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        """Causal attention on the entries themselves. Returns latents, [T, H, latent]."""

    def expanded_attention(
        self,
        q: Tensor,
        key_up: Weight,
        value_up: Weight,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        """Causal attention on keys and values expanded a stretch at a time: [T, H, value]."""

    def listed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        counts: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Absorbed attention on the first `counts` [T] of `slots` [T, n], both int32.

        Also returns the logarithm of each softmax's sum, [T, H] float32. No entries give zeros.
        """

    def grouped_attention(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        """Causal attention of [T, H, width] on [blocks, block size, groups, key + value]."""

    def select_entries(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        top_k: int,
        ratio: int,
        block_size: int,
    ) -> Tensor:
        """For each query, the indices of the `top_k` finished entries of most merit, in any order.

        Merit is the sum over heads of weights [T, H] float32 times relu(q . entry). Where there
        are fewer entries, they come first. See `AttentionMetadata.slots`.
        """

    def compress(
        self,
        how: Compression,
        raw: Tensor,
        recent: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        """Each token that ends a group stores its pooled, normalised and rotated entry.

        `recent` [T, n] has the slots in `raw` of the token itself and of those before it.
        """

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        """Normalises the columns of [T, n, n] float32 in place, then rows and columns in turn."""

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
