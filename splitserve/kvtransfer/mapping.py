"""Maps one layout's cache onto another's. A pure function of who holds which bytes of a block."""

from collections.abc import Sequence

import numpy as np

from splitserve.kvtransfer.transport import Spans, TransferError


def plan_reads(
    held: Sequence[range],
    wanted: range,
    theirs: Sequence[int],
    ours: Sequence[int],
    first_copy: int,
) -> dict[int, Spans]:
    """Returns what one rank reads from each source, by the source's index.

    `held` is the piece of a block that each source has, and `wanted` is the reader's piece. Block
    `theirs[i]` goes to `ours[i]`. Sources that have the same piece serve the blocks in turn,
    starting with copy number `first_copy`.
    """
    copies_of: dict[range, list[int]] = {}
    for source, piece in enumerate(held):
        copies_of.setdefault(piece, []).append(source)
    their_blocks, our_blocks = np.array([theirs, ours], np.int64)

    reads = {}
    covered = wanted.start
    for piece in sorted(copies_of, key=lambda piece: piece.start):
        end = min(piece.stop, wanted.stop)
        if not piece.start <= covered < end:
            continue
        remote = their_blocks * len(piece) + covered - piece.start
        local = our_blocks * len(wanted) + covered - wanted.start
        spans = np.stack([remote, local, np.full_like(local, end - covered)], axis=1)
        copies = copies_of[piece]
        for block in range(min(len(copies), len(spans))):
            source = copies[(block + first_copy) % len(copies)]
            reads[source] = spans[block :: len(copies)]
        covered = end
    if covered != wanted.stop:
        raise TransferError("the prefill ranks do not hold all the layers")
    return reads
