"""Both transports, between this process and another."""

import contextlib
import json
import multiprocessing
import os
import signal
from concurrent import futures

import numpy as np
import pytest
import torch

from splitserve.errors import UserError
from splitserve.kvtransfer import choose
from splitserve.kvtransfer.choose import choose_transport
from splitserve.kvtransfer.transport import Peer, TransferError
from splitserve.kvtransfer.ucx_log import UcxLog

SIZE = 1 << 22
LOOPBACK = "127.0.0.1"


def full(*kinds):
    return [pytest.param(kind, marks=pytest.mark.full) for kind in kinds]


def pattern():
    return (torch.arange(SIZE) % 251 + 1).to(torch.uint8)


def open_transport(kind, name, pool):
    return choose_transport(kind, LOOPBACK, None).open(name, pool, LOOPBACK, LOOPBACK)


def serve_pattern(kind, pipe):
    pool = pattern()
    transport = open_transport(kind, f"owner-{os.getpid()}", pool)
    pipe.send(transport.peer)
    pipe.recv()


@pytest.fixture
def pair(request, monkeypatch):
    kind, _, lanes = request.param.partition("/")
    monkeypatch.setenv("UCX_TLS", lanes or "all")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    owner = context.Process(target=serve_pattern, args=[kind, theirs], daemon=True)
    owner.start()
    pool = torch.zeros(SIZE, dtype=torch.uint8)
    with contextlib.closing(open_transport(kind, f"reader-{owner.pid}", pool)) as transport:
        theirs.close()
        yield transport, pool, ours.recv(), owner
    owner.kill()


@pytest.mark.parametrize("pair", ["ucx", *full("tcp", "ucx/tcp")], indirect=True)
def test_reads_land_where_asked_and_fail_once_the_owner_is_dead(pair):
    transport, pool, peer, owner = pair
    spans = np.array([[1000, 0, 70_000], [0, 1 << 21, 1 << 20], [SIZE - 8, 80_000, 8]])
    transport.read(peer, spans).result(30)
    expected = torch.zeros_like(pool)
    for theirs, ours, length in spans:
        expected[ours : ours + length] = pattern()[theirs : theirs + length]
    assert torch.equal(pool, expected)

    with pytest.raises(TransferError):
        transport.read(peer, np.array([[SIZE - 8, 0, 16]])).result(30)
    assert torch.equal(pool, expected)

    owner.kill()
    owner.join()
    with pytest.raises(TransferError):
        transport.read(peer, spans).result(30)


@pytest.mark.parametrize("pair", ["tcp", *full("ucx/tcp")], indirect=True)
def test_a_read_from_a_frozen_owner_does_not_end_while_bytes_can_still_land(pair, request):
    transport, pool, peer, owner = pair
    transport.read(peer, np.array([[0, 0, 8]])).result(30)
    assert transport.name == request.node.callspec.params["pair"]
    os.kill(owner.pid, signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    read = transport.read(peer, np.array([[0, 0, SIZE]]))
    assert not read.cancel() and futures.wait([read], 0.3).not_done
    os.kill(owner.pid, signal.SIGCONT)
    read.result(30)
    assert torch.equal(pool, pattern())


def test_the_socket_transport_serves_only_readers_that_a_handoff_introduced():
    pool = torch.zeros(SIZE, dtype=torch.uint8)
    owner = open_transport("tcp", "owner", pattern())
    reader = open_transport("tcp", "reader", pool)
    host, port, _ = json.loads(owner.peer.endpoint)
    wrong_secret = Peer("owner", json.dumps([host, port, "00" * 16]).encode())
    with contextlib.closing(owner), contextlib.closing(reader), pytest.raises(TransferError):
        reader.read(wrong_secret, np.array([[0, 0, 8]])).result(30)
    assert not pool.any()


def test_without_nixl_auto_falls_back_aloud_and_ucx_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(choose, "nixl_package", lambda: None)
    assert choose_transport("auto", LOOPBACK, None).kind == "tcp"
    assert "plain sockets" in caplog.text
    with pytest.raises(UserError, match="needs NIXL"):
        choose_transport("ucx", LOOPBACK, None)


def test_the_lane_is_taken_from_the_table_for_reads():
    log = UcxLog(None)
    for row in [
        "| remote memory read by ucp_get*(multi) into host memory from host |",
        "|   0..64 | copy-out  | tcp/lo |",
        "| 65..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1 |",
        "| active message by ucp_am_send* from host memory |",
        "| 0..inf | short | tcp/lo |",
    ]:
        log.take(f"[1.0] [host:1 :0]   {row}")
    assert log.read_lane == "rc_mlx5"
