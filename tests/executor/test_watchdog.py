"""Two ranks' watchdogs, on threads of this process and with short ticks."""

import queue
import threading
from multiprocessing import Pipe

import pytest

from splitserve.executor import watchdog
from splitserve.executor.drain import SharedDrain
from splitserve.executor.watchdog import Activity, Watchdog
from splitserve.layout import Layout, RankCoords


class FakeRank:
    """Stands in for both a rank's `World` and its `Supervisor`."""

    def __init__(self, rank, link, step_timeout=0.05):
        self.coords = RankCoords(Layout(dp=2), rank)
        self.drain = SharedDrain(has_requests=True)
        self.outcomes = queue.Queue()
        self._link = link
        self.watchdog = Watchdog(self, "decode", step_timeout, self.drain, self)

    def gather(self, value):
        return ["first host", "second host"]

    def link(self, purpose, members):
        return {1 - self.coords.rank: self._link}

    def leave(self):
        self.abort("left")

    def abort(self, message):
        self.outcomes.put(message)
        # A real rank's process has ended by now.
        threading.Event().wait()


@pytest.fixture(autouse=True)
def short_ticks(monkeypatch):
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.005)


@pytest.fixture
def ranks():
    return [FakeRank(rank, link) for rank, link in enumerate(Pipe())]


def test_all_ranks_name_the_one_that_hangs_and_not_the_one_that_waits_for_it():
    waiting_link, hanging_link = Pipe()
    waiting = FakeRank(0, waiting_link, step_timeout=60)
    hanging = FakeRank(1, hanging_link)
    waiting.watchdog.watch_steps(lambda: Activity(7, "an all-reduce"))
    hanging.watchdog.watch_steps(lambda: Activity(3, None))
    message = hanging.outcomes.get(timeout=30)
    assert "rank 1 (second host) has hung" in message
    assert waiting.outcomes.get(timeout=30) == message


def test_a_rank_whose_link_closes_is_reported_dead():
    link, peer = Pipe()
    rank = FakeRank(0, link)
    peer.close()
    assert rank.outcomes.get(timeout=30) == "The decode worker stopped: rank 1 (second host) died."


def test_a_drain_reaches_every_rank_and_they_leave_only_when_all_are_idle(ranks):
    first, second = ranks
    first.drain.is_idle = True
    second.drain.request()
    with pytest.raises(queue.Empty):
        first.outcomes.get(timeout=0.2)
    second.drain.is_idle = True
    assert [rank.outcomes.get(timeout=30) for rank in ranks] == ["left", "left"]
    assert first.drain.is_requested
