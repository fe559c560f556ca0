import pytest

from splitserve.cli.flags import as_arguments
from splitserve.cli.up import _share
from splitserve.config import EngineConfig, RuntimeConfig
from splitserve.errors import UserError
from splitserve.kernels.gpu import devices as gpus
from splitserve.kernels.gpu.devices import Gpu, assign_gpus, choose_gpus
from splitserve.kvtransfer import choose, ucx

CARDS = [Gpu(index, "sm_90", 80 << 30, 132) for index in range(4)]


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: CARDS)


def test_gpus_are_used_unless_a_flag_asks_for_cpus():
    assert choose_gpus(None, "auto") == CARDS and choose_gpus("3, 1", "auto") == CARDS[:0:-2]
    assert choose_gpus("cpu", "triton") == choose_gpus(None, "native") == []
    with pytest.raises(UserError, match="the GPUs are 0, 1, 2, 3"):
        choose_gpus("4", "auto")


def test_ranks_take_gpus_in_turn_and_workers_divide_a_shared_one():
    dealt = assign_gpus(CARDS, [2, 1, 2])
    flags = [
        as_arguments(m) + as_arguments(e)
        for m, e in (_share(own, dealt, EngineConfig(), RuntimeConfig()) for own in dealt)
    ]
    for given, devices, share in zip(flags, ["0,1", "2", "3,0"], [0.45, 0.9, 0.45], strict=True):
        assert {f"--devices={devices}", f"--gpu-memory-utilization={share}"} <= set(given)
    with pytest.raises(UserError, match="NCCL needs a GPU for each"):
        assign_gpus(CARDS, [8])


def test_rocm_does_not_use_a_cuda_build_of_nixl(monkeypatch):
    monkeypatch.setattr(ucx.torch.version, "hip", "7.1")
    assert choose.choose_transport("auto", "127.0.0.1", None).kind == "tcp"
