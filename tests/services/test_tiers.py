"""The host and disk tiers behind real services, and all that can go wrong with a cache folder."""

import contextlib
import errno
import os
import shutil
import sqlite3
import stat
import threading
from dataclasses import replace

import pytest

from splitserve.config import TierConfig
from splitserve.kvcache.tiers import disk, disk_folder
from tests.support.client import cached_tokens, hits, random_prompt, token_ids, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness, model

POOL_TOKENS = 320
PROMPT = random_prompt(200, "tiers")
CACHEABLE = 192
HOST = TierConfig(host_cache=1 << 20)


@contextlib.contextmanager
def serving(tiers, **options):
    with Harness(kv_cache_tokens=POOL_TOKENS, **options) as harness:
        yield harness, harness.add_worker("decode", tiers=tiers)
        harness.wait_until_clean()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def on_disk(folder):
    return TierConfig(disk_cache=folder)


@pytest.fixture
def stored_file(folder, on_disk):
    """The one file in which an earlier worker has left the prompt."""
    with serving(on_disk) as (harness, _):
        save(harness, PROMPT)
    (path,) = folder.rglob("*.kv")
    return path


def save(harness, prompt, **fields):
    before = harness.counter("decode", "saved_blocks")
    harness.matches(prompt, **fields)
    wait_for(lambda: harness.counter("decode", "saved_blocks") >= before + len(prompt) // 16)


def evict_everything(harness):
    harness.complete(random_prompt(POOL_TOKENS - 1, "evicting"), max_tokens=1)


def cache_lines(worker):
    return [line for line in worker.output.splitlines() if " cache" in line]


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 2
    path.write_bytes(data)


def test_the_fastest_tier_that_has_a_block_supplies_it(on_disk):
    # The host tier has room for the evicting prompt and for four blocks more.
    with serving(replace(on_disk, host_cache=23 * 128)) as (harness, _):
        harness.matches(PROMPT)
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 2 * 12)
        assert hits(harness.matches(PROMPT)) == {"memory": CACHEABLE}
        evict_everything(harness)
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 2 * (12 + 19))
        assert hits(harness.matches(PROMPT)) == {"host": 64, "disk": 128}
        totals = harness.status()["prefix_cache"]["hits"]
        assert totals == {"memory": CACHEABLE, "host": 64, "disk": 128, "peer": 0}


def test_a_damaged_block_in_the_host_tier_is_a_miss_once():
    with serving(HOST) as (harness, decode):
        save(harness, PROMPT)
        evict_everything(harness)
        decode.executor.host_memory[5 * 128] ^= 1
        assert hits(harness.matches(PROMPT)) == {"host": 5 * 16}
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 12 + 19 + 1)
        evict_everything(harness)
        assert hits(harness.matches(PROMPT)) == {"host": CACHEABLE}
        assert len(cache_lines(decode)) == 1


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_save_that_lags_delays_no_request_and_stores_no_reused_block(on_disk, tier):
    with serving(HOST if tier == "host" else on_disk) as (harness, decode):
        with decode.holding_saves():
            harness.matches(PROMPT)
            evict_everything(harness)
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 19)
        assert harness.counter("decode", "unsaved_blocks") == 12
        assert cached_tokens(harness.matches(PROMPT)) == 0


def test_a_client_that_leaves_during_a_load_keeps_its_blocks_from_others_until_it_lands():
    with serving(HOST) as (harness, decode):
        save(harness, PROMPT)
        evict_everything(harness)
        with decode.holding_reads():
            with harness.open_request(prompt=PROMPT):
                wait_for(lambda: decode.executor.reads_in_flight)
            wait_for(lambda: harness.workers("decode")[0]["kv_blocks"]["quarantined"] == 12)


def test_a_new_worker_is_useful_at_once_and_needs_no_handoff(on_disk, stored_file):
    with Harness() as harness:
        harness.add_workers("prefill", "decode", tiers=on_disk)
        reply = harness.matches(PROMPT)
        assert (hits(reply), reply["splitserve"]["prefill_worker"]) == ({"disk": CACHEABLE}, None)
        assert cached_tokens(harness.matches(PROMPT, cache_salt="other")) == 0


def test_workers_that_share_a_folder_read_what_the_other_writes(on_disk):
    with serving(on_disk) as (harness, first):
        second = harness.add_worker("decode", tiers=on_disk)
        reply = harness.matches(PROMPT)
        writer = first if reply["splitserve"]["decode_worker"] == first.id else second
        writer.terminate()
        wait_for(lambda: not writer.is_running)
        assert hits(harness.matches(PROMPT)) == {"disk": CACHEABLE}


@pytest.mark.parametrize("stop", ["terminate", "interrupt"])
def test_a_clean_stop_writes_what_is_unwritten(on_disk, stop):
    with serving(on_disk) as (harness, decode):
        with decode.holding_saves():
            history = PROMPT + token_ids(harness.complete(PROMPT, max_tokens=50))
            getattr(decode, stop)()
            assert not threading.Event().wait(1) and decode.is_running
        wait_for(lambda: not decode.is_running)
        decode.start()
        harness.wait_until_ready(decode)
        assert hits(harness.matches(history)) == {"disk": 240}


def test_a_reset_empties_every_tier_and_spares_running_requests(folder, on_disk):
    with Harness() as harness:
        harness.add_workers("prefill", "decode", tiers=replace(on_disk, host_cache=1 << 20))
        save(harness, PROMPT)

        def reset(event_count):
            if event_count == 5:
                assert harness.http.post("/reset_prefix_cache").json() == {"success": True}
                assert not list(folder.rglob("*.kv"))

        with harness.slow_steps():
            harness.check_logprobs(PROMPT, harness.stream(PROMPT, reset, max_tokens=100))
        assert cached_tokens(harness.matches(PROMPT)) == 0
        assert cached_tokens(harness.matches(PROMPT)) == CACHEABLE
        assert "disk cache" not in harness.output


def test_a_reset_names_the_worker_that_did_not_do_it(on_disk, stored_file, monkeypatch):
    with Harness() as harness:
        assert harness.http.post("/reset_prefix_cache").status_code == 503
        decode = harness.add_worker("decode", tiers=on_disk)
        make_read_only(monkeypatch)
        response = harness.http.post("/reset_prefix_cache")
    assert response.status_code == 503
    assert decode.id in response.text
    assert "cannot be emptied" in response.text


def test_the_files_are_private_and_others_are_left_alone(folder, on_disk, stored_file):
    root = stored_file.parents[1]
    for path in (root, *root.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    theirs = [folder / "a.kv", root / "notes.txt", stored_file.with_name("mine.kv")]
    theirs.append(folder / "photos" / stored_file.name)
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    with serving(replace(on_disk, disk_cache_size=1)) as (harness, _):
        assert cached_tokens(harness.matches(PROMPT)) == 0
        assert harness.http.post("/reset_prefix_cache").is_success
    assert not stored_file.exists()
    assert [path.read_text() for path in theirs] == ["keep"] * len(theirs)


DAMAGE = {
    "a bit of a block": (lambda path: flip_a_bit(path, -200), "checksum does not match", 160),
    "a bit of a hash": (lambda path: flip_a_bit(path, 30), "damaged header", 0),
    "a bit of its count": (lambda path: flip_a_bit(path, 23), "not as long as", 0),
    "a newer format": (lambda path: flip_a_bit(path, 4), "has format 3", 0),
    "truncated": (lambda path: os.truncate(path, 1000), "not as long as", 0),
    "emptied": (lambda path: os.truncate(path, 0), "is no block file", 0),
    "deleted": (os.unlink, "No such file", 0),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_costs_one_miss_and_one_line(on_disk, stored_file, kind):
    damage, reason, still_good = DAMAGE[kind]
    with serving(on_disk) as (harness, decode):
        damage(stored_file)
        assert cached_tokens(harness.matches(PROMPT)) == still_good
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 12)
        evict_everything(harness)
        assert hits(harness.matches(PROMPT)) == {"disk": CACHEABLE}
    (line,) = cache_lines(decode)
    assert reason in line


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_file_that_was_damaged_before_the_start_is_only_a_miss(on_disk, stored_file, kind):
    damage, _, still_good = DAMAGE[kind]
    damage(stored_file)
    with serving(on_disk) as (harness, decode):
        assert cached_tokens(harness.matches(PROMPT)) == still_good
    assert len(cache_lines(decode)) <= 1


@pytest.mark.parametrize(
    "content", [None, b"", b"not a database" * 1000], ids=["gone", "empty", "junk"]
)
def test_a_lost_index_is_rebuilt_from_the_files(on_disk, stored_file, content):
    index = stored_file.parents[1] / "index.sqlite"
    index.unlink()
    if content is not None:
        index.write_bytes(content)
    with serving(on_disk) as (harness, decode):
        assert hits(harness.matches(PROMPT)) == {"disk": CACHEABLE}
    assert len(cache_lines(decode)) <= 1


def test_a_folder_that_is_deleted_under_a_worker_is_made_again(folder, on_disk, stored_file):
    with serving(on_disk) as (harness, _):
        folder.rename(folder.with_name("deleted"))
        save(harness, PROMPT)
        evict_everything(harness)
        assert hits(harness.matches(PROMPT)) == {"disk": CACHEABLE}


def test_other_weights_read_nothing_even_of_files_that_are_copied_to_them(on_disk, stored_file):
    weights = model.Weights(seed=1, fingerprint="fp_other")
    with Harness() as harness:
        decode = harness.add_worker("decode", weights=weights, tiers=on_disk)
        (theirs,) = set(stored_file.parents[1].glob("*/")) - {stored_file.parent}
        shutil.copy(stored_file, theirs)
        decode.start()
        harness.wait_until_ready(decode)
        reply = harness.complete(PROMPT)
        assert cached_tokens(reply) == 0
        assert harness.logprob_error(PROMPT, reply, weights=weights) <= harness.tolerance
    assert stored_file.exists()


def test_a_newer_releases_folder_or_index_is_left_as_it_is(folder, on_disk, stored_file):
    newer = shutil.copytree(stored_file.parents[1], folder / "splitserve-kv-v2")
    with serving(on_disk) as (harness, decode):
        assert harness.http.post("/reset_prefix_cache").is_success
    assert len(list(newer.rglob("*.kv"))) == 1
    (line,) = cache_lines(decode)
    assert "splitserve-kv-v2" in line

    with contextlib.closing(sqlite3.connect(newer / "index.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 2")
    shutil.rmtree(stored_file.parents[1])
    root = newer.rename(stored_file.parents[1])
    before = {path: path.read_bytes() for path in root.rglob("*.*")}
    with serving(on_disk) as (harness, decode):
        assert cached_tokens(harness.matches(PROMPT)) == 0
        wait_for(lambda: harness.counter("decode", "unsaved_blocks"))
    assert {path: path.read_bytes() for path in root.rglob("*.*")} == before
    (line,) = cache_lines(decode)
    assert "has format 2" in line


def make_read_only(monkeypatch):
    """Permissions would not stop root, and a test cannot count on being allowed to mount."""
    connect = sqlite3.connect

    def connect_read_only(path, *arguments, **options):
        return connect(f"file:{path}?mode=ro", *arguments, uri=True, **options)

    def refuse(path, flags):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(sqlite3, "connect", connect_read_only)
    monkeypatch.setattr(disk_folder, "_open_privately", refuse)


def make_full(monkeypatch):
    monkeypatch.setattr(
        disk_folder, "_open_privately", lambda *_: os.open("/dev/full", os.O_WRONLY)
    )


@pytest.mark.parametrize("spoil", [make_full, make_read_only])
def test_a_disk_that_takes_no_writes_still_gives_what_it_has(on_disk, stored_file, spoil):
    with pytest.MonkeyPatch.context() as monkeypatch:
        spoil(monkeypatch)
        with serving(on_disk) as (harness, decode):
            for turn in range(3):
                harness.matches(random_prompt(300, turn))
            wait_for(lambda: harness.counter("decode", "unsaved_blocks") == 3 * 19)
            assert hits(harness.matches(PROMPT)) == {"disk": CACHEABLE}
            monkeypatch.undo()
            save(harness, random_prompt(100, "once there is room"))
    assert len(cache_lines(decode)) == 1


def test_a_folder_that_cannot_be_made_costs_one_line(tmp_path):
    (tmp_path / "file").touch()
    with serving(TierConfig(disk_cache=tmp_path / "file" / "cache")) as (harness, decode):
        harness.matches(PROMPT)
        wait_for(lambda: harness.counter("decode", "unsaved_blocks"))
    (line,) = cache_lines(decode)
    assert "Not a directory" in line


def test_a_disk_that_hangs_costs_a_miss(on_disk, stored_file, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(disk, "read_blocks", lambda *_: is_over.wait(30))
    with serving(on_disk, timeouts=replace(SHORT_TIMEOUTS, disk_read=0.2)) as (harness, decode):
        assert cached_tokens(harness.matches(PROMPT)) == 0
    is_over.set()
    assert len(cache_lines(decode)) == 1
