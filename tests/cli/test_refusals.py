"""A command that cannot work says why in one line.

What `up` finds before it starts a process is checked in the test's own process. What only a service
finds needs real ones. There, `run` returns only once every child has closed its output, so those
tests also show that nothing is left running.
"""

import shutil
import socket

import pytest

from tests.support.checkpoints import edit_config
from tests.support.cluster import run
from tests.support.command_line import run_in_process

FREE_PORTS = ["--port=0", "--grpc-port=0"]


def refusal(result):
    """Checks that the command failed with one message, and returns that."""
    assert result.returncode != 0
    assert result.stderr.startswith("Error: ")
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--no-such-flag", "--no-such-flag"),
        ("--block-size=0", "--block-size"),
        ("--dtype=int4", "--dtype"),
        ("--decode=none", "not a layout"),
        ("--decode=tp=3", "the 4 attention heads. Nearest layouts that work: tp=4; tp=2"),
        ("--max-model-len=99999", "81920"),
        ("--kv-cache-tokens=99999999999", "Use at most --kv-cache-tokens"),
        ("--host-cache=200", "not a size with its unit"),
        ("--host-cache=900TB", "--host-cache needs"),
        ("--disk-cache-size=1GiB", "needs --disk-cache"),
        (f"--disk-cache={__file__}", "is a file"),
    ],
)
def test_up_refuses_a_bad_flag_before_it_starts_anything(checkpoints, flag, cause):
    assert cause in refusal(run_in_process("up", checkpoints["v2"], *FREE_PORTS, flag))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--chat-template=missing.jinja", "missing.jinja is missing"),
        pytest.param("--host-cache=1KiB", "too little for a block", marks=pytest.mark.full),
        pytest.param("--chat-template={% if %}", "not valid Jinja", marks=pytest.mark.full),
        pytest.param(
            "--expert-load=missing.json", "missing.json is missing", marks=pytest.mark.full
        ),
    ],
)
def test_up_passes_on_a_services_refusal_of_a_flag(checkpoints, flag, cause):
    assert cause in refusal(run("up", checkpoints["v2"], *FREE_PORTS, flag))


@pytest.mark.full
def test_rdma_without_a_device_is_refused_and_does_not_fall_back_to_tcp(checkpoints):
    result = run("up", checkpoints["v2"], *FREE_PORTS, "--transport=rdma")
    assert "no RDMA device" in refusal(result)


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        yield holder.getsockname()[1]


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_up_names_a_busy_port_and_its_flag(busy_port, flag):
    message = refusal(run_in_process("up", *FREE_PORTS, flag, busy_port))
    assert f"Port {busy_port}" in message
    assert flag in message


@pytest.mark.full
@pytest.mark.parametrize(("command", "flag"), [("router", "--grpc-port"), ("gateway", "--port")])
def test_a_service_names_a_busy_port_and_its_flag(busy_port, command, flag):
    message = refusal(run(command, flag, busy_port))
    assert f"Port {busy_port}" in message
    assert flag in message


def change_model_type(folder):
    edit_config(folder, model_type="gpt2")


def truncate_weights(folder):
    (folder / "model.safetensors").write_bytes(b"\0" * 9)


def remove_tokenizer(folder):
    (folder / "tokenizer.json").unlink()


def empty_tokenizer(folder):
    (folder / "tokenizer.json").write_text("{}")


def put_nan_in_weights(folder):
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.norm.weight"].fill_(float("nan"))
    save_file(tensors, path)


@pytest.fixture
def model_copy(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["v2"], tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "neither a folder"),
        (change_model_type, "not supported"),
        (truncate_weights, "cut short"),
    ],
)
def test_up_refuses_a_bad_model_before_it_starts_anything(model_copy, damage, cause):
    damage(model_copy)
    assert cause in refusal(run_in_process("up", model_copy, *FREE_PORTS))


@pytest.mark.full
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (remove_tokenizer, "tokenizer.json is missing"),
        (empty_tokenizer, "tokenizer.json, or the list of added tokens beside it, is damaged"),
        (put_nan_in_weights, "give NaN"),
    ],
)
def test_up_passes_on_a_workers_refusal_of_a_model(model_copy, damage, cause):
    damage(model_copy)
    assert cause in refusal(run("up", model_copy, *FREE_PORTS))


def test_clients_say_so_when_nothing_answers():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "splitserve up" in refusal(run_in_process("chat", "hello", "--router", address))
        assert "splitserve up" in refusal(run_in_process("status", "--url", address))
        assert "does not answer" in refusal(run_in_process("health", address))
