"""How tensor-parallel ranks divide a read. Threads stand in for the ranks."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from splitserve.kvtransfer.shares import exchange_shares, own_share
from splitserve.kvtransfer.transport import read_all
from splitserve.layout import Layout, RankCoords

BLOCK_BYTES = 8
POOL_BLOCKS = 50
ROUND_BLOCKS = 16


@pytest.mark.parametrize("tp", [2, 3, 8])
@pytest.mark.parametrize("count", [1, 7, 16, 41])
def test_each_block_is_read_once_and_ends_up_on_every_rank(tp, count, monkeypatch):
    monkeypatch.setattr("splitserve.kvcache.blocks._GATHERED_BYTES", ROUND_BLOCKS * BLOCK_BYTES)
    generator = torch.Generator().manual_seed(count)
    blocks = torch.randperm(POOL_BLOCKS, generator=generator)[:count]
    expected = torch.zeros(POOL_BLOCKS, BLOCK_BYTES, dtype=torch.uint8)
    expected[blocks] = torch.randint(1, 256, (count, BLOCK_BYTES), generator=generator).byte()
    positions = [own_share(count, BLOCK_BYTES, tp, index) for index in range(tp)]
    assert sorted(position for share in positions for position in share) == list(range(count))

    sent = [None] * tp
    barrier = threading.Barrier(tp, timeout=30)

    def run_rank(index):
        def gather_rows(rows):
            sent[index] = rows
            barrier.wait()
            gathered = torch.stack(sent).flatten(0, 1)
            barrier.wait()
            assert len(gathered) <= ROUND_BLOCKS
            return gathered

        pool = torch.zeros_like(expected)
        own = blocks[positions[index]]
        pool[own] = expected[own]
        coords = RankCoords(Layout(tp=tp), index)
        collectives = SimpleNamespace(coords=coords, gather_rows=gather_rows)
        exchange_shares(pool, blocks.tolist(), collectives)
        return pool

    with ThreadPoolExecutor(tp) as threads:
        assert all(torch.equal(pool, expected) for pool in threads.map(run_rank, range(tp)))


def test_eight_ranks_read_equal_shares_of_a_long_prompt_of_r1():
    assert [len(own_share(512, 16 * 70_272, 8, index)) for index in range(8)] == [64] * 8


def test_a_read_that_cannot_start_is_reported_only_after_the_others_have_ended():
    begun = Future()

    def read(peer, spans):
        if peer == "broken":
            raise RuntimeError("no thread is left")
        return begun

    outcome = read_all(SimpleNamespace(read=read), [("sound", None), ("broken", None)], list)
    assert not outcome.done()
    begun.set_result(None)
    assert isinstance(outcome.exception(0), RuntimeError)
