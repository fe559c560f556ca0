"""Python runs this at start-up in test clusters, so the product needs no hooks for faults.

Every cache starts full of NaN. Other faults are on while a file of their name is in $TEST_FAULTS.
"""

import os
import sys
import time
from pathlib import Path


def is_on(fault):
    return (Path(os.environ["TEST_FAULTS"]) / fault).exists()


def fill_caches_with_nan():
    from splitserve.model.cache import KvCache

    create = KvCache.__init__

    def create_poisoned(self, *arguments):
        create(self, *arguments)
        self.memory.fill_(0xFF)

    KvCache.__init__ = create_poisoned


def corrupt_announced_blocks():
    import torch

    from splitserve.engine.runner import Runner

    checksums = Runner.checksums

    def corrupting(self, blocks):
        if is_on("corrupt-before-checksum"):
            self.cache.memory[blocks[0]].view(torch.float32).neg_()
        sums = checksums(self, blocks)
        if is_on("corrupt-after-checksum"):
            self.cache.memory[blocks[0], 2] ^= 1
        return sums

    Runner.checksums = corrupting


def hang_in_a_step():
    from splitserve.model.attention import LatentAttention

    store = LatentAttention.store

    def hanging(self, *arguments):
        while is_on(f"hang-rank-{os.environ.get('RANK', 0)}"):
            time.sleep(0.05)
        return store(self, *arguments)

    LatentAttention.store = hanging


supervises_ranks = "RANK" not in os.environ and any(
    word.startswith("--layout=") and word != "--layout=tp=1" for word in sys.orig_argv
)
if (
    not supervises_ranks
    and {"prefill", "decode"} & set(sys.orig_argv)
    and "up" not in sys.orig_argv
):
    fill_caches_with_nan()
    hang_in_a_step()
    if "prefill" in sys.orig_argv:
        corrupt_announced_blocks()
