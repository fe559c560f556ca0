"""Streams through two routers, two prefill and two decode workers while each of them fails."""

import contextlib
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.checkpoints import TOLERANCE
from tests.support.client import hits, random_prompt, router_status, wait_for
from tests.support.site import RedisServer, Site, frozen
from tests.support.two_routers import both_have_all_workers, busiest_router

pytestmark = pytest.mark.full

CLIENTS = 8


def make_requests(count, source):
    prefixes = [random_prompt(source.randint(1, 200), f"stem {index}") for index in range(12)]
    return [
        {
            "prompt": source.choice(prefixes) + random_prompt(source.randint(1, 120), index),
            "max_tokens": source.randint(1, 60),
            "temperature": source.choice([0, 1]),
            "seed": index,
        }
        for index in range(count)
    ]


class Chaos:
    """Causes one fault at a time, so that a spare always exists."""

    def __init__(self, site, redis, source, cache_folder):
        self._site = site
        self._redis = redis
        self._source = source
        # The tiers are so small that they evict. Prefill must pull what decode has on disk.
        self._tiers = {
            "prefill": {"SPLITSERVE_HOST_CACHE": "4MiB"},
            "decode": {
                "SPLITSERVE_DISK_CACHE": str(cache_folder),
                "SPLITSERVE_DISK_CACHE_SIZE": "4MiB",
            },
        }
        self._workers = {
            role: site.add_workers(role, role, env=tiers) for role, tiers in self._tiers.items()
        }

    def shuffled_faults(self):
        faults = [
            partial(self._kill_worker, "decode"),
            partial(self._kill_worker, "prefill"),
            self._kill_router,
            partial(self._freeze_worker, "decode"),
            partial(self._freeze_worker, "prefill"),
            self._stop_redis,
            self._empty_redis,
        ]
        return self._source.sample(faults, len(faults))

    def _kill_worker(self, role):
        workers = self._workers[role]
        index = self._source.randrange(len(workers))
        workers[index].kill()
        (workers[index],) = self._site.add_workers(role, env=self._tiers[role])

    def _freeze_worker(self, role):
        # The shorter freeze is within every time limit, and the longer is past them.
        with frozen(self._source.choice(self._workers[role]).process):
            time.sleep(self._source.choice([1, 6]))

    def _kill_router(self):
        router = busiest_router(self._site)
        router.kill()
        time.sleep(1)
        index = self._site.routers.index(router)
        self._site.routers[index] = self._site.start_router(index)

    def _stop_redis(self):
        self._redis.close()
        time.sleep(1)
        self._redis.start()

    def _empty_redis(self):
        self._redis.client.flushall()
        time.sleep(0.5)


def stream_under_faults(site, requests, faults, source):
    """Sends an equal share of the requests just before each fault."""
    streams = []
    with site.slow_steps(), ThreadPoolExecutor(CLIENTS) as clients:
        for turn, fault in enumerate(faults, 1):
            share = requests[len(streams) : turn * len(requests) // len(faults)]
            streams += [clients.submit(site.stream, **request) for request in share]
            time.sleep(source.uniform(0.1, 0.5))
            fault()
            wait_for(lambda: both_have_all_workers(site))
    return [stream.result() for stream in streams]


def check_counts_and_logs(site, replies, killed_routers):
    site.wait_until_clean()
    for address in site.router_addresses:
        counts = router_status(address)["requests"]
        assert counts.pop("received") == sum(counts.values())
        assert counts["running"] == 0
    assert "Traceback" not in site.output
    finished = Counter(re.findall(r"request=(\S+) outcome=finished", site.output))
    assert set(finished.values()) == {1}
    # A router can be killed between a request's last reply and its line in the log.
    assert len({reply["id"] for reply in replies} - set(finished)) <= killed_routers


def undisturbed_replies(folder, model, requests):
    with Site(folder, model) as site, ThreadPoolExecutor(CLIENTS) as clients:
        site.add_workers("decode")
        return list(clients.map(lambda request: site.complete(**request), requests))


@pytest.mark.parametrize(
    ("count", "rounds"), [(140, 1), pytest.param(1000, 4, marks=pytest.mark.slow)]
)
def test_no_request_is_lost_or_changed(checkpoints, tmp_path, count, rounds):
    source = random.Random(count)
    model = checkpoints["v3"]
    requests = make_requests(count, source)
    with (
        contextlib.closing(RedisServer()) as redis,
        Site(tmp_path, model, routers=2, router_flags=["--redis", redis.url]) as site,
    ):
        chaos = Chaos(site, redis, source, tmp_path / "cache")
        faults = [fault for _ in range(rounds) for fault in chaos.shuffled_faults()]
        replies = stream_under_faults(site, requests, faults, source)
        check_counts_and_logs(site, replies, killed_routers=rounds)
    # Each request got an answer of its own, and not one that was meant for another.
    assert len({reply["id"] for reply in replies}) == count

    expected = undisturbed_replies(tmp_path / "undisturbed", model, requests)
    near_ties = 0
    for request, reply, undisturbed in zip(requests, replies, expected, strict=True):
        # Among 600,000 choices of experts a few are ties, which some nudge breaks the same way.
        errors = (site.logprob_error(request["prompt"], reply, nudge=n) for n in range(12))
        assert any(error <= TOLERANCE for error in errors)
        assert reply["usage"]["prompt_tokens"] == len(request["prompt"])
        assert reply["usage"]["completion_tokens"] == request["max_tokens"]
        (choice,) = reply["choices"]
        (undisturbed_choice,) = undisturbed["choices"]
        if choice["token_ids"] == undisturbed_choice["token_ids"]:
            assert choice["text"] == undisturbed_choice["text"]
        else:
            near_ties += 1
    moved = [reply for reply in replies if reply["splitserve"]["failovers"]]
    print(f"{len(replies)} matched; {len(moved)} were moved; {near_ties} differ by a near tie")
    assert moved
    sources = sum((Counter(hits(reply)) for reply in replies), Counter())
    print(f"Hits by source: {dict(sources)}")
    assert sources["peer"]
    assert list((tmp_path / "cache").rglob("*.kv"))
    assert near_ties <= count // 100
