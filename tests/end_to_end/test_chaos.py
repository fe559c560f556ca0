"""Streams through two routers, two prefill and two decode workers while each of them fails."""

import contextlib
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import TOLERANCE
from tests.support.cluster import random_prompt, wait_for
from tests.support.site import RedisServer, Site, frozen

CLIENTS = 8


def make_requests(count, source):
    stems = [random_prompt(source.randint(1, 200), f"stem {i}") for i in range(12)]
    return [
        (
            source.choice(stems) + random_prompt(source.randint(1, 120), i),
            {"max_tokens": source.randint(1, 60), "temperature": source.choice([0, 1]), "seed": i},
        )
        for i in range(count)
    ]


class Chaos:
    """One fault at a time, so that a spare always exists."""

    def __init__(self, site, redis, source):
        self.site, self.redis, self.source = site, redis, source
        roles = ["prefill", "prefill", "decode", "decode"]
        self.workers = list(zip(roles, site.add_workers(*roles), strict=True))
        self.faults = [
            lambda: self.kill("decode"),
            lambda: self.kill("prefill"),
            self.kill_router,
            lambda: self.freeze("decode"),
            lambda: self.freeze("prefill"),
            self.stop_redis,
            self.empty_redis,
        ]

    def pick(self, role):
        return self.source.choice([i for i, (r, _) in enumerate(self.workers) if r == role])

    def kill(self, role):
        index = self.pick(role)
        self.workers[index][1].process.kill()
        self.workers[index] = role, self.site.add_workers(role)[0]

    def freeze(self, role):
        with frozen(self.workers[self.pick(role)][1].process):
            time.sleep(self.source.choice([1, 6]))

    def kill_router(self):
        index = max((0, 1), key=lambda i: self.site.status_of(i)["requests"]["running"])
        self.site.routers[index].process.kill()
        time.sleep(1)
        self.site.routers[index] = self.site.router(index)

    def stop_redis(self):
        self.redis.close()
        time.sleep(1)
        self.redis.start()

    def empty_redis(self):
        self.redis.client.flushall()
        time.sleep(0.5)

    def is_whole(self):
        statuses = [self.site.status_of(index) for index in (0, 1)]
        return all([w["state"] for w in s["workers"]] == ["ready"] * 4 for s in statuses)


@pytest.mark.parametrize(
    ("count", "rounds"), [(140, 1), pytest.param(1000, 4, marks=pytest.mark.slow)]
)
def test_no_request_is_lost_or_changed(checkpoints, tmp_path, count, rounds):
    source, model = random.Random(count), checkpoints["v3"]
    requests = make_requests(count, source)
    with (
        contextlib.closing(RedisServer()) as redis,
        Site(tmp_path, model, 2, ["--redis", redis.url]) as site,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        chaos, streams = Chaos(site, redis, source), []
        faults = [fault for _ in range(rounds) for fault in source.sample(chaos.faults, 7)]
        with site.fault("slow-steps"):
            for turn, fault in enumerate(faults):
                share = requests[turn * count // len(faults) : (turn + 1) * count // len(faults)]
                streams += [
                    clients.submit(site.stream, prompt, **fields) for prompt, fields in share
                ]
                time.sleep(source.uniform(0.1, 0.5))
                fault()
                wait_for(chaos.is_whole)
        replies = [stream.result() for stream in streams]

        site.wait_until_clean()
        for index in (0, 1):
            counts = site.status_of(index)["requests"]
            assert counts.pop("received") == sum(counts.values()) and counts["running"] == 0
        logs = "".join(service.output for service in site.all_services)
        finished = Counter(re.findall(r"request=(\S+) outcome=finished", logs))
        assert set(finished.values()) == {1} and "Traceback" not in logs
        # A router can be killed between a request's last reply and its line in the log.
        assert len({reply["id"] for reply in replies} - set(finished)) <= rounds

    with Site(tmp_path / "alone", model) as alone, ThreadPoolExecutor(CLIENTS) as clients:
        alone.add_workers("decode")
        expected = list(clients.map(lambda r: alone.complete(r[0], **r[1]), requests))
    ties = 0
    for (prompt, fields), reply, undisturbed in zip(requests, replies, expected, strict=True):
        # Among 600,000 choices of experts, a few are ties.
        assert any(site.logprob_error(prompt, reply, nudge) <= TOLERANCE for nudge in range(12))
        assert reply["usage"]["completion_tokens"] == fields["max_tokens"]
        (ours,), (theirs,) = reply["choices"], undisturbed["choices"]
        ties += ours["token_ids"] != theirs["token_ids"]
        assert ours["token_ids"] != theirs["token_ids"] or ours["text"] == theirs["text"]
    moved = sum(reply["splitserve"]["failovers"] > 0 for reply in replies)
    print(f"{len(replies)} matched; {moved} were moved; {ties} differ by a near tie")
    assert len(replies) == count and moved > 0 and ties <= count // 100
