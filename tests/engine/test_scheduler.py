"""Drives the scheduler with a made-up model whose cache entries record their whole prefix."""

import random
from collections import Counter

import pytest

from splitserve.engine.sampling_params import SamplingParams, Token
from splitserve.engine.scheduler import Limits, Scheduler
from splitserve.engine.sequence import Finish, Sequence, State
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import BlockHashes
from splitserve.kvcache.windows import WindowNeeds, Windows

BLOCK, REACH = 4, 6


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def make_sequence(prompt, max_tokens=None, hand_off_from=None, salt="", **sampling):
    asked = SamplingParams(max_tokens, **sampling) if max_tokens else None
    return Sequence(list(prompt), BlockHashes(BLOCK, salt), asked, len(prompt), hand_off_from)


class World:
    """With `drafts`, entries also record the next token, and with `seats` there is a window."""

    def __init__(
        self,
        blocks,
        max_sequences=8,
        max_step_tokens=16,
        stages=1,
        looks_ahead=False,
        drafts=None,
        seats=0,
    ):
        self.pool, self.lookahead = BlockPool(blocks), int(drafts == "model")
        limits = Limits(
            BLOCK,
            max_sequences,
            max_step_tokens,
            stages,
            6,
            looks_ahead,
            5 * bool(drafts),
            drafts == "model",
        )
        needs = WindowNeeds(2, 2 * bool(drafts), -(-max_step_tokens // BLOCK) * max(2, stages))
        self.windows = Windows(BlockPool(needs.blocks(seats)), needs, BLOCK) if seats else None
        self.scheduler = Scheduler(self.pool, limits, self.windows)
        self.memory = {}
        self.sequences = []
        self.drawn = []

    def add(self, sequence):
        sequence.hashes = BlockHashes(BLOCK, lookahead=1) if self.lookahead else sequence.hashes
        self.sequences.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def slots(self, holder, positions, window_from):
        for p in positions:
            yield p, (holder.blocks[p // BLOCK], p % BLOCK)
            if self.windows and p >= max(window_from, holder.window.first * BLOCK):
                yield (
                    p,
                    ("window", holder.window.blocks[p // BLOCK - holder.window.first], p % BLOCK),
                )

    def write(self, tokens, holder, positions):
        for p, slot in self.slots(holder, positions, 0):
            self.memory[slot] = tokens[: p + 1 + self.lookahead]

    def finish(self, step):
        answers = []
        assert sum(len(c.tokens) for c in step.chunks) <= self.scheduler.limits.max_step_tokens
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            end = chunk.start + len(chunk.tokens)
            given = [self.drawn[~token] if token < 0 else token for token in chunk.tokens]
            tokens, known = sequence.tokens[: chunk.start] + given, end - chunk.drafted
            was_dropped = sequence.state is State.FINISHED and known > len(sequence.tokens)
            assert given and (was_dropped or tokens[:known] == sequence.tokens[:known])
            self.check_entries(sequence, chunk, chunk.start)
            made = [self.draw(tokens[:p]) for p in range(known, end + 1)] if chunk.draw else []
            self.write(
                tokens[:known] + ([t.id for t in made] or [chunk.successor]),
                chunk,
                range(chunk.start, end),
            )
            drawn = chunk.draws[len(chunk.draws) - len(made) :]
            assert [draw.position for draw in drawn] == list(range(known, known + len(made)))
            scored = chunk.scored * (not chunk.drafted)
            answers += [Token(d.given, chunk.start + i) for i, d in enumerate(scored)] + made
        self.drawn = [token.id for token in answers]
        self.scheduler.update(step, answers)

    def draw(self, tokens):
        """With drafts of which the first few are right."""
        more = [*tokens]
        for right in range(len(tokens) % 7, len(tokens) % 7 - 6, -1):
            more.append(next_token(more) + (right < 0))
        return Token(more[len(tokens)], drafts=tuple(more[len(tokens) + 1 :]))

    def run(self):
        steps = []
        while step := self.scheduler.schedule():
            steps.append([len(chunk.tokens) for chunk in step.chunks])
            self.finish(step)
        return steps

    def check_entries(self, sequence, holder, count):
        is_fetching = sequence.state is State.RECEIVING
        if self.windows and holder.blocks and not is_fetching:
            assert holder.window.first * BLOCK <= max(0, count - REACH)
        for p, slot in self.slots(holder, range(count), count - REACH):
            assert self.memory[slot] == [*sequence.tokens, 0][: p + 1 + self.lookahead]

    def check_ownership(self):
        holders = Counter(block for s in self.sequences for block in s.blocks)
        assert self.pool.counts().in_use == len(holders)
        assert len(self.scheduler.active) <= self.scheduler.limits.max_sequences
        for s in self.sequences:
            self.check_entries(s, s, s.computed)
            assert all(holders[block] == 1 for block in s.blocks[s.computed // BLOCK :])


@pytest.mark.parametrize("mode", ["plain", "ahead", "model", "lookup"])
@pytest.mark.parametrize("seed", range(120))
def test_random_traffic_loses_no_block_and_no_token(seed, mode):
    source, ahead, drafts = (
        random.Random(seed),
        mode == "ahead",
        mode in ("model", "lookup") and mode,
    )
    sizes = source.randint(6, 20), source.randint(1, 8), source.randint(1, 20)
    world = World(
        *sizes, 1 if ahead else source.randint(1, 3), ahead, drafts, seed % 2 * source.randint(1, 8)
    )
    scheduler, room = world.scheduler, world.pool.total * BLOCK
    stems = [[source.randrange(3) for _ in range(room)] for _ in range(3)]
    arrivals, in_flight, cancelled, tables = 30, [], set(), []
    for _ in range(20_000):
        live = [s for s in world.sequences if s.state is not State.FINISHED]
        if not (arrivals or live or in_flight):
            break
        if arrivals and source.random() < 0.3:
            arrivals -= 1
            prompt = source.choice(stems)[: source.randint(1, room - 1)]
            wanted = source.randint(1, room - len(prompt)) if source.random() < 0.8 else None
            stops, penalty = frozenset(source.choice([[], [], [2]])), source.random() < 0.1
            hand_off = source.choice([None, 0, 6]) if wanted else None
            world.add(
                make_sequence(prompt, wanted, hand_off, stop_tokens=stops, presence_penalty=penalty)
            )
            if wanted and hand_off is None and source.random() < 0.3:
                world.sequences[-1].prompt_scores = []
        if live and source.random() < 0.02:
            cancelled.add(victim := source.choice(live))
            scheduler.remove(victim)
        for s in live:
            if s.state is State.PINNED and source.random() < 0.3:
                scheduler.remove(s)
            elif s.state is State.RECEIVING and source.random() < 0.1:
                scheduler.requeue(s)
            elif s.state is State.RECEIVING and source.random() < 0.3:
                world.write(s.tokens, s, range(s.computed, s.prompt_length - 1))
                scheduler.received(s, s.prompt_length - 1)
        if scheduler.has_room(len(in_flight)) and (step := scheduler.schedule()):
            for draw in (chunk.draw for chunk in step.chunks if chunk.draw):
                assert len(draw.history) == draw.position * draw.sampling.has_penalties
            in_flight.append(step)
            tables += [(chunk.blocks, list(chunk.blocks)) for chunk in step.chunks]
        if in_flight and source.random() < 0.7:
            world.finish(in_flight.pop(0))
        world.check_ownership()
    else:
        pytest.fail("the scheduler stopped making progress")

    assert all(now == then for now, then in tables)  # another thread reads them
    assert world.pool.available == world.pool.total
    assert not world.windows or world.windows.pool.available == world.windows.pool.total
    assert not scheduler.active and not scheduler.waiting
    for s in world.sequences:
        if s.sampling and s not in cancelled:
            if s.prompt_scores is not None:
                scored = [(score.logprob, score.id) for score in s.prompt_scores]
                assert scored == list(enumerate(s.tokens[1 : s.prompt_length]))
            stops = [token.id in s.sampling.stop_tokens for token in s.unsent]
            assert not any(stops[:-1]) and s.finish is (Finish.STOP if stops[-1] else Finish.LENGTH)
            assert stops[-1] or len(stops) == s.sampling.max_tokens
            made = range(s.prompt_length, len(s.tokens))
            assert [token.id for token in s.unsent] == [next_token(s.tokens[:p]) for p in made]


def test_a_long_prompt_is_chunked_and_yields_to_streams():
    world = World(blocks=40)
    world.add(make_sequence(range(40), 1))
    assert world.run() == [[16], [16], [8]]
    world.add(make_sequence([9], 3))
    world.finish(world.scheduler.schedule())
    world.add(make_sequence(range(100, 130), 1))
    assert world.run() == [[1, 6], [1, 6], [16], [2]]


def test_a_repeat_computes_only_its_last_block_unless_its_salt_differs():
    world = World(blocks=40)
    computed = []
    for salt in ("", "", "other"):
        world.add(make_sequence(range(12), 1, salt=salt))
        computed += world.run()
    assert computed == [[12], [4], [12]]


def test_the_youngest_is_preempted_and_then_finishes():
    world = World(blocks=6)
    old, young = world.add(make_sequence([1] * 4, 16)), world.add(make_sequence([2] * 4, 16))
    while not world.scheduler.preemptions:
        if step := world.scheduler.schedule():
            world.finish(step)
    assert (old.state, young.state) == (State.RUNNING, State.WAITING)
    world.run()
    assert len(old.unsent) == len(young.unsent) == 16


def test_a_pipeline_is_filled_with_a_prompts_chunks_and_with_shares_of_the_streams():
    world = World(blocks=40, stages=2)
    world.add(make_sequence(range(30), 1))
    steps = [world.scheduler.schedule() for _ in range(2)]
    assert [(c.start, len(c.tokens)) for step in steps for c in step.chunks] == [(0, 16), (16, 14)]
    world = World(blocks=40, stages=2)
    for token in range(4):
        world.add(make_sequence([token], 5))
    world.finish(world.scheduler.schedule())
    assert [len(world.scheduler.schedule().chunks) for _ in range(2)] == [2, 2]


def test_a_request_that_needs_stuck_blocks_fails_and_holds_up_no_other():
    world = World(blocks=6)
    world.pool.allocate(2)
    world.scheduler.stuck_blocks = 2
    large, small = world.add(make_sequence(range(20), 1)), world.add(make_sequence([1], 1))
    world.run()
    assert (large.finish, small.finish) == (Finish.NO_ROOM, Finish.LENGTH)


def test_a_burst_computes_its_shared_prefix_once_and_holds_up_no_other():
    world = World(blocks=60, max_step_tokens=100)
    for tail in (50, 60, 70):
        world.add(make_sequence([*range(12), tail], 1))
    world.add(make_sequence([9] * 5, 1))
    assert world.run() == [[13, 5], [1, 1]]


def test_nan_fails_its_own_sequence_only():
    world = World(blocks=8)
    bad, good = world.add(make_sequence([1], 2)), world.add(make_sequence([2], 2))
    world.scheduler.update(world.scheduler.schedule(), [None, Token(5)])
    assert (bad.finish, bad.blocks, good.tokens) == (Finish.NOT_A_NUMBER, [], [2, 5])


def test_looking_ahead_puts_every_stream_in_every_step_while_the_last_is_still_out():
    world = World(20, looks_ahead=True)
    for first in range(3):
        world.add(make_sequence([first, 1], max_tokens=9))
    out, sizes = world.scheduler.schedule(), []
    while world.scheduler.has_room(1) and (step := world.scheduler.schedule()):
        world.finish(out)
        out = step
        sizes.append(len(step.chunks))
    assert sizes == [3] * 8


def test_a_hit_needs_its_window_which_outlasts_a_long_answer_and_other_prompts():
    world, prompt = World(200, seats=2), list(range(10, 51))

    def hit(tokens, answer=1):
        sequence = world.add(make_sequence(tokens, answer))
        world.run()
        return sequence.cached_tokens

    assert [hit(prompt, 60), hit(range(100, 300)), hit(prompt)] == [0, 0, 40]
    missed, learnt = (hit([*range(100, 220), *range(fork, fork + 90)]) for fork in (500, 600))
    assert missed < learnt == 120


def test_drafts_leave_a_prompt_its_share_of_a_step():
    world = World(200, drafts="model")
    for first in range(4):
        world.add(make_sequence([first], 50))
    for _ in range(3):
        world.finish(step := world.scheduler.schedule())
    assert sum(len(chunk.tokens) for chunk in step.chunks) == 16
    world.add(make_sequence(range(10, 16), 1))
    assert world.scheduler.schedule().chunks[-1].tokens == list(range(10, 16))
