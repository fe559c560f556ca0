"""Shared fixtures. Only using one imports torch, so tests on the harness run without it."""

import os

import pytest
from hypothesis import settings

# Triton reads these when it is imported. They keep the tests on the CPU, and `make gpu-check`
# skips this file.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
# Two test processes share the cores.
os.environ["OMP_NUM_THREADS"] = "1"

pytest.register_assert_rewrite("tests.support")

from tests.support.checkpoints import make_checkpoint, make_fp8_checkpoints  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {
        "v3": make_checkpoint(tmp_path_factory.mktemp("v3"), "v3", shard_size="300KB"),
        "v2": make_checkpoint(tmp_path_factory.mktemp("v2"), "v2"),
    }


@pytest.fixture(scope="session")
def fp8_checkpoints(tmp_path_factory):
    return make_fp8_checkpoints(tmp_path_factory.mktemp("fp8"))


@pytest.fixture(scope="session")
def cluster(checkpoints, tmp_path_factory):
    """A real cluster, shared by every test that leaves it as it was."""
    flags = [
        "--dtype=float32",
        "--kv-cache-tokens=8192",
        "--max_model_len=2048",
        "--served-model-name=tiny",
    ]
    with Cluster(tmp_path_factory.mktemp("shared"), checkpoints["v3"], *flags) as running:
        yield running
