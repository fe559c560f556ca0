"""A copy in memory of which files have which blocks, so that no request waits for the index."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from splitserve.kvcache.blocks import count_down
from splitserve.kvcache.places import LANDMARK_SPACING
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.tiers.tier import Run


class FileMap:
    def __init__(self) -> None:
        self.landmarks: Counter[bytes] = Counter()
        self._runs: dict[str, Run] = {}
        # Two workers may write overlapping files at once, so a block can be in several.
        self._names: dict[str, dict[bytes, tuple[str, ...]]] = defaultdict(dict)

    def holds(self, group: str, block_hash: bytes) -> bool:
        return block_hash in self._names[group]

    def parts_of(self, run: Run) -> list[tuple[str, Run]]:
        """Divides a run, as far as it is held, among the files that have it."""
        names = self._names[run.group]
        starts: list[tuple[str, int]] = []
        held = 0
        for block_hash in run.hashes:
            holders = names.get(block_hash)
            if not holders:
                break
            if not starts or starts[-1][0] not in holders:
                starts.append((holders[0], held))
            held += 1
        ends = [*(start for _, start in starts[1:]), held]
        return [
            (name, Run(run.group, run.first + start, run.hashes[start:end]))
            for (name, start), end in zip(starts, ends, strict=False)
        ]

    def update(self, files: Mapping[str, Run | None]) -> dict[bytes, bool]:
        """Adds files, and removes those with no run. Returns the changes to the landmarks."""
        touched: list[bytes] = []
        for name, run in files.items():
            touched += self._remove(name)
            if run:
                touched += self._add(name, run)
        return {block_hash: block_hash in self.landmarks for block_hash in touched}

    def _add(self, name: str, run: Run) -> list[bytes]:
        self._runs[name] = run
        names = self._names[run.group]
        # The blocks that are in this file alone all share this tuple.
        own = (name,)
        for block_hash in run.hashes:
            names[block_hash] = names.get(block_hash, ()) + own
        landmarks = _landmarks_of(run)
        self.landmarks.update(landmarks)
        return landmarks

    def _remove(self, name: str) -> list[bytes]:
        run = self._runs.pop(name, None)
        if run is None:
            return []
        names = self._names[run.group]
        for block_hash in run.hashes:
            if others := tuple(other for other in names.pop(block_hash, ()) if other != name):
                names[block_hash] = others
        landmarks = _landmarks_of(run)
        count_down(self.landmarks, landmarks)
        return landmarks


def _landmarks_of(run: Run) -> list[bytes]:
    if run.group != FULL:
        return []
    first_regular = -(run.first + 1) % LANDMARK_SPACING
    return [*run.hashes[first_regular::LANDMARK_SPACING], *run.hashes[-1:]]
