"""Maps one layout's cache onto another's. A pure function of who holds which bytes of a block."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from splitserve.kvcache.spec import Runs
from splitserve.kvtransfer.transport import Spans, TransferError


def plan_reads(
    held: Sequence[Runs],
    wanted: Runs,
    theirs: Sequence[int],
    ours: Sequence[int],
    first_copy: int,
) -> dict[int, Spans]:
    """Returns what one rank reads from each source, by the source's index.

    `held` is the piece of a block that each source has, and `wanted` is the reader's piece. Block
    `theirs[i]` goes to `ours[i]`. Sources that have the same piece serve the blocks in turn,
    starting with copy number `first_copy`.
    """
    copies_of: dict[Runs, list[int]] = {}
    for source, piece in enumerate(held):
        copies_of.setdefault(piece, []).append(source)
    their_blocks, our_blocks = np.array([theirs, ours], np.int64)

    reads = {}
    covered = 0
    for piece, copies in copies_of.items():
        overlaps = _overlaps(piece, wanted)
        if not len(overlaps):
            continue
        covered += overlaps[:, 2].sum()
        spans = np.tile(overlaps, (len(theirs), 1, 1))
        spans[:, :, 0] += their_blocks[:, None] * _size(piece)
        spans[:, :, 1] += our_blocks[:, None] * _size(wanted)
        for block in range(min(len(copies), len(spans))):
            source = copies[(block + first_copy) % len(copies)]
            reads[source] = spans[block :: len(copies)].reshape(-1, 3)
    if covered != _size(wanted):
        raise TransferError("the lender's ranks do not hold all the layers and heads")
    return reads


def _size(piece: Runs) -> int:
    return sum(map(len, piece))


@lru_cache(maxsize=1024)
def _overlaps(theirs: Runs, ours: Runs) -> Spans:
    """The bytes that two pieces share, by their offsets within each, in as few spans as can be."""
    spans: list[list[int]] = []
    for their_number, their_run in enumerate(theirs):
        for our_number, our_run in enumerate(ours):
            start = max(their_run.start, our_run.start)
            length = min(their_run.stop, our_run.stop) - start
            if length <= 0:
                continue
            remote = their_number * len(their_run) + start - their_run.start
            local = our_number * len(our_run) + start - our_run.start
            if spans and spans[-1][:2] == [remote - spans[-1][2], local - spans[-1][2]]:
                spans[-1][2] += length
            else:
                spans.append([remote, local, length])
    return np.array(spans, np.int64)
