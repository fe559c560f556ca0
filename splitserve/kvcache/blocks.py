"""Names for blocks of tokens, the same in every process."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

HASH_BYTES = 16  # cryptographic, as a crafted collision would serve one user another's cache


class BlockHashes:
    """The hashes of a growing sequence's full blocks. Each covers the salt and all before it.

    With `lookahead`, a block's entries depend on that many later tokens, so its hash does too.
    """

    def __init__(self, block_size: int, salt: str = "", lookahead: int = 0) -> None:
        self._block_size, self._lookahead = block_size, lookahead
        salted = blake2b(salt.encode(), digest_size=HASH_BYTES).digest()
        self._chain = blake2b(key=salted, digest_size=HASH_BYTES)
        self._hashes: list[bytes] = []

    def of(self, tokens: Sequence[int]) -> list[bytes]:
        """`tokens` must extend those of earlier calls."""
        size, chain = self._block_size, self._chain
        start = len(self._hashes) * size
        if len(tokens) >= start + size + self._lookahead:
            data, step = array("I", tokens[start:]).tobytes(), 4 * size
            span = step + 4 * self._lookahead
            for at in range(0, len(data) - span + 1, step):
                chain.update(data[at : at + span])
                self._hashes.append(chain.digest())
        return self._hashes


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
