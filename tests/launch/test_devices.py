"""Which devices the workers of `up` get, on a host whose four GPUs are made up."""

import os
import re

import pytest

from splitserve.config import ClusterConfig, RuntimeConfig, WorkerConfig
from splitserve.errors import UserError
from splitserve.kernels.gpu import devices
from splitserve.kernels.gpu.devices import Gpu, assign_gpus, choose_gpus
from splitserve.kvtransfer.choose import choose_transport
from splitserve.launch.cluster import configure_workers
from splitserve.launch.command_line import worker_command
from splitserve.layout import Layout
from splitserve.worker.preflight import find_host

GPUS = [Gpu(index, "sm_90", memory=80 << 30, processors=132) for index in range(4)]


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: GPUS)


def test_gpus_are_used_unless_a_flag_asks_for_cpus():
    assert choose_gpus(None, "auto") == GPUS
    assert choose_gpus("3, 1", "auto") == [GPUS[3], GPUS[1]]
    assert choose_gpus("cpu", "triton") == []
    assert choose_gpus(None, "native") == []
    with pytest.raises(UserError, match="the GPUs are 0, 1, 2, 3"):
        choose_gpus("4", "auto")


def test_ranks_take_gpus_in_turn_and_workers_divide_a_shared_one():
    config = ClusterConfig(
        workers=(("prefill", Layout(tp=2)), ("decode", Layout()), ("decode", Layout(tp=2)))
    )
    workers = configure_workers(config, assign_gpus(GPUS, config.rank_counts))
    first, second, third = [set(worker_command(worker).arguments) for worker in workers]
    assert {"--devices=0,1", "--gpu-memory-utilization=0.45"} <= first
    assert {"--devices=2", "--gpu-memory-utilization=0.9"} <= second
    assert {"--devices=3,0", "--gpu-memory-utilization=0.45"} <= third


@pytest.mark.parametrize(
    ("ranks", "shared"), [((4, 4), "0, 1, 2, 3"), ((2, 4), "0, 1"), ((2, 2), None), ((4, 1), None)]
)
def test_workers_of_several_ranks_that_share_gpus_are_warned_of(ranks, shared, caplog):
    config = ClusterConfig(workers=tuple(("decode", Layout(tp=tp)) for tp in ranks))
    configure_workers(config, assign_gpus(GPUS, config.rank_counts))
    assert re.findall(r"share GPU (.*?)\.", caplog.text) == ([shared] if shared else [])


@pytest.mark.parametrize(
    ("runtime", "is_expandable"),
    [({}, False), ({"transport": "tcp"}, True), ({"devices": "cpu"}, True)],
)
def test_only_a_gpu_worker_with_ucx_gives_up_expandable_segments(
    runtime, is_expandable, monkeypatch
):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    find_host(WorkerConfig(runtime=RuntimeConfig(**runtime)))
    assert os.environ["PYTORCH_ALLOC_CONF"] == f"expandable_segments:{is_expandable}"


def test_a_worker_with_more_ranks_than_gpus_is_refused():
    with pytest.raises(UserError, match="NCCL needs a GPU for each"):
        assign_gpus(GPUS, [8])


def test_rocm_does_not_use_a_cuda_build_of_nixl(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "7.1")
    assert choose_transport("auto", "127.0.0.1", None).kind == "tcp"
