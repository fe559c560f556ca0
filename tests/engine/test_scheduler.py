"""The scheduler's behaviour, step by step."""

from splitserve.engine.policy import FirstComeFirstServed, StepBudget
from splitserve.engine.sampling_params import SampledToken
from splitserve.engine.sequence import FinishReason, State
from splitserve.kvcache.spec import FULL
from tests.support.scheduling import World


def test_a_long_prompt_is_chunked_and_yields_to_decodes():
    world = World(blocks=40)
    world.add(range(40), 1)
    assert world.run() == [[16], [16], [8]]
    world.add([9], 3)
    world.finish(world.scheduler.schedule())
    world.add(range(100, 130), 1)
    assert world.run() == [[1, 6], [1, 6], [16], [2]]


def test_a_repeat_computes_only_its_last_block_unless_its_salt_differs():
    world = World(blocks=40)
    computed = []
    for salt in ("", "", "other"):
        world.add(range(12), 1, salt=salt)
        computed += world.run()
    assert computed == [[12], [4], [12]]


def run_until_preemption(world):
    while not world.scheduler.stats().preemptions:
        if step := world.scheduler.schedule():
            world.finish(step)


def test_the_youngest_is_preempted_and_then_finishes():
    world = World(blocks=6)
    old = world.add([1] * 4, 16)
    young = world.add([2] * 4, 16)
    run_until_preemption(world)
    assert (old.state, young.state) == (State.RUNNING, State.WAITING)
    world.run()
    assert len(old.output) == len(young.output) == 16


def test_a_pipeline_is_filled_with_a_prompts_chunks_and_with_shares_of_the_decodes():
    world = World(blocks=40, stages=2)
    world.add(range(30), 1)
    steps = [world.scheduler.schedule() for _ in range(2)]
    assert [(c.start, len(c.tokens)) for step in steps for c in step.chunks] == [(0, 16), (16, 14)]
    world = World(blocks=40, stages=2)
    for token in range(4):
        world.add([token], 5)
    world.finish(world.scheduler.schedule())
    assert [len(world.scheduler.schedule().chunks) for _ in range(2)] == [2, 2]


def test_a_request_that_needs_stuck_blocks_fails_and_holds_up_no_other():
    world = World(blocks=6)
    abandoned = world.add(range(100, 108), 1, fill_end=7)
    world.run()
    world.cache.quarantine(FULL, abandoned.allocation.blocks).is_stuck = True
    world.scheduler.remove(abandoned)
    large = world.add(range(20), 1)
    small = world.add([1], 1)
    world.run()
    assert (large.finish_reason, small.finish_reason) == (FinishReason.NO_ROOM, FinishReason.LENGTH)


def test_a_burst_computes_its_shared_prefix_once_and_holds_up_no_other():
    world = World(blocks=60, step_tokens=100)
    for tail in (50, 60, 70):
        world.add([*range(12), tail], 1)
    world.add([9] * 5, 1)
    assert world.run() == [[13, 5], [1, 1]]


def test_a_prompt_that_lacks_only_a_share_of_the_step_holds_up_no_hand_off():
    world = World(blocks=100)
    world.add(range(200), 1)
    tiny = world.add([7, 7], 1)
    handed_off = world.add(range(300, 340), 1, fill_end=39)
    world.scheduler.schedule()
    assert (tiny.state, handed_off.state) == (State.WAITING, State.RECEIVING)


def test_a_hand_off_begins_without_waiting_for_the_next_step():
    world = World(blocks=100)
    computed_here = world.add(range(20), 1)
    handed_off = world.add(range(300, 340), 1, fill_end=39)
    world.scheduler.admit_fills()
    assert (computed_here.state, handed_off.state) == (State.WAITING, State.RECEIVING)


def test_nan_fails_its_own_sequence_only():
    world = World(blocks=8)
    bad = world.add([1], 2)
    good = world.add([2], 2)
    world.scheduler.update(world.scheduler.schedule(), [None, SampledToken(5)])
    assert bad.finish_reason is FinishReason.NOT_A_NUMBER
    assert bad.allocation is None
    assert good.tokens == [2, 5]


def test_overlap_scheduling_puts_every_decode_in_every_step_while_the_last_is_in_flight():
    world = World(20, overlaps=True)
    for first in range(3):
        world.add([first, 1], max_tokens=9)
    in_flight = world.scheduler.schedule()
    sizes = []
    while world.scheduler.can_schedule(1) and (step := world.scheduler.schedule()):
        world.finish(in_flight)
        in_flight = step
        sizes.append(len(step.chunks))
    assert sizes == [3] * 8


def test_a_hit_needs_its_window_which_outlasts_a_long_answer_and_other_prompts():
    world = World(200, windows=["window"], window_sequences=2)
    prompt = list(range(10, 51))

    def hit(tokens, answer=1):
        sequence = world.add(tokens, answer)
        world.run()
        return sequence.cached_tokens

    assert [hit(prompt, 60), hit(range(100, 300)), hit(prompt)] == [0, 0, 40]
    missed, learnt = (hit([*range(100, 220), *range(fork, fork + 90)]) for fork in (500, 600))
    assert missed < learnt == 120


def test_drafts_leave_a_prompt_its_share_of_a_step():
    world = World(200, drafts="mtp")
    for first in range(4):
        world.add([first], 50)
    for _ in range(3):
        step = world.scheduler.schedule()
        world.finish(step)
    assert step.token_count == 16
    world.add(range(10, 16), 1)
    assert world.scheduler.schedule().chunks[-1].tokens == list(range(10, 16))


def test_only_what_a_partial_fill_left_out_is_computed():
    world = World(blocks=40)
    sequence = world.add(range(30), 1, fill_end=29)
    assert world.run() == []
    world.fill(sequence, 20)
    assert world.run() == [[10]]


def test_a_fill_that_ends_short_of_the_sliding_window_is_recomputed_in_full():
    world = World(blocks=40, windows=["window"], window_sequences=2)
    short = world.add(range(30), 1, fill_end=29)
    as_offered = world.add(range(100, 130), 1, fill_end=20)
    world.run()
    world.fill(as_offered, 20)
    assert world.run() == [[10]]
    world.fill(short, 20)
    assert world.run() == [[16], [14]]


class ShortestFirst(FirstComeFirstServed):
    """Differs from its base in the order, the budget and the victim."""

    def order_prompts(self, prompts, costs):
        return sorted(prompts, key=lambda sequence: sequence.tokens_left)

    def budget(self, prompts, streams, costs):
        return StepBudget(prompt_tokens=12)

    def choose_victim(self, candidates):
        return candidates[0]


def test_a_policy_orders_prompts_and_divides_the_step():
    world = World(blocks=40, policy=ShortestFirst())
    world.add(range(30), 1)
    world.finish(world.scheduler.schedule())
    world.add(range(100, 110), 1)
    assert world.run() == [[10, 2], [12], [4]]


def test_a_policy_chooses_the_victim():
    world = World(blocks=6, policy=ShortestFirst())
    old = world.add([1] * 4, 16)
    young = world.add([2] * 4, 16)
    run_until_preemption(world)
    assert (old.state, young.state) == (State.WAITING, State.RUNNING)
