"""What a router knows of the blocks that one replica has, in its cache and in its tiers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from splitserve.kvcache.places import DISK, HOST, LANDMARK_SPACING, MEMORY, PLACES


class PrefixIndex:
    def __init__(self) -> None:
        # These are the hashes that the replica has reported, by place.
        self.reported: dict[str, set[bytes]] = {place: set() for place in PLACES}
        # The replica has just computed these blocks, and its report may still be on the way.
        self.finished: Counter[bytes] = Counter()
        # Requests in progress will bring these blocks. Each hash counts its requests.
        self.expected: Counter[bytes] = Counter()

    def update(self, place: str, stored: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        self.reported[place].update(stored)
        self.reported[place].difference_update(evicted)

    def forget_reports(self) -> None:
        for hashes in self.reported.values():
            hashes.clear()

    def held_blocks(self, hashes: Sequence[bytes]) -> dict[str, int]:
        """Counts the leading blocks of a prompt that each place has now, the fastest first."""
        return {
            MEMORY: _prefix_length(hashes, self._is_in_memory),
            HOST: _prefix_length(hashes, self.reported[HOST].__contains__),
            DISK: self._blocks_on_disk(hashes),
        }

    def expected_blocks(self, hashes: Sequence[bytes]) -> int:
        return _prefix_length(hashes, self.expected.__contains__)

    def _is_in_memory(self, block_hash: bytes) -> bool:
        return block_hash in self.reported[MEMORY] or block_hash in self.finished

    def _blocks_on_disk(self, hashes: Sequence[bytes]) -> int:
        """The disk may have a few more than this, as only its landmarks are known."""
        landmarks = self.reported[DISK]
        if not landmarks:
            return 0
        regular = hashes[LANDMARK_SPACING - 1 :: LANDMARK_SPACING]
        known = LANDMARK_SPACING * _prefix_length(regular, landmarks.__contains__)
        following = enumerate(hashes[known : known + LANDMARK_SPACING], known + 1)
        return max((end for end, block_hash in following if block_hash in landmarks), default=known)


def _prefix_length(hashes: Sequence[bytes], is_held: Callable[[bytes], bool]) -> int:
    """A cache evicts a prompt's tail first, so bisection finds the last block that it holds."""
    if not hashes or not is_held(hashes[0]):
        return 0
    return bisect_left(hashes, True, key=lambda block_hash: not is_held(block_hash))
