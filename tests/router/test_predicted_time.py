"""Placement and forecasts by workers' reported costs."""

import contextlib
from collections import Counter

import pytest

from splitserve.config import LatencyTargets
from splitserve.engine.costs import StepCosts
from splitserve.engine.messages import costs_to_message
from splitserve.engine.sequence import Precedence
from splitserve.router.placement import Demand, Placer
from splitserve.router.store import Member, MemoryStore
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaLoad

COSTS = StepCosts(step=0.01, stream_row=0.002, prompt_token=0.001)


class Site:
    """A worker's id begins with p for prefill, or with d for decode."""

    def __init__(self, *worker_ids, is_auto=True):
        self.now = 0
        self.store = MemoryStore()
        self.placer = Placer(self.store, "cache-aware", LatencyTargets(), lambda: self.now)
        self.bookings = contextlib.ExitStack()
        for worker_id in worker_ids:
            info = ReplicaInfo(
                worker_id=worker_id,
                role=ROLE_PREFILL if worker_id.startswith("p") else ROLE_DECODE,
                block_size=16,
                max_model_len=100_000,
                leaves_handoff_to_router=is_auto,
            )
            self.store.join(Member(info, ReplicaLoad()))
            self.report(worker_id, COSTS)

    def report(self, worker_id, costs, **fields):
        member = self.store.members[worker_id, 0]
        blocks = BlockCounts(total=10_000, free=10_000)
        load = ReplicaLoad(kv_blocks=blocks, costs=costs_to_message(costs), **fields)
        load.counters.computed_tokens = member.load.counters.computed_tokens + 1
        self.store.report(member, load, [], [])

    def place(self, length, **precedence):
        return self.placer.place(Demand((), length, 10, Precedence(**precedence)))

    def book(self, length, **precedence):
        return self.bookings.enter_context(self.place(length, **precedence))

    def forecast(self, length, **precedence):
        return self.placer.forecast(self.place(length, **precedence))

    def decode_shares(self):
        return Counter(self.place(100).decode.id.worker for _ in range(20))


def test_a_prompt_is_handed_off_unless_it_is_tiny_or_prefill_is_far_behind():
    site = Site("p", "d")
    assert site.place(10).prefill is None
    assert site.place(500).prefill
    assert site.book(20_000, priority=-1).prefill
    assert site.place(500).prefill is None
    # This one would overtake the long prompt there.
    assert site.place(500, priority=-2).prefill


def site_with_streams(count):
    site = Site("p", "d")
    for _ in range(count):
        site.book(100).prompt_done()
    return site


def test_a_prompt_stays_if_the_streams_take_it_along_in_two_steps():
    # A step of these streams takes 30 ms, and has room for 32 tokens of prompts.
    site = site_with_streams(10)
    assert site.place(60).prefill is None
    assert site.place(70).prefill


def test_the_rest_of_a_burst_is_handed_off_once_decode_has_an_efficient_step_of_it():
    site = site_with_streams(10)
    is_kept = [site.book(32).prefill is None for _ in range(5)]
    assert is_kept == [True, True, True, False, False]


def test_where_workers_share_cores_only_the_first_of_a_burst_is_handed_off():
    site = Site("p", "d")
    site.store.members["d", 0].info.step_settings.shares_cores = True
    assert site.book(20).prefill
    assert not any(site.book(20).prefill for _ in range(12))
    assert site.place(500).prefill


def test_a_brief_prompt_that_needs_more_steps_is_kept_only_while_prefill_is_busy():
    site = site_with_streams(10)
    site.book(2000)
    assert site.place(70).prefill is None
    assert site.place(500).prefill


def test_a_prompt_goes_to_an_idle_decode_worker_rather_than_wait_for_a_long_step():
    site = Site("p", "d")
    for _ in range(3):
        site.book(2000)
    site.report("p", COSTS, step_seconds_left=0.3)
    assert site.place(150).prefill is None
    site.report("p", COSTS, step_seconds_left=2)
    assert site.forecast(5000, priority=-1).wait == 2


@pytest.mark.parametrize("shares_cores", [False, True])
def test_decode_helps_with_a_queue_of_long_prompts_only_if_it_has_its_own_cores(shares_cores):
    site = Site("p", "d")
    # A worker that has borrowed cores for its latest steps reports half of the other's costs.
    site.report("d", COSTS.scaled(0.5))
    for member in site.store.members.values():
        member.info.step_settings.shares_cores = shares_cores
    is_handed_off = [site.book(2000).prefill is not None for _ in range(3)]
    assert all(is_handed_off) == shares_cores


def test_a_worker_with_a_number_of_local_tokens_decides_by_itself():
    assert Site("p", "d", is_auto=False).place(10).prefill


def test_a_slow_worker_gets_no_work_from_a_lone_client_until_its_report_is_stale():
    site = Site("d1", "d2")
    site.report("d1", COSTS.scaled(1.5))
    assert site.decode_shares() == {"d1": 10, "d2": 10}
    site.report("d1", COSTS.scaled(10))
    assert site.decode_shares() == {"d2": 20}
    site.now = 30
    assert site.decode_shares() == {"d1": 10, "d2": 10}


def test_with_no_prefill_worker_a_guess_at_the_price_of_streams_makes_no_worker_slow():
    site = Site("d1", "d2")
    site.report("d1", COSTS._replace(stream_row=100 * COSTS.stream_row))
    assert site.decode_shares() == {"d1": 10, "d2": 10}


def test_under_load_a_slow_prefill_worker_gets_work_in_proportion_to_its_speed():
    site = Site("p1", "p2", "d", is_auto=False)
    site.report("p1", COSTS.scaled(4))
    counts = Counter(site.book(500).prefill.id.worker for _ in range(100))
    assert counts["p1"] == pytest.approx(20, abs=3)


def test_a_forecast_follows_the_workers_order():
    site = Site("p", "d", is_auto=False)
    assert site.forecast(2000).wait == 0
    for _ in range(3):
        site.book(2000)
    queued = 3 * COSTS.prompt_seconds(0, 2000)
    assert site.forecast(2000).wait == pytest.approx(queued)
    assert site.forecast(100, priority=1).wait == pytest.approx(queued)
    assert site.forecast(2000, tenant="other").wait == pytest.approx(queued / 3)
    assert site.forecast(100).wait < 0.1
    assert site.forecast(2000, priority=-1).wait == 0


def test_the_time_to_retry_is_when_enough_of_the_queue_will_have_gone():
    site = Site("p", "d", is_auto=False)
    # With no queue, even a prompt that is too long for the target is served.
    assert site.forecast(20_000).seconds_until_it_fits(3) == 0
    for _ in range(3):
        site.book(2000)
    forecast = site.forecast(2000)
    assert forecast.seconds_until_it_fits(3) == pytest.approx(forecast.first_token - 3)
    assert forecast.seconds_until_it_fits(10) == 0
