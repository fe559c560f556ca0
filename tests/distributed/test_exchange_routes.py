"""The fixed shapes of the expert exchange, and what follows when they are too small."""

from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.distributed.exchange_route import cheapest_route
from splitserve.executor.overflow import OverflowGuard
from splitserve.layout import Layout
from splitserve.planner.experts import place_experts, slots_per_group


@given(st.integers(2, 160), st.sampled_from([1, 2, 4]), st.integers(1, 8), st.integers(1, 300))
def test_a_smaller_step_fits_the_buffers_of_a_larger_one(groups, slices, top_k, tokens):
    layout = Layout(dp=groups * slices, ep=groups)
    route = cheapest_route(layout, top_k, tokens)
    assert route.cost <= cheapest_route(layout, top_k, tokens + 1).cost
    assert route.pooled_rows + route.delivered_rows <= min(route.cost, route.ranks * tokens)
    assert 0 < route.capacity <= route.pool * tokens


def test_the_ranks_of_one_host_have_room_for_128_streams_each_whatever_they_choose():
    assert not cheapest_route(Layout.parse("dp=8"), top_k=8, tokens=128).can_overflow


def r1_choices(generator, tokens):
    """Each token takes 8 random experts from 4 of the 8 groups of 32."""
    groups = generator.random((tokens, 8)).argsort(1)[:, :4]
    picks = generator.random((tokens, 128)).argpartition(8, 1)[:, :8]
    return 32 * np.take_along_axis(groups, picks // 32, 1) + picks % 32


@pytest.mark.parametrize("ranks", [32, 144])
def test_even_routing_leaves_r1s_routes_some_room_but_not_much(ranks):
    route = cheapest_route(Layout.parse(f"dp={ranks}"), top_k=8, tokens=128)
    placement = np.array(place_experts([0] * 256, ranks, slots_per_group(256, 0, ranks)))
    # An expert's copies take tokens in turn. These are the ranks of its first and its last.
    holders = np.array([np.nonzero(placement == expert)[0][[0, -1]] for expert in range(256)])
    tokens = np.arange(ranks * 128)[:, None]
    generator = np.random.default_rng(0)
    most_rows = 0
    for _ in range(4):
        is_needed = np.zeros((len(tokens), ranks), bool)
        is_needed[tokens, holders[r1_choices(generator, len(tokens)), tokens % 2]] = True
        most_rows = max(most_rows, is_needed.reshape(-1, route.pool * 128, ranks).sum(1).max())
    assert 0.6 * route.capacity < most_rows < 0.9 * route.capacity


def runs_of_steps(overflows):
    """What each step does, if its routing would overflow a graph as listed."""
    exchange = SimpleNamespace(can_overflow=lambda tokens: True)
    guard = OverflowGuard(exchange)
    hidden = torch.zeros(2, 1)
    steps = []

    def run(kind):
        assert not hidden.any(), "the work got another run's leavings as its input"
        hidden.add_(1)
        steps[-1] += kind

    for overflow in overflows:
        exchange.has_overflowed = lambda overflow=overflow: overflow
        steps.append("")
        hidden.zero_()
        guard.run(lambda: run("graph "), lambda: run("eager"), hidden)
    return [step.strip() for step in steps]


def test_a_rare_overflow_costs_only_its_own_step():
    steps = runs_of_steps([False, True, False, True, False])
    assert steps == ["graph", "graph eager", "graph", "graph eager", "graph"]


def test_routing_that_always_overflows_seldom_tries_the_graph_and_returns_to_it():
    steps = runs_of_steps([True] * 400 + [False] * 100)
    skipped = [len(list(run)) for kind, run in groupby(steps) if kind == "eager"]
    assert skipped[:7] == [1, 3, 7, 15, 31, 63, 63]
    assert all(step.endswith("eager") for step in steps[:400])
    assert set(steps[464:]) == {"graph"}
