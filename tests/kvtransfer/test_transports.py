"""Both transports, between this process and another."""

import contextlib
import json
import multiprocessing
import os
import signal
import time
from concurrent import futures
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from splitserve.errors import UserError
from splitserve.kvtransfer import choose, nixl_transport
from splitserve.kvtransfer.choose import choose_transport
from splitserve.kvtransfer.transport import Peer, TransferError
from tests.support.client import wait_for

SIZE = 1 << 22
LOOPBACK = "127.0.0.1"
FIRST_BYTES = np.array([[0, 0, 8]])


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
    transport.read(peer, FIRST_BYTES).result(30)
    assert transport.name == request.node.callspec.params["pair"]
    freeze(owner)
    read = transport.read(peer, np.array([[0, 0, SIZE]]))
    assert not read.cancel() and futures.wait([read], 0.3).not_done
    os.kill(owner.pid, signal.SIGCONT)
    read.result(30)
    assert torch.equal(pool, pattern())


@pytest.mark.parametrize("pair", ["ucx"], indirect=True)
def test_reads_go_on_though_a_poll_comes_due_just_as_the_thread_begins_to_wait(pair, monkeypatch):
    transport, _, peer, _ = pair
    transport.read(peer, FIRST_BYTES).result(30)
    polls = Mock(side_effect=lambda: 1e-9)
    monkeypatch.setattr(transport, "_seconds_until_due", polls)
    for _ in range(50):
        transport.read(peer, FIRST_BYTES).result(30)
        polled = polls.call_count
        wait_for(lambda polled=polled: polls.call_count > polled + 1, seconds=10)


def test_the_socket_transport_serves_only_readers_that_a_handoff_introduced():
    pool = torch.zeros(SIZE, dtype=torch.uint8)
    owner = open_transport("tcp", "owner", pattern())
    reader = open_transport("tcp", "reader", pool)
    host, port, _ = json.loads(owner.peer.endpoint)
    wrong_secret = Peer("owner", json.dumps([host, port, "00" * 16]).encode())
    with contextlib.closing(owner), contextlib.closing(reader), pytest.raises(TransferError):
        reader.read(wrong_secret, FIRST_BYTES).result(30)
    assert not pool.any()


def test_without_nixl_auto_falls_back_aloud_and_ucx_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(choose, "nixl_package", lambda: None)
    assert choose_transport("auto", LOOPBACK, None).kind == "tcp"
    assert "plain sockets" in caplog.text
    with pytest.raises(UserError, match="needs NIXL"):
        choose_transport("ucx", LOOPBACK, None)


def freeze(owner):
    os.kill(owner.pid, signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)


class Spy:
    """Stands before NIXL's agent, whose own methods cannot be replaced."""

    def __init__(self, transport):
        self.real = transport._agent._agent
        transport._agent._agent = self

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.mark.parametrize("pair", full("ucx"), indirect=True)
def test_a_dead_peer_is_let_go_with_no_further_read_and_a_live_one_is_kept(pair, monkeypatch):
    transport, _, peer, owner = pair
    monkeypatch.setattr(nixl_transport, "_CHECK_SECONDS", 0.01)
    nixl = Spy(transport)
    nixl.invalidateRemoteMD = Mock(wraps=nixl.real.invalidateRemoteMD)
    transport.read(peer, FIRST_BYTES).result(30)
    freeze(owner)
    time.sleep(0.2)
    nixl.invalidateRemoteMD.assert_not_called()
    owner.kill()
    wait_for(lambda: nixl.invalidateRemoteMD.called)
    nixl.invalidateRemoteMD.assert_called_once_with(peer.name)


@pytest.mark.parametrize("pair", full("ucx/tcp"), indirect=True)
def test_a_failed_read_and_the_peers_other_reads_end_only_when_no_byte_can_land(pair):
    transport, pool, peer, owner = pair
    transport.read(peer, FIRST_BYTES).result(30)
    nixl = Spy(transport)

    def fail_once_with_bytes_on_their_way(handle, message):
        del nixl.postXferReq
        nixl.real.postXferReq(handle, message)
        raise RuntimeError("a later piece could not be posted")

    nixl.postXferReq = fail_once_with_bytes_on_their_way
    freeze(owner)
    half = SIZE // 2
    reads = [transport.read(peer, np.array([[start, start, half]])) for start in (0, half)]
    assert not futures.wait(reads, 0.3).done
    os.kill(owner.pid, signal.SIGCONT)
    assert all(isinstance(read.exception(30), TransferError) for read in reads)
    assert torch.equal(pool[:half], pattern()[:half])
    pool.zero_()
    transport.read(peer, FIRST_BYTES).result(30)
    assert pool.count_nonzero() == 8


@pytest.mark.parametrize("pair", full("ucx/tcp"), indirect=True)
def test_reads_from_a_silent_peer_fail_in_time_unless_they_have_begun(pair, monkeypatch, caplog):
    transport, pool, peer, owner = pair
    whole_pool = np.array([[0, 0, SIZE]])
    monkeypatch.setattr(nixl_transport, "_FIRST_BYTE_SECONDS", 0.1)
    freeze(owner)
    with pytest.raises(TransferError, match="has not answered"):
        transport.read(peer, whole_pool).result(30)
    assert "--ucx-devices" in caplog.text
    os.kill(owner.pid, signal.SIGCONT)
    wait_for(lambda: not transport.read(peer, FIRST_BYTES).exception(30))
    assert pool.count_nonzero() == 8

    monkeypatch.setattr(nixl_transport, "_TRANSFER_SECONDS", 0.1)
    freeze(owner)
    begun = transport.read(peer, np.array([[8, 8, 8]]))
    with pytest.raises(TransferError, match="has not answered"):
        transport.read(peer, whole_pool).result(30)
    assert not begun.done()
    os.kill(owner.pid, signal.SIGCONT)
    begun.result(30)
    assert pool.count_nonzero() == 16
