"""Blocks of tokens: their hashes, which are the same in every process, and tables of them."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from hashlib import blake2b
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

# The hash is cryptographic, because a crafted collision would serve one user another's cache.
HASH_BYTES = 16

_TOKEN_BYTES = 4
# Ranks that share a hand-off's read give each other about this much at a time.
_GATHERED_BYTES = 32 << 20


def blocks_for(tokens: int, block_size: int) -> int:
    """The number of blocks that hold this many tokens."""
    return (tokens + block_size - 1) // block_size


def gathered_blocks(block_bytes: int, tp: int) -> int:
    """The most blocks in one all-gather among tensor-parallel ranks, which give as many each."""
    return tp * max(1, _GATHERED_BYTES // (tp * block_bytes))


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]


def count_down(counts: Counter[Key], keys: Iterable[Key]) -> None:
    """Lowers each count by one. A key is removed at zero, so it is no longer `in` the counts."""
    for key in keys:
        remaining = counts.pop(key) - 1
        if remaining:
            counts[key] = remaining


class BlockHashes:
    """The hashes of a growing sequence's full blocks. Each covers the salt and all before it.

    With an MTP layer, a block's entries depend on `lookahead` later tokens, so its hash does too.
    """

    def __init__(self, block_size: int, salt: str = "", lookahead: int = 0) -> None:
        self._block_size = block_size
        self._lookahead = lookahead
        key = blake2b(salt.encode(), digest_size=HASH_BYTES).digest()
        self._chain = blake2b(key=key, digest_size=HASH_BYTES)
        self._hashes: list[bytes] = []

    def of(self, tokens: Sequence[int]) -> list[bytes]:
        """Hashes any new full blocks and returns all hashes. `tokens` must only ever grow."""
        start = len(self._hashes) * self._block_size
        if len(tokens) >= start + self._block_size + self._lookahead:
            data = array("I", tokens[start:]).tobytes()
            block_bytes = _TOKEN_BYTES * self._block_size
            hashed_bytes = block_bytes + _TOKEN_BYTES * self._lookahead
            for offset in range(0, len(data) - hashed_bytes + 1, block_bytes):
                self._chain.update(data[offset : offset + hashed_bytes])
                self._hashes.append(self._chain.digest())
        return self._hashes

    def of_first(self, count: int, tokens: Sequence[int]) -> list[bytes]:
        """The hashes of the full blocks among the first `count` tokens."""
        return self.of(tokens)[: count // self._block_size]

    def further(self, tokens: Sequence[int], more: Sequence[int]) -> list[bytes]:
        """The hashes that `more` would add after `tokens`. The work does not grow with those."""
        unhashed = tokens[len(self.of(tokens)) * self._block_size :]
        other = copy(self)
        other._chain = self._chain.copy()
        other._hashes = []
        return other.of([*unhashed, *more])

    def fork(self) -> "BlockHashes":
        """The hashes of another sequence, which begins with the tokens hashed so far."""
        other = copy(self)
        other._chain = self._chain.copy()
        other._hashes = self._hashes.copy()
        return other


class BlockTable(NamedTuple):
    """The ids of a sequence's blocks in one pool, from its block number `first` on."""

    first: int
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def since(self, index: int) -> "BlockTable":
        """The part of the table from the sequence's block number `index` on."""
        skipped = max(0, index - self.first)
        return BlockTable(self.first + skipped, self.blocks[skipped:])

    def before(self, index: int) -> "BlockTable":
        """The part of the table before the sequence's block number `index`."""
        return BlockTable(self.first, self.blocks[: max(0, index - self.first)])
