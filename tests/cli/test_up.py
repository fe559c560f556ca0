"""Starting and stopping."""

import ipaddress
import shutil
import signal
import socket
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_config
from tests.support.cluster import Cluster, Service, is_alive, random_prompt, run, wait_for

FREE_PORTS = ["--port=0", "--grpc-port=0"]


def test_everything_listens_on_loopback_only(cluster):
    cluster.matches(random_prompt(50, "connects"))
    hosts = [
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in cluster.family()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(hosts) >= 6  # HTTP, gRPC three times and UCX twice
    assert all(host.is_loopback for host in hosts)


def test_an_idle_cluster_uses_under_five_percent_of_a_core(cluster):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in cluster.family())

    cluster.matches(random_prompt(50, "wakes"))
    cluster.wait_until_clean()
    before = cpu_seconds()
    time.sleep(3)
    assert cpu_seconds() - before < 0.05 * 3


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_stopping_the_launcher_leaves_no_process_even_a_frozen_one(checkpoints, tmp_path, stop):
    flags = ["--dtype=float32", "--prefill=none", "--kernels=reference"]
    with Cluster(tmp_path, checkpoints["v2"], *flags, faults=False) as cluster:
        assert cluster.matches(random_prompt(50, "alone"))["splitserve"]["prefill_worker"] is None
        family = cluster.family()
        family[-1].suspend()
        cluster.process.send_signal(stop)
        assert cluster.process.wait(30) == (0 if stop == signal.SIGINT else -stop)
        wait_for(lambda: not any(map(is_alive, family)), 5)
        assert "Traceback" not in cluster.output


def test_stopping_during_start_up_leaves_no_process(checkpoints, tmp_path):
    with Service(tmp_path, "up", checkpoints["v2"], *FREE_PORTS) as up:
        family = wait_for(lambda: len(found := up.family()) == 5 and found)
        up.process.send_signal(signal.SIGINT)
        up.process.wait(30)
        assert not any(map(is_alive, family)) and up.output == ""


def refusal(*arguments):
    result = run(*arguments)  # returns only once every child has closed its output
    assert result.returncode != 0 and result.stderr.startswith("Error: ")
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--block-size=0"], "--block-size"),
        (["--dtype=int4"], "--dtype"),
        (["--decode=none"], "not a layout"),
        (["--decode=tp=3"], "the 4 attention heads. Nearest layouts that work: tp=4; tp=2"),
        (["--expert-load=missing.json"], "missing.json is missing"),
        (["--max-model-len=99999"], "81920"),
        (["--kv-cache-tokens=99999999999"], "Use at most --kv-cache-tokens"),
        (["--chat-template=missing.jinja"], "missing.jinja is missing"),
        (["--chat-template={% if %}"], "not valid Jinja"),
        pytest.param(["--transport=rdma"], "no RDMA device", id="h12"),
    ],
    ids=str,
)
def test_a_bad_flag_is_one_message(checkpoints, flags, cause):
    assert cause in refusal("up", checkpoints["v2"], *FREE_PORTS, *flags)


@pytest.mark.parametrize(
    ("command", "flag"),
    [("up", "--port"), ("up", "--grpc-port"), ("router", "--grpc-port"), ("gateway", "--port")],
)
def test_a_busy_port_is_one_message(command, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        message = refusal(command, *(FREE_PORTS if command == "up" else []), flag, port)
    assert f"Port {port}" in message and flag in message


def poison(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"].fill_(torch.nan)
    save_file(tensors, folder / "model.safetensors")


BAD_MODELS = {
    "neither a folder": shutil.rmtree,
    "not supported": lambda folder: edit_config(folder, model_type="gpt2"),
    "cut short": lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 9),
    "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "tokenizer.json is damaged": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "give NaN": poison,
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_one_message(checkpoints, tmp_path, cause):
    folder = shutil.copytree(checkpoints["v2"], tmp_path / "model")
    BAD_MODELS[cause](folder)
    assert cause in refusal("up", folder, *FREE_PORTS)


def test_clients_say_so_when_nothing_answers():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "splitserve up" in refusal("chat", "hello", "--router", address)
        assert "splitserve up" in refusal("status", "--url", address)
