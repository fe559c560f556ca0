from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from splitserve.kvcache.block_pool import BlockPool

TOTAL = 8
hashes = st.integers(0, 11).map(lambda n: bytes([n]))


class PoolUse(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(TOTAL)
        self.holdings = []
        self.quarantined = []
        self.contents = {}
        self.router_view = set()

    def held(self):
        return Counter(block for blocks in self.holdings + self.quarantined for block in blocks)

    @rule(count=st.integers(1, 4))
    def allocate(self, count):
        if count <= self.pool.available:
            blocks = self.pool.allocate(count)
            assert len(set(blocks)) == count and not set(blocks) & set(self.held())
            self.holdings.append(blocks)
            self.contents |= dict.fromkeys(blocks)

    @precondition(lambda self: self.holdings)
    @rule(data=st.data(), block_hash=hashes)
    def publish(self, data, block_hash):
        block = data.draw(st.sampled_from(sorted({b for held in self.holdings for b in held})))
        if self.contents[block] is None and [block] not in self.quarantined:
            self.contents[block] = block_hash
            self.pool.publish(block, block_hash)

    @rule(prefix=st.lists(hashes, max_size=3, unique=True))
    def reuse(self, prefix):
        if blocks := self.pool.match(prefix):
            assert [self.contents[block] for block in blocks] == prefix[: len(blocks)]
            expected = self.pool.available_beside(blocks)
            self.pool.hold(blocks)
            assert self.pool.available == expected
            self.holdings.append(blocks)

    @precondition(lambda self: self.holdings)
    @rule(data=st.data(), mid_transfer=st.booleans())
    def release(self, data, mid_transfer):
        blocks = self.holdings.pop(data.draw(st.integers(0, len(self.holdings) - 1)))
        if mid_transfer and self.contents[blocks[-1]] is None:
            self.pool.quarantine(blocks[-1:])
            self.quarantined.append(blocks[-1:])
        self.pool.release(blocks)

    @precondition(lambda self: self.quarantined)
    @rule()
    def transfer_stops(self):
        self.pool.lift_quarantine(self.quarantined.pop())

    @rule()
    def report(self):
        for block_hash, stored in self.pool.take_changes().items():
            if stored:
                self.router_view.add(block_hash)
            else:
                self.router_view.remove(block_hash)
        assert self.router_view == set(self.pool.hashes())

    @invariant()
    def no_block_is_lost(self):
        counts = self.pool.counts()
        assert counts.quarantined == len(self.quarantined)
        assert counts.free + counts.cached == TOTAL - len(self.held())


TestPoolUse = PoolUse.TestCase


def test_eviction_takes_the_least_recently_used_and_tails_before_heads():
    pool = BlockPool(4)
    for prefix in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks = pool.allocate(2)
        for block, block_hash in zip(blocks, prefix, strict=True):
            pool.publish(block, block_hash)
        pool.release(blocks)
    used_again = pool.match([b"a1", b"a2"])
    pool.hold(used_again)
    pool.release(used_again)
    evicted = []
    for _ in range(4):
        before = set(pool.hashes())
        pool.allocate(1)
        evicted += before - set(pool.hashes())
    assert evicted == [b"b2", b"b1", b"a2", b"a1"]
