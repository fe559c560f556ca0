"""Python runs this at start-up in test clusters, so the product needs no hooks for faults.

Every cache starts full of NaN. Other faults are on while a file of their name is in $TEST_FAULTS.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from pathlib import Path

POISON = 1  # no random prompt has this token


def is_on(fault):
    return (Path(os.environ["TEST_FAULTS"]) / fault).exists()


def fill_caches_with_nan():
    from splitserve.kvcache.storage import KvCache

    create = KvCache.__init__

    def create_poisoned(self, *arguments):
        create(self, *arguments)
        self.region.fill_(0xFF)

    KvCache.__init__ = create_poisoned


def corrupt_announced_blocks():
    import torch

    from splitserve.executor.runner import ModelRunner

    checksums = ModelRunner.checksums

    def corrupting(self, group, blocks):
        block = self.cache.pools[group][blocks[0]]
        if is_on("corrupt-before-checksum"):
            block.view(torch.float32).neg_()
        sums = checksums(self, group, blocks)
        if is_on("corrupt-window" if group == "window" else "corrupt-after-checksum"):
            block[2] ^= 1
        return sums

    ModelRunner.checksums = corrupting


def disturb_steps():
    from splitserve.executor.runner import ModelRunner

    start = ModelRunner.start

    def disturbed(self, chunks, *arguments):
        while is_on(f"hang-rank-{os.environ.get('RANK', 0)}"):
            time.sleep(0.05)
        if is_on("slow-steps"):
            time.sleep(0.002 * len(self.model.layers))
        if is_on("poison") and any(POISON in chunk.tokens for chunk in chunks):
            os._exit(1)
        return start(self, chunks, *arguments)

    ModelRunner.start = disturbed


def follow_scripts():
    """A random model says nothing worth parsing, so a test can dictate its tokens, by seed."""
    from splitserve.executor import host_sampler

    sample = host_sampler.sample

    def scripted(logits, draw):
        script = Path(os.environ["TEST_FAULTS"]) / f"script-{draw.params.seed}"
        if script.exists():
            logits = logits.copy()
            made = draw.position - draw.prompt_length
            logits[[int(token) for token in script.read_text().split()][made : made + 1]] += 1000
        return sample(logits, draw)

    host_sampler.sample = scripted


def hang_event_loops():
    from splitserve.rpc import server as rpc

    send = rpc.send

    async def hanging(*arguments):
        while is_on(f"hang-loop-{os.getpid()}"):
            time.sleep(0.05)
        await send(*arguments)

    rpc.send = hanging


def relay_the_socket_transport():
    """Readers reach the pool through a relay, which can hold its bytes or flip one."""
    from splitserve.kvtransfer.tcp import TcpTransport

    serve = TcpTransport._serve

    def forward(source, target, is_data):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                while is_data and is_on("hold-bytes"):
                    (Path(os.environ["TEST_FAULTS"]) / "holding").touch()
                    time.sleep(0.01)
                if is_data and is_on("flip-a-byte"):
                    data[len(data) // 2] ^= 0x40
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relayed(self, reader):
        near, far = socket.socketpair()
        threading.Thread(target=serve, args=[self, Unix(far.detach())], daemon=True).start()
        threading.Thread(target=forward, args=[reader, near, False], daemon=True).start()
        forward(near, reader, True)

    class Unix(socket.socket):
        def __init__(self, descriptor):
            super().__init__(fileno=descriptor)

        def setsockopt(self, *_):
            pass  # TCP's options do not apply

    TcpTransport._serve = relayed


if {"router", "decode"} & set(sys.orig_argv):
    hang_event_loops()
supervises_ranks = "RANK" not in os.environ and any(
    word.startswith("--layout=") and word != "--layout=tp=1" for word in sys.orig_argv
)
if (
    not supervises_ranks
    and {"prefill", "decode"} & set(sys.orig_argv)
    and "up" not in sys.orig_argv
):
    fill_caches_with_nan()
    disturb_steps()
    follow_scripts()
    if "prefill" in sys.orig_argv:
        corrupt_announced_blocks()
        relay_the_socket_transport()
