"""Python runs this at start-up in the tests' real clusters, so the product needs no fault hooks.

Every cache starts full of NaN. Each other fault is on while a file of its name is in $TEST_FAULTS.
A patch replaces a name where the product looks it up at each call, so import order is no concern.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

SECONDS_PER_SLOW_LAYER = 0.002
# A scripted token gets this much added to its logit, which outweighs any other.
SCRIPT_BONUS = 1000


def fault_file(name):
    return Path(os.environ["TEST_FAULTS"]) / name


def is_on(name):
    return fault_file(name).exists()


def wait_while_on(name):
    while is_on(name):
        time.sleep(0.02)


def hang_when_signalled():
    """Python runs signal handlers on the main thread, which is also the event loop's."""
    signal.signal(signal.SIGUSR1, lambda *_: wait_while_on("hang-main-thread"))


def fill_caches_with_nan():
    from splitserve.kvcache.storage import KvCache

    create = KvCache.__init__

    def create_and_fill(self, *arguments, **keywords):
        create(self, *arguments, **keywords)
        self.region.fill_(0xFF)

    KvCache.__init__ = create_and_fill


def corrupt_announced_blocks():
    import torch

    from splitserve.executor.runner import ModelRunner

    checksums = ModelRunner.checksums

    def checksums_with_faults(self, group, blocks):
        block = self.cache.pools[group][blocks[0]]
        if is_on("corrupt-before-checksum"):
            block.view(torch.float32).neg_()
        sums = checksums(self, group, blocks)
        if is_on("corrupt-window" if group == "window" else "corrupt-after-checksum"):
            block[2] ^= 1
        return sums

    ModelRunner.checksums = checksums_with_faults


def break_ranks_outside_steps(role):
    from splitserve.executor import rank
    from splitserve.executor.runner import ModelRunner

    this_rank = f"{role}-{os.environ.get('RANK', 0)}"

    def failing(name, function):
        def call(*arguments):
            if is_on(f"fail-{name}-on-{this_rank}"):
                raise RuntimeError(f"{name} broke")
            return function(*arguments)

        return call

    exchange_shares = rank.exchange_shares

    def exchange_and_corrupt(pool, blocks, collectives):
        exchange_shares(pool, blocks, collectives)
        if is_on(f"corrupt-exchange-on-{this_rank}"):
            pool[blocks[0], 2] ^= 1

    ModelRunner.checksums = failing("checksums", ModelRunner.checksums)
    rank.plan_reads = failing("plan", rank.plan_reads)
    rank.exchange_shares = exchange_and_corrupt


def delay_steps():
    from splitserve.executor.runner import ModelRunner

    start = ModelRunner.start

    def start_late(self, *arguments, **keywords):
        wait_while_on(f"hang-rank-{os.environ.get('RANK', 0)}")
        if is_on("slow-steps"):
            time.sleep(SECONDS_PER_SLOW_LAYER * len(self.model.layers))
        return start(self, *arguments, **keywords)

    ModelRunner.start = start_late


def follow_scripts():
    """A random model says nothing worth parsing, so a test can dictate its tokens, by seed."""
    from splitserve.executor import host_sampler

    sample = host_sampler.sample

    def sample_scripted(logits, request):
        script = fault_file(f"script-{request.params.seed}")
        tokens = script.read_text().split() if script.exists() else []
        index = request.position - request.prompt_length
        if index < len(tokens):
            logits = logits.copy()
            logits[int(tokens[index])] += SCRIPT_BONUS
        return sample(logits, request)

    host_sampler.sample = sample_scripted


class UnixSocket(socket.socket):
    """Stands in for a TCP socket, whose options do not apply to it."""

    def setsockopt(self, *_):
        pass


def forward(source, target, disturb=None):
    with contextlib.suppress(OSError):
        while data := bytearray(source.recv(1 << 16)):
            if disturb:
                disturb(data)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def hold_or_flip(data):
    if is_on("count-bytes"):
        with fault_file("count-bytes").open("a") as counts:
            counts.write(f"{len(data)}\n")
    if is_on("hold-bytes"):
        fault_file("bytes-are-held").touch()
        wait_while_on("hold-bytes")
        fault_file("bytes-are-held").unlink(missing_ok=True)
    if is_on("flip-a-byte"):
        data[len(data) // 2] ^= 0x40


def relay_the_tcp_transport():
    """Readers reach the pool through a relay, which can hold its bytes or flip one."""
    from splitserve.kvtransfer.tcp import TcpTransport

    serve = TcpTransport._serve

    def serve_through_relay(self, reader):
        relay_end, server_end = socket.socketpair()
        connection = UnixSocket(fileno=server_end.detach())
        threading.Thread(target=serve, args=[self, connection], daemon=True).start()
        threading.Thread(target=forward, args=[reader, relay_end], daemon=True).start()
        forward(relay_end, reader, hold_or_flip)

    TcpTransport._serve = serve_through_relay


def is_a_rank():
    """Only a process that loads the model is patched, as the patches import torch."""
    words = sys.orig_argv
    is_worker = ("prefill" in words or "decode" in words) and "up" not in words
    has_ranks = any(word.startswith("--layout=") and word != "--layout=tp=1" for word in words)
    only_supervises = has_ranks and "RANK" not in os.environ
    return is_worker and not only_supervises


hang_when_signalled()
if is_a_rank():
    fill_caches_with_nan()
    delay_steps()
    follow_scripts()
    break_ranks_outside_steps("prefill" if "prefill" in sys.orig_argv else "decode")
    if "prefill" in sys.orig_argv:
        corrupt_announced_blocks()
        relay_the_tcp_transport()
