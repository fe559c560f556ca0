"""Connections that send nothing, or too little, do not keep others out."""

import contextlib
import socket
import sys
from dataclasses import replace

import httpx
import pytest

from tests.support.cluster import COMMAND, Service
from tests.support.harness import SHORT_TIMEOUTS, Harness
from tests.support.site import free_port

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n"


def connect(url):
    address = httpx.URL(url)
    return socket.create_connection((address.host, address.port), timeout=30)


@pytest.fixture(scope="module")
def harness():
    with Harness(timeouts=replace(SHORT_TIMEOUTS, request_silence=1)) as harness:
        harness.add_worker("decode")
        yield harness


def test_silent_and_half_sent_requests_time_out_and_a_slow_answer_does_not(harness):
    with contextlib.ExitStack() as stack, harness.slow_steps():
        connections = [stack.enter_context(connect(harness.url)) for _ in range(3)]
        for connection, sent in zip(connections, [b"", HEAD[:30], HEAD + b"{"], strict=True):
            connection.sendall(sent)
        # This answer outlasts the time that a request has to arrive in.
        assert harness.complete([5], max_tokens=150)["usage"]["completion_tokens"] == 150
        received = [connection.recv(12) for connection in connections]
    assert received == [b"", b"HTTP/1.1 408", b"HTTP/1.1 408"]
    harness.expect("Closing connections that send no whole request")


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="needs bash's ulimit")
def test_silent_connections_make_way_when_open_files_run_out(tmp_path):
    command = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "bash", *COMMAND]
    arguments = ["gateway", "--port=0", f"--router=127.0.0.1:{free_port()}"]
    with Service(tmp_path, *arguments, command=command) as gateway, contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(gateway.address))
        gateway.expect("near the limit of 256 open files")
        assert httpx.get(f"{gateway.address}/openapi.json", trust_env=False).status_code == 200
