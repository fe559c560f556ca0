"""The places in which a replica keeps blocks, and the form in which routers hear of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from splitserve.v1.registry_pb2 import JoinRequest

# The first is the cache that steps use, and the others are the tiers. Each is also the name of a
# field of `HitSources`.
MEMORY = "memory"
HOST = "host"
DISK = "disk"
PLACES = (MEMORY, HOST, DISK)

# Every worker that shares a folder reports it, so of the disk's blocks they report only landmarks:
# the last of each file, and every one whose place in its prompt is a multiple of this.
LANDMARK_SPACING = 16


class UnsentChanges:
    """The changes to a replica's places since the last report."""

    def __init__(self) -> None:
        self._by_place: dict[str, dict[bytes, bool]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return any(self._by_place.values())

    def add(self, place: str, changes: Mapping[bytes, bool]) -> None:
        """The hashes in `changes` were stored (true) or evicted (false)."""
        self._by_place[place].update(changes)

    def take_report(self) -> JoinRequest:
        report = JoinRequest()
        for place, changes in self._by_place.items():
            stored = [block_hash for block_hash, is_stored in changes.items() if is_stored]
            evicted = [block_hash for block_hash, is_stored in changes.items() if not is_stored]
            _add_part(report, place, stored, evicted)
        self._by_place.clear()
        return report


def snapshot_report(held: Mapping[str, Iterable[bytes]]) -> JoinRequest:
    """A report of all that each place holds."""
    report = JoinRequest()
    for place, hashes in held.items():
        _add_part(report, place, stored=list(hashes), evicted=[])
    return report


def parts_of(report: JoinRequest) -> Iterator[tuple[str, Iterable[bytes], Iterable[bytes]]]:
    """Each place in a report, with its stored and evicted hashes. Unknown ones are left out."""
    yield MEMORY, report.stored, report.evicted
    for place, part in report.tiers.items():
        if place in PLACES:
            yield place, part.stored, part.evicted


def _add_part(report: JoinRequest, place: str, stored: list[bytes], evicted: list[bytes]) -> None:
    if stored or evicted:
        part = report if place == MEMORY else report.tiers[place]
        part.stored.extend(stored)
        part.evicted.extend(evicted)
