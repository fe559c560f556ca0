"""The file through which CPU ranks share their packed weights."""

import logging
import os
from dataclasses import replace

import pytest
import torch

from splitserve.kernels.cpu.weight_file import read_weights
from splitserve.kernels.formats.fp8_matrix import FP8, Fp8Matrix
from splitserve.kernels.formats.integer import INT4_FORMAT
from splitserve.kernels.formats.integer_matrix import quantise
from splitserve.kernels.runtime import SharedWeights
from splitserve.kernels.select import select_kernels

GENERATOR = torch.Generator().manual_seed(0)
PLAIN = torch.randn(70, 96, generator=GENERATOR)
MATRICES = [
    PLAIN,
    PLAIN.bfloat16(),
    quantise(PLAIN, INT4_FORMAT, torch.device("cpu")),
    Fp8Matrix.cut(
        PLAIN.repeat(1, 2).to(FP8), torch.tensor([[2.0, 3.0]]), range(70), range(90, 186)
    ),
]
INPUTS = torch.randn(3, 96, generator=GENERATOR)


@pytest.fixture
def shared(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("splitserve"), "propagate", True)
    return SharedWeights(tmp_path / "weights", 1 << 20, "a model", planned_bytes=60_000)


def start(shared):
    """Loads as a rank does. Returns the products, and how many matrices it had to read."""
    kernels = select_kernels("native", "float32", 1)
    unread = [iter([matrix]) for matrix in MATRICES]
    with kernels.runtime.loading_weights(shared):
        weights = [kernels.pack(matrices) for matrices in unread]
    products = torch.stack([kernels.linear(INPUTS, weight) for weight in weights])
    return products, sum(next(matrices, None) is None for matrices in unread)


def files_in(shared):
    return sorted(shared.folder.glob("*.splitserve-weights*"))


def test_a_second_start_reads_no_matrix_and_computes_the_same(shared):
    expected, _ = start(None)
    for reads in (len(MATRICES), 0):
        products, read = start(shared)
        assert torch.equal(products, expected)
        assert read == reads
    assert start(replace(shared, identity="another model"))[1] == len(MATRICES)


def flip(position):
    def damage(data):
        data[position] ^= 1

    return damage


def cut_to(length):
    def damage(data):
        del data[length:]

    return damage


@pytest.mark.parametrize(
    "damage", [*map(flip, (0, 14, 16, 21, 24, 40, 5000, -1)), *map(cut_to, (0, 31, -64))]
)
def test_a_damaged_file_or_another_version_is_made_again(shared, caplog, damage):
    expected, _ = start(shared)
    (path,) = files_in(shared)
    data = bytearray(path.read_bytes())
    damage(data)
    path.unlink()
    path.write_bytes(data)
    products, read = start(shared)
    assert torch.equal(products, expected)
    assert read == len(MATRICES)
    assert "is made again" in caplog.text
    assert len(read_weights(path)) == len(MATRICES)


def test_the_least_recently_used_files_make_room(shared):
    start(shared)
    (first,) = files_in(shared)
    shared = replace(shared, limit=2 * first.stat().st_size)
    start(replace(shared, identity="second"))
    (second,) = set(files_in(shared)) - {first}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    start(shared)
    start(replace(shared, identity="third"))
    assert len(files_in(shared)) == 2
    assert first.exists()
    assert not second.exists()


@pytest.mark.parametrize("trouble", ["Not a directory", "--weight-cache-size is", "No space left"])
def test_a_folder_that_cannot_hold_them_costs_only_a_warning(shared, caplog, monkeypatch, trouble):
    def fail(*_):
        raise OSError(28, trouble)

    if trouble == "Not a directory":
        shared.folder.touch()
    elif trouble == "No space left":
        monkeypatch.setattr(os, "posix_fallocate", fail)
    else:
        shared = replace(shared, limit=1000)
    assert torch.equal(start(shared)[0], start(None)[0])
    (record,) = set(caplog.messages)
    assert trouble in record
    assert not files_in(shared)
