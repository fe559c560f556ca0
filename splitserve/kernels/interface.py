"""The operations that a backend provides.

Shapes use T for tokens, S for sequences, H for heads and E for experts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations
from splitserve.kernels.expert_map import Choices, ExpertMap
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.runtime import Runtime
from splitserve.kernels.sizes import ceil_div
from splitserve.kernels.token_rows import RowKernels

# A weight is a matrix, or a group of equal shape, in the form that its backend multiplies fastest.
Weight = TypeVar("Weight")

CHECKSUM_FACTOR = 0x9E3779B1


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where some sequences' cache entries lie, and which of their tokens are queries.

    A backend may keep what it derives from one, so other positions need a new one.
    """

    block_tables: Tensor  # [S, blocks] int32
    # A sequence's queries are its last tokens. These are the rows at which they start.
    query_starts: Tensor  # [S + 1] int32
    # These are each query's sequence, and its position there.
    sequence_of: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    # Only expanded attention reads these, so graphs leave them out. `key_starts` is the running
    # sum of the sequences' `lengths`.
    key_starts: Tensor | None = None  # [S + 1] int64
    lengths: tuple[int, ...] = ()
    query_counts: tuple[int, ...] = ()

    def slots(self, indices: Tensor, ratio: int, block_size: int) -> Tensor:
        """Finds each query's entries, [T, n], in a cache that has one for every `ratio` tokens.

        An entry lies in the block of its last token. One that does not exist gets any slot.
        """
        last_token = (indices + 1) * ratio - 1
        table_index = (last_token // block_size).clamp(0, self.block_tables.shape[1] - 1)
        blocks = self.block_tables[self.sequence_of[:, None], table_index]
        entries_per_block = ceil_div(block_size, ratio)
        return (blocks * entries_per_block + last_token % block_size // ratio).int()


@dataclass(frozen=True, eq=False)
class Compression:
    """Pools `ratio` tokens, or with two spans those before them too, by a softmax of their gates.

    A raw entry is a value for each span, earliest first, and then a gate for each.
    """

    # The bias is added to the gates.
    bias: Tensor  # [ratio, spans * width] float32
    norm_weight: Tensor  # [width] float32
    eps: float


class Kernels(Protocol[Weight]):
    """A backend's operations. `reference` defines what each must compute.

    A `cache` is one layer, [blocks, block size, latent + rope], with any stride between blocks. An
    FP8 cache is [blocks, block size, entry bytes] uint8. A slot is block * block size + offset.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype

    @property
    def runtime(self) -> Runtime: ...

    @property
    def token_rows(self) -> RowKernels: ...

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

    def weight_bytes(self, weight: Weight) -> int: ...

    def look_up(self, weight: Weight, rows: Tensor) -> Tensor:
        """Some rows of one plain or integer matrix, as activations. `rows` is int64."""

    def quantise(self, x: Activations, weight: Weight) -> Activations:
        """Returns x as `Quantised` if products with this weight can be in FP8, and else plain."""

    def linear(self, x: Activations, weight: Weight) -> Tensor:
        """Returns x [T, inputs] @ weight.T or, for a gated weight, silu(gate) * up."""

    def mlp(self, x: Activations, gate_up: Weight, down: Weight) -> Tensor:
        """`linear` with a gated weight, and then with another."""

    def linear_per_head(self, x: Tensor, weight: Weight) -> Tensor:
        """Takes [T, H, inputs] to [T, H, outputs], with one matrix for each head."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        """Adds `addend` to x in place, then returns x normalised. `weight` is float32."""

    def rms_norm_for_fp8(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Activations:
        """`rms_norm` ahead of products with FP8 weights. It may round its result for them too."""

    def rope_and_cache(
        self,
        q: Tensor,  # [T, H, nope + rope]
        kv: Tensor,  # [T, latent + rope]
        norm_weight: Tensor,  # [latent] float32
        eps: float,
        cos_sin: Tensor,  # [T, rope / 2, 2] float32: cosine and sine
        cache: Tensor,
        slots: Tensor,  # [T] int64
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
        """Causal MLA on the cache entries themselves. Returns latents, [T, H, latent]."""

    def expanded_attention(
        self,
        q: Tensor,
        key_up: Weight,
        value_up: Weight,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        """Causal MLA on keys and values, expanded a segment at a time. Returns [T, H, value]."""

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

        It also returns the log-sum-exp of each query's scores, [T, H] float32. A query with no
        entries gets an output of zeros.
        """

    def grouped_attention(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        """Causal grouped-query attention (GQA) of q [T, H, width].

        The cache is [blocks, block size, groups, key + value], with any strides between entries. In
        FP8, the key and the value each have the form of a latent with no RoPE key.
        """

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

        An entry's merit is the indexer's score: the sum over heads of weights [T, H] float32 times
        relu(q . entry). If a query has fewer entries than `top_k`, their indices come first.
        `AttentionMetadata.slots` turns indices into slots.
        """

    def compress(
        self,
        compression: Compression,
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

    def route(
        self,
        x: Activations,
        weight: Weight,
        bias: Tensor,
        gate: Gate,
        expert_map: ExpertMap,
        is_padding: Tensor | None,
    ) -> Choices:
        """Chooses each token's experts, and then places and counts them as `expert_map` does."""

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        expected_choices: int | None = None,
    ) -> None:
        """Adds the chosen experts' weighted outputs to `out`. A choice of -1 adds nothing.

        `expected_choices` is about how many are not -1, if not all. It changes only the speed.
        """

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        """Returns one int64 for each of the listed rows of `pool`, [blocks, bytes] uint8.

        It is the wrapping sum of 32-bit word i times ((2i + 1) * CHECKSUM_FACTOR mod 2^32). The
        factors are odd and distinct, so any changed word or swapped pair of words changes it, and
        a device can compute it in parallel. Words count from `first_word`, so the sums of a
        block's pieces add up to the block's. It guards against faults, not forgery.
        """
