"""stored/disk_cache_v1 is a disk tier in format 1, which every later release must read.

It has what a worker with FLAGS left of PROMPT, for each of the two models.
"""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import make_checkpoint, read_tensors, write_tensors
from tests.support.client import hits
from tests.support.cluster import Cluster

pytestmark = pytest.mark.full

STORED = Path(__file__).with_name("stored") / "disk_cache_v1"
FLAGS = ["--dtype=float32", "--kv-cache-tokens=1024", "--max-num-seqs=4", "--prefill=none"]
PROMPT = list(range(100, 140))


def unchanging_model(folder, kind):
    """Its weights come from NumPy's legacy generator, whose output no release may change."""
    import torch

    model = make_checkpoint(folder, kind)
    tensors = read_tensors(model)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            values = (
                np.random.RandomState(zlib.crc32(name.encode())).randint(-8, 9, tensor.shape) / 64
            )
            tensor.copy_(torch.from_numpy(values + ("norm" in name)))
        else:
            tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) % 4)
    write_tensors(model, tensors)
    return model


@pytest.mark.parametrize(("kind", "has_index"), [("v3", True), ("v4", False)])
def test_a_version_1_disk_cache_gives_hits_and_right_answers(tmp_path, kind, has_index):
    ignored = shutil.ignore_patterns() if has_index else shutil.ignore_patterns("*.sqlite")
    cache = shutil.copytree(STORED, tmp_path / "cache", ignore=ignored)
    model = unchanging_model(tmp_path / "model", kind)
    with Cluster(tmp_path, model, *FLAGS, f"--disk-cache={cache}") as cluster:
        assert hits(cluster.matches(PROMPT)) == {"disk": 32}
        assert "disk cache" not in cluster.output
