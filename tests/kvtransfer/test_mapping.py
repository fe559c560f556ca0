from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.kvcache.spec import CacheSpec, EntrySpec
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.transport import TransferError
from splitserve.layout import Layout, RankCoords

LAYERS = 61
POOL_BLOCKS = 12
LATENTS = CacheSpec.of(
    [EntrySpec("a", range(LAYERS), "fp8", 3), EntrySpec("b", range(9, 40), "fp8", 5)], 2, LAYERS
)
HEADS = CacheSpec.of([EntrySpec("a", range(LAYERS), "fp8", 3, heads=6)], 2, LAYERS)
BLOCK_BYTES = LATENTS.full.block_bytes


@st.composite
def replicas(draw, spec):
    """The ranks of one replica of a layout of up to 144 ranks, with the piece that each holds."""
    legal = [tp for tp in range(1, 145) if spec.heads % tp == 0 or tp % spec.heads == 0]
    tp = draw(st.sampled_from(legal[:5]) | st.sampled_from(legal))
    pp = draw(st.integers(1, min(LAYERS, 144 // tp)))
    layout = Layout(draw(st.integers(1, 144 // (tp * pp))), tp, pp)
    cuts = sorted(draw(st.permutations(range(1, LAYERS)))[: pp - 1])
    stages = [range(a, b) for a, b in pairwise([0, *cuts, LAYERS])]
    member = RankCoords(layout, draw(st.integers(0, layout.ranks - 1)))
    everyone = [RankCoords(layout, rank) for rank in member.replica_ranks]
    return {
        each.rank: spec.full.runs(stages[each.stage], spec.head_share(tp, each.tp_index))
        for each in everyone
    }


def labelled_pool(spec, piece):
    """Each byte holds its own place in the unsplit pool."""
    return (np.arange(POOL_BLOCKS)[:, None] * spec.full.block_bytes + np.ravel(piece)).ravel()


@pytest.mark.parametrize("spec", [LATENTS, HEADS], ids=["latents", "heads"])
@given(st.data(), st.permutations(range(POOL_BLOCKS)), st.integers(1, 6))
def test_every_needed_byte_is_read_exactly_once(spec, data, order, count):
    theirs = order[:count]
    ours = order[-count:]
    held = list(data.draw(replicas(spec)).values())
    pools = {piece: labelled_pool(spec, piece) for piece in set(held)}
    every_byte = np.arange(POOL_BLOCKS * spec.full.block_bytes)
    assert np.array_equal(np.sort(np.concatenate(list(pools.values()))), every_byte)
    for rank, piece in data.draw(replicas(spec)).items():
        labels = labelled_pool(spec, piece).reshape(POOL_BLOCKS, -1)
        pool = np.full(labels.size, -1)
        writes = np.zeros(labels.size)
        for source, spans in plan_reads(held, piece, theirs, ours, rank).items():
            for remote, local, length in spans:
                pool[local : local + length] = pools[held[source]][remote : remote + length]
                writes[local : local + length] += 1
        expected = np.full(labels.shape, -1)
        expected[ours] = labels[theirs]
        assert (pool == expected.ravel()).all() and (writes == (pool >= 0)).all()


def test_ranks_with_the_same_heads_read_a_block_in_one_span():
    held = [HEADS.full.runs(range(LAYERS), HEADS.head_share(3, index)) for index in range(3)]
    ((source, spans),) = plan_reads(held, held[1], [4], [7], 0).items()
    size = HEADS.full.block_bytes // 3
    assert (source, spans.tolist()) == (1, [[4 * size, 7 * size, size]])


@pytest.mark.parametrize(("readers", "blocks"), [(1, 16), (8, 1), (8, 5)])
def test_reads_are_spread_evenly_over_the_copies(readers, blocks):
    whole = (range(BLOCK_BYTES),)
    served = Counter()
    for rank in range(readers):
        plan = plan_reads([whole] * 8, whole, range(blocks), range(blocks), rank)
        served.update({source: len(spans) for source, spans in plan.items()})
    assert list(served.values()) == [readers * blocks // 8] * 8


def test_a_missing_stage_is_an_error():
    with pytest.raises(TransferError):
        plan_reads([(range(8),), (range(16, 24),)], (range(24),), [0], [0], 0)
