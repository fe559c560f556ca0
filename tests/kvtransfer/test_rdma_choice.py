"""Choosing a transport on hosts with RDMA. The ports here are made-up folders, which the real UCX
cannot open. `make rdma-check` has real ones.
"""

import subprocess
import sys

import pytest

from splitserve.errors import UserError
from splitserve.kvtransfer import choose, rdma
from splitserve.kvtransfer.choose import TransportChoice, choose_transport, tcp_warning
from splitserve.kvtransfer.endpoint import TransferStats
from splitserve.kvtransfer.nixl_libraries import load_ucx, nixl_package
from splitserve.kvtransfer.ucx_devices import opened_devices
from splitserve.kvtransfer.ucx_settings import ucx_environment

EVERYWHERE = "0.0.0.0"


@pytest.fixture
def add_port(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "SYSFS", tmp_path / "infiniband")
    monkeypatch.setattr(rdma, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("UCX_TLS", raising=False)

    def add(device, state="4: ACTIVE", driver="mlx5_core", has_file=True):
        for name, text in {
            f"infiniband/{device}/ports/1/state": state,
            f"infiniband_verbs/uverbs-{device}/ibdev": device,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(f"{text}\n")
        (tmp_path / f"infiniband/{device}/device").mkdir()
        (tmp_path / f"infiniband/{device}/device/driver").symlink_to(f"../{driver}")
        if has_file:
            (tmp_path / f"uverbs-{device}").touch()

    return add


def test_ucx_says_which_devices_it_opens():
    with ucx_environment({"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}):
        assert opened_devices(load_ucx(nixl_package())) == {"lo"}


@pytest.mark.parametrize(
    ("port", "cause"),
    [
        ({"state": "1: DOWN"}, "card:1 is DOWN"),
        ({"has_file": False}, "In a container, pass"),
        ({}, "has no provider"),
    ],
)
def test_a_port_that_ucx_cannot_open_is_refused_or_warned_of(add_port, port, cause, caplog):
    add_port("card", **port)
    with pytest.raises(UserError, match=cause):
        choose_transport("rdma", EVERYWHERE, None)
    assert choose_transport("auto", EVERYWHERE, None) == TransportChoice("ucx")
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("given", "variable"),
    [(None, ""), ("lo,good:1", ""), (None, "all"), (None, "good"), (None, "^bad:1")],
)
def test_rdma_gives_ucx_only_the_ports_that_it_opens(add_port, monkeypatch, given, variable):
    add_port("good")
    add_port("bad", state="1: DOWN")
    monkeypatch.setenv("UCX_NET_DEVICES", variable)
    monkeypatch.setattr(choose, "opened_devices", lambda _: {"good:1", "lo"})
    assert choose_transport("rdma", "127.0.0.1", given) == TransportChoice("ucx", "good:1")
    with pytest.raises(UserError, match="needs one of bad:1, good:1"):
        choose_transport("rdma", EVERYWHERE, "lo")


@pytest.mark.parametrize(
    ("wanted", "host", "devices", "kind"),
    [
        ("auto", EVERYWHERE, None, "libfabric"),
        ("rdma", "127.0.0.1", None, "libfabric"),
        ("ucx", EVERYWHERE, None, "ucx"),
        ("auto", "127.0.0.1", None, "ucx"),
        ("auto", EVERYWHERE, "lo", "ucx"),
    ],
)
def test_efa_takes_libfabric_between_hosts(add_port, monkeypatch, wanted, host, devices, kind):
    add_port("rdmap0", driver="efa")
    monkeypatch.setattr(choose, "libfabric_fault", lambda _: None)
    assert choose_transport(wanted, host, devices).kind == kind


def test_without_libfabric_efa_takes_ucx_aloud(add_port, monkeypatch, caplog):
    add_port("rdmap0", driver="efa")
    monkeypatch.setattr(choose, "libfabric_fault", lambda _: "It is missing.")
    assert choose_transport("auto", EVERYWHERE, None).kind == "ucx"
    assert "in place of libfabric. It is missing." in caplog.text
    with pytest.raises(UserError, match="It is missing"):
        choose_transport("libfabric", EVERYWHERE, None)


@pytest.mark.parametrize(
    ("wanted", "has", "lane", "is_fallback"),
    [
        ("auto", "rdma", "ucx/tcp", True),
        ("auto", "rdma", "tcp", True),
        ("ucx", "rdma", "ucx/rc_verbs+tcp", True),
        ("auto", "gpu", "ucx/tcp", True),
        ("auto", "gpu", "ucx/cuda_ipc", False),
        ("auto", "rdma", "ucx/cma", False),
        ("auto", "neither", "ucx/tcp", False),
        ("tcp", "rdma", "tcp", False),
    ],
)
def test_tcp_in_place_of_a_faster_lane_is_counted_and_logged_once(
    add_port, caplog, wanted, has, lane, is_fallback
):
    if has == "rdma":
        add_port("card")
    stats = TransferStats("ucx", tcp_warning(wanted, has_gpu=has == "gpu"))
    stats.note_read(lane)
    stats.note_read(lane)
    assert stats.tcp_fallbacks == (2 if is_fallback else 0)
    assert caplog.text.count("over TCP") == is_fallback


@pytest.mark.full
def test_a_process_that_has_used_ucx_exits_cleanly():
    """Where rdma-core's providers are installed, the process has two copies of libnl."""
    program = (
        "import torch; from splitserve.kvtransfer.choose import TransportChoice;"
        "TransportChoice('ucx', 'lo').open('a', torch.zeros(8), '', '')"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
