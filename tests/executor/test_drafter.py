"""Speculative decoding, in this process."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config import EngineConfig
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.engine.sampling_params import SamplingParams
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.engine.speculation import PromptLookup
from splitserve.executor.drafter import MtpDrafter
from splitserve.executor.runner import ModelRunner
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import BlockHashes
from splitserve.kvcache.manager import CacheManager
from tests.support.cluster import random_prompt
from tests.support.families import reference_drafts, with_mtp
from tests.support.models import load

SAMPLINGS = [
    {},
    {"temperature": 0.7, "seed": 5, "top_p": 0.9},
    {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"stop_tokens": frozenset(range(0, 400, 3)), "min_tokens": 6},
]


class Engine:
    def __init__(self, model, drafts):
        plain = load(model, uses_mtp=drafts > 0)
        drafter = MtpDrafter(plain.model, plain.cache, drafts, 40) if drafts else None
        self.runner = ModelRunner(plain.model, plain.cache, drafter=drafter)
        config = EngineConfig(max_num_seqs=8, max_num_batched_tokens=40, speculative_tokens=drafts)
        cache = CacheManager(16, BlockPool(64))
        traits = ExecutorTraits(uses_mtp=True)
        self.scheduler = Scheduler(config, cache, FirstComeFirstServed(), traits)

    def run(self, prompts, samplings):
        sequences = [
            Sequence(
                list(prompt), BlockHashes(16, lookahead=1), SamplingParams(24, **asked), len(prompt)
            )
            for prompt, asked in zip(prompts, samplings, strict=True)
        ]
        for sequence in sequences:
            self.scheduler.add(sequence)
        while step := self.scheduler.schedule():
            self.scheduler.update(step, self.runner.run(step.chunks))
        return sequences


def test_drafts_are_transformers_cold_cached_and_after_a_fork_at_a_blocks_end(tmp_path):
    model, donor = with_mtp(tmp_path)
    engine = Engine(model, 3)
    prompt = random_prompt(70, "mtp")
    for tokens, hit in [(prompt, 0), (prompt, 64), ([*prompt[:48], 7, 8], 32)]:
        (sequence,) = engine.run([tokens], [{}])
        assert sequence.cached_tokens == hit
        for made, token in enumerate(sequence.output[:12], len(tokens) + 1):
            expected = reference_drafts(model, donor, sequence.tokens[:made], 3)
            assert token.drafts and list(token.drafts) == expected[: len(token.drafts)]


@pytest.mark.parametrize(("drafts", "least", "most"), [("wrong", 0, 0), ("right", 0.5, 0.99)])
def test_answers_are_the_same_whatever_the_drafts(tmp_path, drafts, least, most):
    model, _ = with_mtp(tmp_path, drafts)
    prompts = [random_prompt(n, 0) for n in (1, 15, 50, 33)]
    plain = Engine(model, 0)
    drafting = Engine(model, 3)
    answers = [
        [(s.tokens, s.finish_reason) for s in e.run(prompts, SAMPLINGS)] for e in (plain, drafting)
    ]
    assert answers[0] == answers[1]
    drafting = Engine(model, 3)
    drafting.run(prompts, [{}] * 4)
    stats = drafting.scheduler.stats()
    assert least <= stats.accepted_tokens / stats.drafted_tokens <= most


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens):
    lookup = PromptLookup()
    for end in range(1, len(tokens) + 1):
        known = tokens[:end]
        ends = (
            i
            for n in (4, 3, 2)
            for i in range(end - 1, n - 1, -1)
            if known[i - n : i] == known[-n:]
        )
        assert lookup.draft(known, 3) == (known[next(ends, end) :] * 3)[:3]
