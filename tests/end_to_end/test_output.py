"""`splitserve up` serves on, and stops when told, whatever becomes of its output."""

import contextlib
import fcntl
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.client import random_prompt, wait_for
from tests.support.cluster import COMMAND, RealModelClient
from tests.support.site import free_port

pytestmark = pytest.mark.full

SMALLEST_PIPE_BYTES = 4096
# Each service's log lines for this many requests are several times what the pipe holds.
REQUESTS = 100


@contextlib.contextmanager
def up(model, output):
    port = free_port()
    flags = [f"--port={port}", "--grpc-port=0", "--dtype=float32", "--kv-cache-tokens=1024"]
    command = [*COMMAND, "up", model, *flags, "--local-prefill-tokens=0"]
    cluster = RealModelClient(f"http://127.0.0.1:{port}", model)

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return cluster.http.get("/health").status_code == 200

    process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_for(is_ready, 180)
        yield cluster
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    finally:
        # Its children end with it.
        process.kill()
        cluster.http.close()


def dropped_lines(cluster):
    """The counts of the gateway, the router and each worker."""
    metrics = cluster.http.get("/metrics").text
    return [float(count) for count in re.findall(r"dropped_log_lines_total\S* ([\d.]+)", metrics)]


def serve_requests(cluster, count):
    for number in range(count):
        reply = cluster.complete(random_prompt(20, number), max_tokens=1)
        assert reply["splitserve"]["prefill_worker"]


def test_up_serves_while_nobody_reads_its_output_and_after_the_reader_has_gone(checkpoints):
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, SMALLEST_PIPE_BYTES)
    with (
        os.fdopen(reading, "rb") as reader,
        os.fdopen(writing, "wb") as pipe,
        up(checkpoints["v3"], pipe) as cluster,
    ):
        serve_requests(cluster, REQUESTS)
        reader.close()
        serve_requests(cluster, 2)
        wait_for(lambda: sum(count > 0 for count in dropped_lines(cluster)) == 3)


def test_up_serves_with_its_output_on_a_full_disk(checkpoints):
    with Path("/dev/full").open("wb") as full, up(checkpoints["v3"], full) as cluster:
        assert cluster.post("Hi", max_tokens=-1).status_code == 400
        assert cluster.post(None).status_code == 400
        serve_requests(cluster, 3)
        wait_for(lambda: sum(count > 0 for count in dropped_lines(cluster)) == 4)
