from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.kvcache.spec import CacheGroup, EntrySpec
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.transport import TransferError
from splitserve.layout import Layout, RankCoords

LAYERS = 61
POOL_BLOCKS = 12
GROUP = CacheGroup(
    "full",
    (EntrySpec("a", range(LAYERS), "fp8", 3), EntrySpec("b", range(9, 40), "fp8", 5)),
    2,
    LAYERS,
)
BLOCK_BYTES = len(GROUP.piece(range(LAYERS)))


@st.composite
def replicas(draw):
    """The ranks of one replica of a layout of up to 144 ranks, with the piece that each holds."""
    tp = draw(st.integers(1, 144))
    pp = draw(st.integers(1, min(LAYERS, 144 // tp)))
    layout = Layout(draw(st.integers(1, 144 // (tp * pp))), tp, pp)
    cuts = sorted(draw(st.permutations(range(1, LAYERS)))[: pp - 1])
    pieces = [GROUP.piece(range(a, b)) for a, b in pairwise([0, *cuts, LAYERS])]
    member = RankCoords(layout, draw(st.integers(0, layout.ranks - 1)))
    return {rank: pieces[RankCoords(layout, rank).stage] for rank in member.replica_ranks}


def labelled_pool(piece):
    """Each byte holds its own place in the unsplit pool."""
    return (np.arange(POOL_BLOCKS)[:, None] * BLOCK_BYTES + np.array(piece)).ravel()


@given(replicas(), replicas(), st.permutations(range(POOL_BLOCKS)), st.integers(1, 6))
def test_every_needed_byte_is_read_exactly_once(prefill, decode, order, count):
    theirs = order[:count]
    ours = order[-count:]
    held = list(prefill.values())
    pools = {piece: labelled_pool(piece) for piece in held}
    for rank, piece in decode.items():
        pool = np.full(POOL_BLOCKS * len(piece), -1)
        writes = np.zeros(POOL_BLOCKS * len(piece))
        for source, spans in plan_reads(held, piece, theirs, ours, rank).items():
            for remote, local, length in spans:
                pool[local : local + length] = pools[held[source]][remote : remote + length]
                writes[local : local + length] += 1
        expected = np.full((POOL_BLOCKS, len(piece)), -1)
        expected[ours] = labelled_pool(piece).reshape(POOL_BLOCKS, -1)[theirs]
        assert (pool == expected.ravel()).all() and (writes == (pool >= 0)).all()


@pytest.mark.parametrize(("readers", "blocks"), [(1, 16), (8, 1), (8, 5)])
def test_reads_are_spread_evenly_over_the_copies(readers, blocks):
    whole = range(BLOCK_BYTES)
    served = Counter()
    for rank in range(readers):
        plan = plan_reads([whole] * 8, whole, range(blocks), range(blocks), rank)
        served.update({source: len(spans) for source, spans in plan.items()})
    assert list(served.values()) == [readers * blocks // 8] * 8


def test_a_missing_stage_is_an_error():
    with pytest.raises(TransferError):
        plan_reads([range(8), range(16, 24)], range(24), [0], [0], 0)
