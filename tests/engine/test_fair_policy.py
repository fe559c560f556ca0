"""The default policy's order, its steps' lengths and its bounds on waiting, in simulated time."""

import random
from collections import Counter
from itertools import count

import pytest

from splitserve.config import EngineConfig, LatencyTargets
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.fair_policy import STEPS_OF_CREDIT, default_policy
from splitserve.engine.sampling_params import SampledToken, SamplingParams
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import FillOffer, Precedence, Sequence, State
from splitserve.engine.step import work_of
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.manager import CacheManager

COSTS = StepCosts(step=0.01, stream_row=0.002, prompt_token=0.001, prompt_pair=2e-7)
STEP_SECONDS = COSTS.efficient_step_seconds
BLOCK = 16
LONG = 2000
MEDIUM = 500
SHORT = 150


class Worker:
    """Steps a scheduler, and notes when each sequence was lent or sampled its first token."""

    def __init__(self, cache_tokens=100_000, max_num_seqs=256, overlaps=False, **targets):
        config = EngineConfig(block_size=BLOCK, max_num_seqs=max_num_seqs)
        traits = ExecutorTraits(supports_overlap=overlaps)
        self.cache = CacheManager(BLOCK, BlockPool(cache_tokens // BLOCK))
        policy = default_policy(config, LatencyTargets(**targets), traits)
        self.scheduler = Scheduler(config, self.cache, policy, traits)
        self.scheduler.cost_model.costs = COSTS
        self.now = 0
        self.arrived_at = {}
        self.served_at = {}
        self.step_seconds = []
        self.prompt_tokens = Counter()
        self._first_tokens = count(1)
        self._in_flight = []

    def add(self, length, answer=None, prefix=(), is_handed_off=False, **precedence):
        """Without an answer, the prompt is one that is lent."""
        tokens = [*prefix, *[next(self._first_tokens)] * length]
        sampling = SamplingParams(answer) if answer else None
        sequence = Sequence(tokens, self.cache.new_hashes(""), sampling, len(tokens))
        sequence.precedence = Precedence(**precedence)
        if is_handed_off:
            sequence.fill_offers = [FillOffer(len(tokens) - 1)]
        self.scheduler.add(sequence)
        self.arrived_at[sequence] = self.now
        return sequence

    def step(self):
        while self.scheduler.can_schedule(len(self._in_flight)):
            step = self.scheduler.schedule()
            if step is None:
                break
            self._in_flight.append(step)
        if self._in_flight:
            self._finish(self._in_flight.pop(0))

    def _finish(self, step):
        self.step_seconds.append(COSTS.seconds(work_of(step.chunks)))
        self.now += self.step_seconds[-1]
        self.scheduler.update(step, [SampledToken(0)] * step.sample_count)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            self.prompt_tokens[sequence.precedence.tenant] += len(chunk.tokens)
            if sequence.output or sequence.state is State.PINNED:
                self.served_at.setdefault(sequence, self.now)
            if sequence.state is State.PINNED:
                self.scheduler.remove(sequence)

    def steps(self, number):
        for _ in range(number):
            self.step()

    def serve(self, sequence, before_each_step=lambda: None):
        """Returns the sequence's time to first token."""
        for _ in range(5000):
            if sequence in self.served_at:
                return self.served_at[sequence] - self.arrived_at[sequence]
            before_each_step()
            self.step()
        pytest.fail("the sequence starves")

    def unserved(self, **precedence):
        return sum(
            1
            for sequence in self.arrived_at
            if sequence not in self.served_at and sequence.precedence == Precedence(**precedence)
        )


def seconds_alone(length):
    worker = Worker()
    return worker.serve(worker.add(length))


@pytest.mark.parametrize("answer", [None, 1], ids=["prefill", "no prefill"])
@pytest.mark.parametrize("cache_tokens", [100_000, 2 * LONG + 32, LONG + 32])
@pytest.mark.parametrize("head_start", [1, 4, 6])
def test_a_short_prompt_overtakes_three_long_ones_that_may_fill_the_pool(
    answer, cache_tokens, head_start
):
    worker = Worker(cache_tokens)
    long_ones = [worker.add(LONG, answer) for _ in range(3)]
    worker.steps(head_start)
    assert worker.serve(worker.add(SHORT, answer)) < 1.1 * seconds_alone(SHORT)
    for sequence in long_ones:
        worker.serve(sequence)


def test_a_lent_prompt_that_gives_way_loses_no_work():
    worker = Worker(LONG)
    long_one = worker.add(LONG)
    for _ in range(5):
        worker.steps(2)
        worker.serve(worker.add(SHORT))
    worker.serve(long_one)
    assert worker.scheduler.stats().computed_tokens == LONG + 5 * SHORT


@pytest.mark.parametrize(
    ("cache_tokens", "prompts_computed"), [(100_000, 1), (2 * LONG + 32, 1), (LONG + 32, 2)]
)
def test_an_urgent_long_prompt_overtakes_three_long_ones(cache_tokens, prompts_computed):
    """A lent prompt keeps its written blocks, so a pool for only one must first end that one."""
    worker = Worker(cache_tokens)
    for _ in range(3):
        worker.add(LONG)
    worker.steps(3)
    seconds = worker.serve(worker.add(LONG, priority=-1))
    assert seconds < prompts_computed * COSTS.prompt_seconds(0, LONG) + STEP_SECONDS


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_urgent_request_takes_the_place_of_the_least_urgent_stream(overlaps):
    worker = Worker(max_num_seqs=2, overlaps=overlaps)
    idle = worker.add(20, answer=500, priority=5)
    usual = worker.add(20, answer=500)
    worker.steps(5)
    waiting = worker.add(20, answer=500, priority=5)
    assert worker.serve(worker.add(20, answer=50, priority=-1)) < STEP_SECONDS
    assert (idle.state, usual.state, waiting.state) == (State.WAITING, State.RUNNING, State.WAITING)
    worker.steps(1200)
    assert [len(sequence.output) for sequence in (idle, usual, waiting)] == [500] * 3


def test_long_hand_offs_that_fill_a_decode_pool_give_way_and_are_offered_again():
    worker = Worker(2 * LONG + 48)
    older, younger = (worker.add(LONG, answer=5, is_handed_off=True) for _ in range(2))
    worker.step()
    short = worker.add(SHORT, answer=5, is_handed_off=True)
    worker.step()
    assert (older.must_yield, younger.must_yield) == (False, True)
    worker.scheduler.end_fill(younger, 0)
    worker.step()
    assert (short.state, younger.state) == (State.RECEIVING, State.WAITING)
    worker.scheduler.remove(short)
    worker.step()
    assert younger.state is State.RECEIVING


def test_a_short_prompt_does_not_wait_for_the_turn_of_a_long_one_that_shares_its_prefix():
    worker = Worker()
    prefix = [0] * 320
    long_one = worker.add(2 * LONG, prefix=prefix)
    worker.step()
    worker.add(2 * LONG)
    worker.add(LONG)
    short = worker.add(20, prefix=prefix)
    assert worker.serve(short) < 4 * STEP_SECONDS
    assert short.cached_tokens == 320
    assert long_one.computed >= 320


def test_a_short_hand_off_does_not_wait_for_a_long_one_that_shares_its_prefix():
    worker = Worker()
    worker.add(LONG, answer=1, prefix=[0] * 64, is_handed_off=True)
    worker.step()
    short = worker.add(20, answer=1, prefix=[0] * 64, is_handed_off=True)
    worker.step()
    assert short.state is State.RECEIVING


@pytest.mark.parametrize("seed", range(30))
def test_no_prompt_starves_under_an_endless_stream_of_shorter_ones(seed):
    source = random.Random(seed)
    answer = source.choice([None, 1])
    worker = Worker(source.choice([100_000, 2 * LONG, LONG + 32]), source.choice([2, 256]))
    lengths = [source.randint(400, LONG) for _ in range(source.randint(1, 4))]
    long_ones = [worker.add(length, answer) for length in lengths]
    depth = source.randint(1, 12)

    def keep_short_ones_coming():
        while worker.unserved() < len(long_ones) + depth:
            worker.add(source.randint(1, 190), answer)

    found = 0
    for length, sequence in zip(lengths, long_ones, strict=True):
        found += COSTS.prompt_seconds(0, length)
        # Each that is displaced whole may have to be computed once more.
        repeats = 1 if answer is None else 2
        bound = 2 * repeats * found + (STEPS_OF_CREDIT + 4) * STEP_SECONDS
        assert worker.serve(sequence, keep_short_ones_coming) <= 1.1 * bound


@pytest.mark.parametrize("seed", range(20))
def test_no_tenant_starves_under_the_flood_of_another(seed):
    source = random.Random(seed)
    weight = source.choice([0.25, 1, 4])
    answer = source.choice([None, 1, 20])
    worker = Worker(max_num_seqs=source.choice([4, 256]))

    def flood():
        while worker.unserved(tenant="flood") < 40:
            worker.add(source.randint(10, 200), answer, tenant="flood")

    # The flood's head start earns the other tenant nothing, and costs it nothing.
    for _ in range(source.randint(1, 100)):
        flood()
        worker.step()
    length = source.randint(10, LONG)
    seconds = worker.serve(worker.add(length, answer, tenant="quiet", weight=weight), flood)
    # Beside streams, prompts get half of each step, and a newcomer may wait for one to end.
    has_streams = answer == 20
    own_seconds = COSTS.prompt_seconds(0, length) * (4 if has_streams else 1)
    assert seconds <= 1.2 * own_seconds * (1 + weight) / weight + (1 if has_streams else 0.4)


@pytest.mark.parametrize("weight", [1, 3, 9])
def test_busy_tenants_share_the_compute_by_their_weights(weight):
    worker = Worker()
    for _ in range(400):
        for tenant in ({"tenant": "a", "weight": weight}, {"tenant": "b"}):
            while worker.unserved(**tenant) < 5:
                worker.add(300, **tenant)
        worker.step()
    assert worker.prompt_tokens["a"] / worker.prompt_tokens["b"] == pytest.approx(weight, rel=0.1)


def test_a_full_cache_preempts_the_tenant_that_holds_the_most():
    worker = Worker(cache_tokens=20 * BLOCK)
    greedy = [worker.add(60, answer=100, tenant="greedy") for _ in range(3)]
    worker.steps(2)
    modest = worker.add(20, answer=100, tenant="modest")
    for _ in range(100):
        if not worker.scheduler.stats().preemptions:
            worker.step()
    assert (greedy[-1].state, modest.state) == (State.WAITING, State.RUNNING)


@pytest.mark.parametrize(("target_ms", "least", "most"), [(None, 0.05, 0.055), (200, 0.15, 0.2)])
def test_prompts_get_what_streams_leave_of_the_time_between_tokens(target_ms, least, most):
    worker = Worker(target_itl_ms=target_ms)
    for _ in range(8):
        worker.add(4, answer=1000)
    worker.steps(2)
    worker.serve(worker.add(LONG, answer=1))
    beside_streams = worker.step_seconds[2:-1]
    assert least < min(beside_streams) <= max(beside_streams) <= most


@pytest.mark.parametrize(
    ("target_ms", "lengths", "steps"),
    [(None, [36], 1), (None, [44], 2), (65, [36], 2), (None, [16, 20], 2)],
    ids=["just too long", "far too long", "with a target", "behind another"],
)
def test_a_step_of_streams_grows_a_little_to_end_its_first_prompt(target_ms, lengths, steps):
    """With or without this target, a step has room for 26 or 27 tokens of prompts."""
    worker = Worker(target_itl_ms=target_ms)
    for _ in range(8):
        worker.add(4, answer=1000)
    worker.steps(2)
    prompts = [worker.add(length, answer=1) for length in lengths]
    worker.serve(prompts[-1])
    assert len(worker.step_seconds[2:]) == steps


def test_a_prompt_gets_on_beside_streams_that_miss_the_target_by_themselves():
    worker = Worker(target_itl_ms=1)
    worker.add(4, answer=1000)
    worker.steps(2)
    assert worker.serve(worker.add(SHORT, answer=1)) < 3 * seconds_alone(SHORT)


@pytest.mark.parametrize("prompts", [1, 3])
def test_steps_double_while_nothing_overtakes_and_no_first_token_waits_for_another(prompts):
    worker = Worker()
    first, *_ = (worker.add(2 * LONG) for _ in range(prompts))
    assert worker.serve(first) == pytest.approx(seconds_alone(2 * LONG))
    assert worker.step_seconds[0] <= STEP_SECONDS
    assert max(worker.step_seconds) > 10 * STEP_SECONDS


def test_a_lone_prompt_of_a_few_steps_is_cut_only_soon_after_an_overtaking():
    def steps_for_a_lone_prompt():
        worker.step_seconds.clear()
        worker.serve(worker.add(MEDIUM))
        return len(worker.step_seconds)

    worker = Worker()
    assert seconds_alone(MEDIUM) > 3 * STEP_SECONDS
    assert steps_for_a_lone_prompt() == 1
    overtaken = worker.add(LONG)
    worker.steps(1)
    while overtaken.is_prompt:
        worker.serve(worker.add(20))
        worker.steps(1)
    assert steps_for_a_lone_prompt() > 1


def test_steps_stay_short_while_prompts_keep_overtaking():
    worker = Worker()
    worker.add(2 * LONG)
    worker.steps(5)
    worker.step_seconds.clear()
    for _ in range(8):
        worker.serve(worker.add(20))
        worker.steps(2)
    assert max(worker.step_seconds) <= 1.5 * STEP_SECONDS


def test_a_target_for_the_first_token_shortens_steps():
    worker = Worker(target_ttft_ms=200)
    worker.serve(worker.add(LONG))
    assert max(worker.step_seconds) <= 0.05
