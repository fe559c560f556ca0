"""Maps one layout's cache onto another's. A pure function of who holds which bytes of a block."""

from collections.abc import Sequence

import numpy as np

from splitserve.kvtransfer.transport import Spans, TransferError


def plan_reads(
    held: Sequence[range], wanted: range, theirs: Sequence[int], ours: Sequence[int], turn: int
) -> dict[int, Spans]:
    """What one rank reads from each source, by its index.

    `held` is the piece of a block that each source has, and `wanted` the reader's. Block theirs[i]
    goes to ours[i]. Sources with the same piece take blocks in turn, starting from `turn`.
    """
    copies: dict[range, list[int]] = {}
    for source, piece in enumerate(held):
        copies.setdefault(piece, []).append(source)
    blocks = np.array([theirs, ours], np.int64)
    reads, covered = {}, wanted.start
    for piece, sources in sorted(copies.items(), key=lambda item: item[0].start):
        end = min(piece.stop, wanted.stop)
        if not piece.start <= covered < end:
            continue
        remote = blocks[0] * len(piece) + covered - piece.start
        local = blocks[1] * len(wanted) + covered - wanted.start
        spans = np.stack([remote, local, np.full_like(local, end - covered)], axis=1)
        for first in range(min(len(sources), len(spans))):
            reads[sources[(first + turn) % len(sources)]] = spans[first :: len(sources)]
        covered = end
    if covered != wanted.stop:
        raise TransferError("the prefill ranks do not hold all the layers")
    return reads
