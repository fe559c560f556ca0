"""Names for blocks of tokens, the same in every process."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

HASH_BYTES = 16  # cryptographic, as a crafted collision would serve one user another's cache


class BlockHashes:
    """The hashes of a growing sequence's full blocks. Each covers the salt and all before it."""

    def __init__(self, block_size: int, salt: str = "") -> None:
        self._block_size = block_size
        self._last = blake2b(salt.encode(), digest_size=HASH_BYTES, person=b"salt").digest()
        self._hashes: list[bytes] = []

    def of(self, tokens: Sequence[int]) -> list[bytes]:
        """`tokens` must extend those of earlier calls."""
        size = self._block_size
        for start in range(len(self._hashes) * size, len(tokens) - size + 1, size):
            block = array("I", tokens[start : start + size]).tobytes()
            self._last = blake2b(self._last + block, digest_size=HASH_BYTES).digest()
            self._hashes.append(self._last)
        return self._hashes


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
