"""Seeded random arrivals, transfers and cancels, under every way of scheduling."""

import pickle
import random
from dataclasses import replace

import pytest

from splitserve.config import LatencyTargets
from splitserve.engine.costs import StepCosts
from splitserve.engine.fair_policy import FairShortestFirst
from splitserve.engine.sequence import FinishReason, Precedence, State
from splitserve.executor.step_codec import StepDecoder, StepEncoder
from tests.support.scheduling import BLOCK, World, next_token

ARRIVALS = 30


def random_world(source, mode, windows, is_fair):
    targets = LatencyTargets(source.choice([None, 20]), source.choice([None, 10]))
    return World(
        blocks=source.randint(6, 20),
        max_num_seqs=source.randint(1, 8),
        step_tokens=source.randint(1, 20),
        stages=1 if mode == "overlap" else source.randint(1, 3),
        overlaps=mode == "overlap",
        drafts=mode if mode in ("mtp", "lookup") else None,
        windows=windows,
        window_sequences=source.randint(1, 8),
        policy=FairShortestFirst(targets) if is_fair else None,
        costs=source.choice([None, StepCosts(step=0.0001, stream_row=0.001, prompt_token=0.001)]),
    )


def add_random_sequence(world, source, stems, lent_share):
    room = world.cache.capacity_tokens
    prompt = source.choice(stems)[: source.randint(1, room - 1)]
    precedence = Precedence(source.choice([-1, 0, 0, 0, 5]), *source.choice([("a", 1), ("b", 3)]))
    pull_ends = [source.randrange(len(prompt)) // BLOCK * BLOCK for _ in range(source.randrange(3))]
    if source.random() < lent_share:
        world.add(prompt, precedence=precedence, pull_ends=pull_ends)
        return
    # A hand-off offers all tokens but the last, and a cache elsewhere may offer fewer.
    fill_end = source.choice(
        [None, len(prompt) - 1, len(prompt) - 1, source.randrange(len(prompt))]
    )
    sequence = world.add(
        prompt,
        max_tokens=source.randint(1, room - len(prompt)),
        fill_end=fill_end,
        pull_ends=pull_ends,
        precedence=precedence,
        min_uncached=source.choice([0, 6]),
        stop_tokens=frozenset(source.choice([[], [], [2]])),
        presence_penalty=1 if source.random() < 0.3 else 0,
    )
    if not sequence.fill_offers and source.random() < 0.3:
        sequence.prompt_scores = []


def end_some_leases(world, source, live):
    for sequence in live:
        chance = source.random()
        if sequence.state is State.PINNED and chance < 0.3:
            world.scheduler.remove(sequence)
        elif sequence.state is State.RECEIVING and sequence.must_yield and chance < 0.7:
            world.fill(sequence, 0)
        elif sequence.state is State.RECEIVING and chance < 0.1:
            end = sequence.next_fill(sequence.computed).end
            world.fill(sequence, source.randint(0, end) // BLOCK * BLOCK)
        elif sequence.state is State.RECEIVING and chance < 0.4:
            world.fill(sequence, sequence.next_fill(sequence.computed).end)


def with_known_history(chunk):
    """Leaves out the tokens that a chunk's sequence has gained since its requests were made."""
    requests = [
        request and replace(request, history=request.history[: request.known_tokens])
        for request in (chunk.sample, *chunk.inner_samples)
    ]
    return replace(chunk, sample=requests[0], inner_samples=tuple(requests[1:]))


def check_answer(sequence):
    if sequence.prompt_scores is not None:
        scored = [(score.logprob, score.id) for score in sequence.prompt_scores]
        assert scored == list(enumerate(sequence.tokens[1 : sequence.prompt_length]))
    *earlier, is_stopped = (token.id in sequence.sampling.stop_tokens for token in sequence.output)
    assert not any(earlier)
    assert sequence.finish_reason is (FinishReason.STOP if is_stopped else FinishReason.LENGTH)
    assert is_stopped or len(sequence.output) == sequence.sampling.max_tokens
    positions = range(sequence.prompt_length, len(sequence.tokens))
    expected = [next_token(sequence.tokens[:position]) for position in positions]
    assert [token.id for token in sequence.output] == expected


@pytest.mark.parametrize("mode", ["plain", "overlap", "mtp", "lookup"])
@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(24, 120))]
)
def test_random_traffic_loses_no_block_and_no_token(seed, mode):
    source = random.Random(seed)
    world = random_world(
        source, mode, [[], ["window"], [], ["narrow", "window"]][seed % 4], is_fair=seed % 5 > 0
    )
    # A worker either lends all its prompts or none, but mixing them tries more of the scheduler.
    lent_share = source.choice([0.2, 0.2, 1])
    scheduler = world.scheduler
    stems = [[source.randrange(3) for _ in range(20 * BLOCK)] for _ in range(3)]
    in_flight = []
    cancelled = set()
    tables = []
    encoder = StepEncoder(world.config.max_num_seqs)
    decoder = StepDecoder()
    for _ in range(20_000):
        live = [sequence for sequence in world.sequences if sequence.state is not State.FINISHED]
        has_arrivals = len(world.sequences) < ARRIVALS
        if not (has_arrivals or live or in_flight):
            break
        if has_arrivals and source.random() < 0.3:
            add_random_sequence(world, source, stems, lent_share)
        if live and source.random() < 0.02:
            victim = source.choice(live)
            cancelled.add(victim)
            scheduler.remove(victim)
        end_some_leases(world, source, live)
        if scheduler.can_schedule(len(in_flight)) and (step := scheduler.schedule()):
            received = decoder.decode(pickle.loads(pickle.dumps(encoder.encode(step.chunks))))
            assert list(map(with_known_history, received)) == list(
                map(with_known_history, step.chunks)
            )
            in_flight.append(step)
            tables += [(chunk.blocks, list(chunk.blocks)) for chunk in step.chunks + received]
        if in_flight and source.random() < 0.7:
            world.finish(in_flight.pop(0))
        world.check_ownership()
    else:
        pytest.fail("the scheduler stopped making progress")

    # Another thread reads a step's block tables, so they must never change.
    assert all(now == then for now, then in tables)
    world.check_empty()
    for sequence in world.sequences:
        if sequence.sampling and sequence not in cancelled:
            check_answer(sequence)
