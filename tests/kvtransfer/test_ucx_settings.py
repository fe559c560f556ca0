"""What UCX and torch's allocator are started with, and what is read from UCX's log."""

import os

import pytest
import torch

from splitserve.kvtransfer.allocator import use_shareable_allocations
from splitserve.kvtransfer.ucx_log import UcxLog
from splitserve.kvtransfer.ucx_settings import ucx_settings

GPU = torch.device("cuda", 0)


def log_of(*rows):
    log = UcxLog(None)
    for row in rows:
        log.take(f"[1.0] [host:1 :0]   {row}")
    return log


def test_a_gpu_reads_through_cuda_ipc_and_keeps_no_mapping():
    settings = ucx_settings(GPU, None)
    assert settings["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"
    assert settings["UCX_CUDA_IPC_CACHE"] == "n"
    assert not any("CUDA" in name for name in ucx_settings(torch.device("cpu"), None))


def test_the_users_own_ucx_variable_is_left_alone(monkeypatch):
    monkeypatch.setenv("UCX_CUDA_IPC_CACHE", "y")
    assert "UCX_CUDA_IPC_CACHE" not in ucx_settings(GPU, None)


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("expandable_segments:True", "expandable_segments:False"),
        (
            "max_split_size_mb:64, expandable_segments: True",
            "max_split_size_mb:64, expandable_segments:False",
        ),
        ("backend:cudaMallocAsync", "backend:native"),
        ("max_split_size_mb:64", "max_split_size_mb:64"),
    ],
)
def test_allocator_options_that_defeat_ucx_are_turned_off_aloud(
    variable, given, used, monkeypatch, caplog
):
    monkeypatch.setenv(variable, given)
    use_shareable_allocations()
    assert os.environ[variable] == used
    assert (variable in caplog.text) == (given != used)


def test_the_lane_is_taken_from_the_table_for_reads():
    log = log_of(
        "| remote memory read by ucp_get*(multi) into host memory from host |",
        "|   0..64 | copy-out  | tcp/lo |",
        "| 65..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1 |",
        "| active message by ucp_am_send* from host memory |",
        "| 0..inf | short | tcp/lo |",
    )
    assert log.read_lane == "rc_mlx5"
