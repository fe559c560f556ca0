"""The cost model, on steps whose true costs are known."""

import random

import pytest

from splitserve.engine.cost_model import CostModel, TimedStep
from splitserve.engine.costs import NO_WORK, StepCosts, Work

TRUTH = StepCosts(0.01, 0.002, 0.001, 2e-6, 0.0015, 1e-5, 2e-6, 0.004)
ONE_STREAM = Work(stream_rows=1, stream_keys=100)


def random_work(source):
    rows = source.choice([0, 1, 2, 5, 12, 40])
    work = Work(stream_rows=rows, stream_keys=rows * source.randint(10, 4000))
    if not rows or source.random() < 0.3:
        return work.with_chunk(source.choice([0, 300, 3000]), source.choice([1, 10, 60, 500]))
    return work


def trained_model(source, noise=0.2):
    model = CostModel()
    for _ in range(1500):
        work = random_work(source)
        model.observe(work, TRUTH.seconds(work) * source.uniform(1 - noise, 1 + noise))
    return model


def error(model, work):
    return abs(model.costs.seconds(work) / TRUTH.seconds(work) - 1)


@pytest.mark.parametrize("seed", range(8))
def test_noisy_steps_give_costs_that_predict_others(seed):
    source = random.Random(seed)
    model = trained_model(source)
    # A rest ends what the last seconds' noise says of the worker's speed, and leaves the fit.
    model.observe(ONE_STREAM, TRUTH.seconds(ONE_STREAM), idle_seconds=60)
    assert min(model.costs) >= 0
    assert max(error(model, random_work(source)) for _ in range(200)) < 0.1


def test_trial_steps_alone_give_costs():
    works = [ONE_STREAM, NO_WORK.with_chunk(0, 1), NO_WORK.with_chunk(0, 64)]
    model = CostModel(TimedStep(work, TRUTH.seconds(work)) for work in works)
    assert max(error(model, work) for work in works) < 0.05


def test_a_freeze_in_the_first_step_of_a_size_leaves_the_costs_alone():
    works = [ONE_STREAM, NO_WORK.with_chunk(0, 1), NO_WORK.with_chunk(0, 64)]
    model = CostModel(TimedStep(work, TRUTH.seconds(work)) for work in works)
    model.observe(NO_WORK.with_chunk(0, 20), 30)
    model.observe(ONE_STREAM, TRUTH.seconds(ONE_STREAM), idle_seconds=60)
    assert max(error(model, work) for work in works) < 0.05


def test_the_cost_of_prompts_outlasts_a_long_run_of_decoding():
    model = trained_model(random.Random(0))
    for _ in range(5000):
        model.observe(ONE_STREAM, TRUTH.seconds(ONE_STREAM))
    assert error(model, NO_WORK.with_chunk(300, 500)) < 0.15


def test_a_worker_that_began_slowly_never_seems_faster_than_it_has_become():
    model = CostModel()
    for _ in range(8):
        model.observe(ONE_STREAM, 0.2)
    model.observe(ONE_STREAM, 0.008, idle_seconds=20)
    for _ in range(300):
        model.observe(ONE_STREAM, 0.008)
        assert model.costs.seconds(ONE_STREAM) > 0.007


def test_a_slowdown_shows_within_seconds_and_ends_with_the_first_steps_after_a_rest():
    model = trained_model(random.Random(0))
    usual = TRUTH.seconds(ONE_STREAM)
    # The worker runs for a tenth of each second, so most of its steps are as quick as ever.
    for _ in range(5):
        model.observe(ONE_STREAM, 0.9 + usual)
        for _ in range(round(0.1 / usual)):
            model.observe(ONE_STREAM, usual)
    assert model.costs.seconds(ONE_STREAM) > 4 * usual
    model.observe(ONE_STREAM, usual, idle_seconds=15)
    assert error(model, ONE_STREAM) < 0.3


@pytest.mark.parametrize("seed", range(20))
def test_a_chunk_is_the_longest_that_fits_its_time(seed):
    source = random.Random(seed)
    planned = random_work(source)
    start = source.randrange(5000)
    seconds = source.uniform(0, 2)
    tokens = TRUTH.tokens_within(seconds, planned, start, most=300)
    assert not tokens or TRUTH.seconds(planned.with_chunk(start, tokens)) <= seconds
    assert tokens == 300 or TRUTH.seconds(planned.with_chunk(start, tokens + 1)) > seconds
