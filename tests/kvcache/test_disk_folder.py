"""A cache folder's size limit and order of eviction, with several processes and with kills."""

import contextlib
import multiprocessing
import random
import time
from itertools import count

import numpy as np
import pytest

from splitserve.kvcache.blocks import BlockHashes
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.tiers import block_file
from splitserve.kvcache.tiers.disk_folder import DiskFolder
from splitserve.kvcache.tiers.file_map import FileMap
from splitserve.kvcache.tiers.tier import Run
from tests.support.client import wait_for

MODEL = "model"
BLOCK_BYTES = 16 << 10
LIMIT = 1 << 20


def run_of(conversation, first, end):
    return Run(FULL, first, BlockHashes(1, str(conversation)).of(range(end))[first:])


def blocks_of(run):
    return np.stack([np.resize(np.frombuffer(each, np.uint8), BLOCK_BYTES) for each in run.hashes])


def write(folder, run, used=()):
    header = block_file.Header(run, BLOCK_BYTES, [0] * len(run.hashes))
    return folder.write(header, blocks_of(run), [block_file.name_of(MODEL, each) for each in used])


def bytes_in(directory):
    total = 0
    for path in directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def whole_runs(directory, limit=LIMIT):
    """What a worker that starts now finds, after a check of every byte of it."""
    folder = DiskFolder(directory, MODEL, limit)
    folder.check()
    files = folder.take_changes()
    assert {folder.root / name for name in files} == set(directory.rglob("*.kv"))
    for name, run in files.items():
        stored = block_file.read_blocks(folder.root, name, run, BLOCK_BYTES)
        assert np.array_equal(stored.rows, blocks_of(run))
    return list(files.values())


def keep_writing(directory, seed, written):
    folder = DiskFolder(directory, MODEL, LIMIT)
    for number in count():
        write(folder, run_of((seed, number), 0, 4))
        written.value += 1


def test_a_prefix_outlives_its_tail_and_nothing_evicts_what_was_just_used(tmp_path):
    folder = DiskFolder(tmp_path, MODEL, LIMIT)
    chain = [run_of("old", first, first + 8) for first in range(0, 56, 8)]
    for index, run in enumerate(chain):
        assert write(folder, run, used=chain[:index])
    assert not write(folder, run_of("old", 56, 64), used=chain)
    for index in range(3):
        assert write(folder, run_of(index, 0, 8))
    assert sorted(run.first for run in whole_runs(tmp_path) if run in chain) == [0, 8, 16, 24]


def test_the_limit_holds_across_restarts_and_a_lower_one_is_met_at_the_start(tmp_path):
    for life in range(5):
        folder = DiskFolder(tmp_path, MODEL, LIMIT)
        for number in range(6):
            assert write(folder, run_of((life, number), 0, 4))
            assert bytes_in(tmp_path) <= LIMIT
    assert bytes_in(tmp_path) > 0.85 * LIMIT
    assert run_of((4, 5), 0, 4) in whole_runs(tmp_path, LIMIT // 4)
    assert bytes_in(tmp_path) <= LIMIT // 4


def test_the_limit_covers_every_models_files(tmp_path):
    for model in ("earlier", MODEL):
        folder = DiskFolder(tmp_path, model, LIMIT)
        for number in range(20):
            write(folder, run_of(number, 0, 4))
    assert not list(folder.root.glob("earlier/*"))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_processes_that_are_killed_while_they_write_leave_whole_files_within_the_limit(
    tmp_path, seed
):
    source = random.Random(seed)
    context = multiprocessing.get_context("spawn")
    written = context.RawValue("i", 0)
    writers = [
        context.Process(target=keep_writing, args=[tmp_path, index, written], daemon=True)
        for index in range(3)
    ]
    for writer in writers:
        writer.start()
    try:
        wait_for(lambda: written.value > 100)
        for writer in writers:
            time.sleep(source.uniform(0.05, 0.3))
            writer.kill()
            writer.join()
            assert writer.exitcode == -9
    finally:
        for writer in writers:
            writer.kill()
    # Each kill may leave one file that is not counted until a worker next starts.
    assert bytes_in(tmp_path) <= LIMIT + len(writers) * 5 * BLOCK_BYTES
    assert len(whole_runs(tmp_path)) >= 10
    assert bytes_in(tmp_path) <= LIMIT


@pytest.mark.parametrize("seed", range(5))
def test_every_workers_map_follows_the_files_however_far_behind_it_falls(
    tmp_path, seed, monkeypatch
):
    monkeypatch.setattr("splitserve.kvcache.tiers.disk_index._LOGGED_CHANGES", 8)
    source = random.Random(seed)
    workers = [(DiskFolder(tmp_path, MODEL, LIMIT), FileMap()) for _ in range(3)]
    every_hash = [block_hash for each in range(8) for block_hash in run_of(each, 0, 16).hashes]
    for _ in range(150):
        folder, files = source.choice(workers)
        action = source.random()
        if action < 0.7:
            first = source.randrange(12)
            write(folder, run_of(source.randrange(8), first, first + source.randint(1, 4)))
        elif action < 0.73:
            folder.clear()
        elif action < 0.76:
            (folder.root / "index.sqlite").unlink(missing_ok=True)
        else:
            files.update(folder.take_changes())
            names = [path.relative_to(folder.root).as_posix() for path in tmp_path.rglob("*.kv")]
            runs = [block_file.read_header(folder.root, name).run for name in names]
            on_disk = {block_hash for run in runs for block_hash in run.hashes}
            assert {each for each in every_hash if files.holds(FULL, each)} == on_disk
        assert bytes_in(tmp_path) <= LIMIT


def test_no_flipped_bit_of_a_header_goes_unnoticed(tmp_path):
    folder = DiskFolder(tmp_path, MODEL, LIMIT)
    run = run_of("flipped", 3, 5)
    write(folder, run)
    name = block_file.name_of(MODEL, run)
    good = (folder.root / name).read_bytes()
    for offset in range(len(good) - 2 * BLOCK_BYTES):
        bad = bytearray(good)
        bad[offset] ^= 1 << offset % 8
        (folder.root / name).write_bytes(bad)
        with pytest.raises(block_file.BadFileError):
            block_file.read_blocks(folder.root, name, run, BLOCK_BYTES)
