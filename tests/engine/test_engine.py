"""The step loop, over an executor whose steps end when the test says so."""

import asyncio
import contextlib
import functools

from splitserve.config import EngineConfig
from splitserve.engine.cost_model import TimedStep
from splitserve.engine.costs import Work
from splitserve.engine.engine import Engine
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.engine.sampling_params import SampledToken, SamplingParams
from splitserve.engine.sequence import FillOffer, FinishReason, Sequence, State
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.manager import CacheManager
from splitserve.kvcache.spec import FULL

BLOCK = 4


class HeldExecutor:
    peers_need_step = False

    def __init__(self, traits):
        self.traits = traits
        self.steps = asyncio.Queue()

    def when_peers_need_step(self, callback):
        self.wake_engine = callback

    async def start(self, chunks):
        samples = asyncio.get_running_loop().create_future()
        self.steps.put_nowait((chunks, samples))
        return samples


@contextlib.asynccontextmanager
async def running_engine(blocks=4, **traits):
    executor = HeldExecutor(ExecutorTraits(**traits))
    cache = CacheManager(BLOCK, BlockPool(blocks))
    engine = Engine(EngineConfig(block_size=BLOCK), cache, executor, FirstComeFirstServed())
    task = asyncio.create_task(engine.run())
    async with asyncio.timeout(30):
        yield engine, executor
    task.cancel()


def on_event_loop(test):
    @functools.wraps(test)
    def run():
        asyncio.run(test())

    return run


def new_sequence(engine, prompt, **fields):
    tokens = list(prompt)
    return Sequence(tokens, engine.new_hashes(""), SamplingParams(1), len(tokens), **fields)


async def let_the_engine_run():
    for _ in range(5):
        await asyncio.sleep(0)


@on_event_loop
async def test_a_cancelled_sequence_keeps_its_blocks_until_its_step_is_back():
    async with running_engine() as (engine, executor):
        with engine.running(new_sequence(engine, range(6))):
            _, samples = await executor.steps.get()
        await let_the_engine_run()
        assert engine.block_counts().in_use == 2
        samples.set_result([SampledToken(9)])
        await let_the_engine_run()
        assert engine.block_counts().in_use == 0


@on_event_loop
async def test_observers_hear_of_each_stored_and_evicted_block():
    async with running_engine(blocks=2) as (engine, executor):
        heard = []
        engine.observe(lambda changes: heard.extend(changes.items()))
        sequences = [new_sequence(engine, range(first, first + 5)) for first in (0, 10)]
        for sequence in sequences:
            with engine.running(sequence):
                _, samples = await executor.steps.get()
                samples.set_result([SampledToken(9)])
                await engine.until(sequence, lambda sequence=sequence: sequence.finish_reason)
        first, second = (sequence.block_hashes()[0] for sequence in sequences)
        assert heard == [(first, True), (first, False), (second, True)]


@on_event_loop
async def test_quarantined_blocks_fail_what_needs_them_and_return_when_the_read_ends():
    async with running_engine() as (engine, _):
        read = asyncio.get_running_loop().create_future()
        abandoned = new_sequence(engine, range(8), fill_offers=[FillOffer(7)])
        with engine.running(abandoned):
            await engine.until(abandoned, lambda: abandoned.state is State.RECEIVING)
            engine.quarantine(FULL, abandoned.allocation.blocks, read, stuck_after=0.01)
        large = new_sequence(engine, range(12))
        with engine.running(large):
            await engine.until(large, lambda: large.finish_reason)
        assert large.finish_reason is FinishReason.NO_ROOM
        assert engine.block_counts().quarantined == 2
        read.set_result(None)
        await let_the_engine_run()
        assert engine.block_counts().free == 4


@on_event_loop
async def test_an_idle_replica_steps_when_others_need_its_experts():
    async with running_engine() as (_, executor):
        await let_the_engine_run()
        assert executor.steps.empty()
        executor.peers_need_step = True
        executor.wake_engine()
        chunks, _ = await executor.steps.get()
        assert chunks == []


@contextlib.asynccontextmanager
async def late_planning_engine(step_seconds):
    """It has one stream, whose steps are predicted to take this long."""
    trial = TimedStep(Work(stream_rows=1), step_seconds)
    traits = {"supports_overlap": True, "plans_early": False, "trial_steps": (trial,)}
    async with running_engine(**traits) as (engine, executor):
        stream = Sequence([1], engine.new_hashes(""), SamplingParams(5), 1)
        with engine.running(stream):
            yield engine, executor, stream


@on_event_loop
async def test_a_step_that_is_planned_late_takes_in_a_newcomer_and_still_overlaps():
    async with late_planning_engine(0.9) as (engine, executor, _):
        _, samples = await executor.steps.get()
        samples.set_result([SampledToken(7)])
        await executor.steps.get()
        assert engine.step_seconds_left() > 0
        await let_the_engine_run()
        with engine.running(new_sequence(engine, [8, 9])):
            chunks, _ = await executor.steps.get()
    assert [len(chunk.tokens) for chunk in chunks] == [1, 2]


@on_event_loop
async def test_the_wait_to_plan_begins_when_a_queued_step_does():
    step_seconds = 0.5
    async with late_planning_engine(step_seconds) as (engine, executor, stream):
        _, prompt = await executor.steps.get()
        await asyncio.sleep(step_seconds)
        prompt.set_result([SampledToken(6)])
        _, running = await executor.steps.get()
        _, queued = await executor.steps.get()
        # By now, a wait that had begun with the planning of the queued step would be over.
        await asyncio.sleep(step_seconds)
        assert engine.step_seconds_left() > 0
        running.set_result([SampledToken(7)])
        await engine.until(stream, lambda: len(stream.output) == 2)
        await let_the_engine_run()
        with engine.running(new_sequence(engine, [8, 9])):
            chunks, _ = await executor.steps.get()
            assert not queued.done()
    assert [len(chunk.tokens) for chunk in chunks] == [1, 2]
