"""What changes a checkpoint's fingerprint, what does not, and what it costs."""

import dataclasses
import json
import math
import shutil

import psutil
import pytest
import torch

from splitserve.checkpoint import fingerprint as fingerprints
from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.safetensors_header import StoredTensor
from splitserve.models.tensors import EMBEDDING
from tests.support.checkpoints import edit_config, make_checkpoint, read_tensors, write_tensors
from tests.support.families import with_mtp

# With these sizes the embedding and this matrix are too large to count as small tensors.
SIZES = {"intermediate_size": 1024, "vocab_size": 1024}
MATRIX = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("original"), **SIZES)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def sampled(monkeypatch):
    """Makes the tiny checkpoints count as large ones."""
    monkeypatch.setattr(fingerprints, "SAMPLE_FROM_BYTES", 0)


def fingerprint_of(folder):
    return open_checkpoint(folder).fingerprint


def lying_in(path, dtype, shape, start, size):
    return StoredTensor(path, dtype, shape, start, size, path.stat().st_mtime_ns)


def merge_a_faint_lora(tensors):
    rows, columns = tensors[MATRIX].shape
    generator = torch.Generator().manual_seed(0)
    down = torch.randn(2, columns, generator=generator)
    up = torch.randn(rows, 2, generator=generator)
    tensors[MATRIX] = (tensors[MATRIX] + 1e-4 * up @ down).bfloat16()


def train_one_token(tensors):
    tensors[EMBEDDING][300] += 1


def change_one_norm_weight(tensors):
    tensors["model.norm.weight"][17] += 1


def swap_two_experts(tensors):
    first, second = (f"model.layers.1.mlp.experts.{index}.up_proj.weight" for index in (0, 1))
    tensors.update({first: tensors[second], second: tensors[first]})


def test_neither_the_folder_nor_the_sharding_counts(original, tmp_path, sampled):
    sharded = make_checkpoint(tmp_path, shard_size="200KB", **SIZES)
    assert len(list(sharded.glob("*.safetensors"))) > 1
    assert fingerprint_of(sharded) == fingerprint_of(original)


def test_any_one_weight_of_a_small_checkpoint_counts(original, folder):
    tensors = read_tensors(folder)
    tensors[MATRIX][300, 17] += 1
    write_tensors(folder, tensors)
    assert fingerprint_of(folder) != fingerprint_of(original)


@pytest.mark.parametrize(
    "train", [merge_a_faint_lora, train_one_token, change_one_norm_weight, swap_two_experts]
)
def test_samples_notice_a_small_fine_tune(original, folder, sampled, train):
    tensors = read_tensors(folder)
    train(tensors)
    write_tensors(folder, tensors)
    assert fingerprint_of(folder) != fingerprint_of(original)


def test_only_fields_that_change_the_result_count(original, folder):
    edit_config(folder, max_position_embeddings=4096, transformers_version="4.0", use_cache=False)
    assert fingerprint_of(folder) == fingerprint_of(original)

    edit_config(folder, routed_scaling_factor=2.0)
    rescaled = fingerprint_of(folder)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_config(folder, rope_parameters=rope | {"factor": 4.0})
    assert len({fingerprint_of(original), rescaled, fingerprint_of(folder)}) == 3


def test_drafting_with_the_mtp_layer_does_not_count(tmp_path):
    folder, _ = with_mtp(tmp_path)
    plain = open_checkpoint(folder)
    drafting = open_checkpoint(folder, dataclasses.replace(plain.config, uses_mtp=True))
    assert drafting.size > plain.size
    assert drafting.fingerprint == plain.fingerprint


def test_a_large_checkpoint_costs_three_samples_of_each_matrix(original, tmp_path):
    count = 100
    shape = (8192, 4096)
    size = 2 * math.prod(shape)
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(count * size)
    tensors = {
        f"matrix {index}": lying_in(path, "BF16", shape, index * size, size)
        for index in range(count)
    }
    config = open_checkpoint(original).config
    before = psutil.Process().io_counters().read_chars
    fingerprints.fingerprint(config, tensors)
    read = psutil.Process().io_counters().read_chars - before
    assert count * 3 * 4096 <= read < count * size / 1000


@pytest.mark.parametrize(
    ("threshold", "digest"), [(4 << 30, "1b109fa5abc2e44a"), (0, "87a0f3384f365d9e")]
)
def test_the_signatures_digest_is_the_one_that_release_0_1_0_computes(
    tmp_path, monkeypatch, threshold, digest
):
    monkeypatch.setattr(fingerprints, "SAMPLE_FROM_BYTES", threshold)
    path = tmp_path / "weights"
    path.write_bytes(bytes(index % 251 for index in range(30_000)))
    tensors = {
        "a": lying_in(path, "BF16", (10_000,), start=0, size=20_000),
        "b": lying_in(path, "I8", (5001,), start=20_000, size=5001),
    }
    assert fingerprints.signature_digest(tensors) == digest
