"""The size of a step where no flag gives it."""

from dataclasses import replace

import pytest

from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.config import EngineConfig
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.select import Resources, select_backend
from splitserve.kernels.sizes import GIB
from splitserve.layout import Layout
from splitserve.planner.plan import make_plan

GPU = TritonBackend(80 * GIB)


def step_tokens(backend, role, layout="tp=1", **flags):
    config = backend.with_defaults(EngineConfig(**flags).for_role(role), Layout.parse(layout))
    return config.step_tokens


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_cpus_take_small_steps(kernels, role):
    backend = select_backend(kernels, Resources(GIB, threads=1, host_cores=1))
    assert step_tokens(backend, role) == 1024


def test_gpus_take_long_steps():
    assert step_tokens(GPU, "prefill", "tp=8") == 8192
    assert step_tokens(GPU, "decode", "tp=8") == 3072


def test_steps_shrink_as_more_replicas_share_the_exchange():
    steps = [step_tokens(GPU, "prefill", f"dp={dp}") for dp in (16, 32, 144)]
    assert steps == [8192, 4096, 1024]


def test_flags_override_the_devices_defaults():
    assert step_tokens(GPU, "prefill", max_num_batched_tokens=1024) == 1024
    assert step_tokens(GPU, "decode", "dp=144", max_num_batched_tokens=8192) == 8192


def test_a_gpu_with_no_room_for_a_long_step_takes_a_small_one():
    default = EngineConfig(gpu_memory_utilization=1, max_model_len=16).for_role("prefill")
    small = make_plan(BENCH_CONFIG, Layout(), replace(default, max_num_batched_tokens=1024), GPU)
    tight = TritonBackend(small.ranks[0].fixed_bytes + 2 * small.ranks[0].block_bytes)
    plan = make_plan(BENCH_CONFIG, Layout(), default, tight)
    assert plan.problem is None
    assert plan.engine_config.step_tokens == 1024
    asked = replace(default, max_num_batched_tokens=8192)
    assert make_plan(BENCH_CONFIG, Layout(), asked, tight).problem
