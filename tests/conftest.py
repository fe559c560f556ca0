import os

import pytest
from hypothesis import settings

# Before Triton is imported. These tests keep to the CPU; `make gpu-check` skips this file.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
os.environ["OMP_NUM_THREADS"] = "1"  # two test processes share the cores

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
    """For every test that needs a cluster and leaves it as it was."""
    flags = ["--dtype=float32", "--kv-cache-tokens=8192", "--max_model_len=2048"]
    folder = tmp_path_factory.mktemp("shared")
    with Cluster(folder, checkpoints["v3"], *flags, "--served-model-name=tiny") as running:
        yield running
