"""Guided sequences in the step loop: a slow or broken guide affects only its own sequence."""

import asyncio
import threading

from splitserve.engine import masks
from splitserve.engine.sampling_params import SampledToken, SamplingParams
from splitserve.engine.sequence import Sequence
from tests.engine.test_engine import on_event_loop, running_engine

TOKEN = 9


class CountingGuide:
    """Its mask is the number of tokens that it has been given."""

    def __init__(self):
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.tokens = []
        self.error = None

    def allowed_after(self, new_tokens):
        assert self.may_answer.wait(30)
        if self.error:
            raise self.error
        self.tokens += new_tokens
        return bytes([len(self.tokens)])


def new_sequence(engine, first_token, guide=None):
    prompt = [first_token] * 3
    return Sequence(prompt, engine.new_hashes(""), SamplingParams(100), len(prompt), guide=guide)


async def run_step(executor):
    """Answers the next step, and returns the mask of each sample that it asked for."""
    chunks, samples = await executor.steps.get()
    allowed = [chunk.sample.allowed for chunk in chunks if chunk.sample]
    samples.set_result([SampledToken(TOKEN)] * len(allowed))
    return allowed


@on_event_loop
async def test_only_its_own_sequence_waits_for_a_slow_mask():
    async with running_engine(blocks=64) as (engine, executor):
        guide = CountingGuide()
        slow = new_sequence(engine, 1, guide)
        guide.may_answer.clear()
        with engine.running(slow):
            for made in range(3):
                with engine.running(new_sequence(engine, 2)):
                    assert [await run_step(executor) for _ in range(5)] == [[None]] * 5
                # The rest of the slow sequence's prompt has been computed meanwhile.
                assert slow.is_decoding
                guide.may_answer.set()
                (chunk,), samples = await executor.steps.get()
                assert chunk.sample.allowed == bytes([made])
                guide.may_answer.clear()
                samples.set_result([SampledToken(TOKEN)])
        guide.may_answer.set()


def test_a_sequence_with_quick_masks_joins_every_step(monkeypatch):
    # On a busy machine, no mask is quick by the usual measure.
    monkeypatch.setattr(masks, "QUICK_MASK_SECONDS", 30)

    async def run():
        async with running_engine(blocks=64) as (engine, executor):
            guided = new_sequence(engine, 1, CountingGuide())
            with engine.running(guided), engine.running(new_sequence(engine, 2)):
                return [await run_step(executor) for _ in range(6)]

    assert asyncio.run(run()) == [[bytes([made]), None] for made in range(6)]


@on_event_loop
async def test_a_guide_that_raises_stops_only_its_own_sequence():
    async with running_engine(blocks=64) as (engine, executor):
        guide = CountingGuide()
        guide.error = RuntimeError("broken")
        broken = new_sequence(engine, 1, guide)
        with engine.running(broken), engine.running(new_sequence(engine, 2)):
            await engine.until(broken, lambda: broken.guide_error)
            assert [await run_step(executor) for _ in range(5)] == [[None]] * 5
        assert broken.guide_error is guide.error
        assert not broken.output
