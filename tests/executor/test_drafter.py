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
from splitserve.executor.graphs import DecodeGraphs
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
    def __init__(self, model, drafts, graph_sizes=None, step_tokens=40):
        plain = load(model, uses_mtp=drafts > 0)
        drafter = MtpDrafter(plain.model, plain.cache, drafts, 40) if drafts else None
        graphs = DecodeGraphs(plain.model, plain.cache, graph_sizes, 128) if graph_sizes else None
        self.runner = ModelRunner(plain.model, plain.cache, graphs, drafter)
        config = EngineConfig(
            max_num_seqs=8, max_num_batched_tokens=step_tokens, speculative_tokens=drafts
        )
        # The last block is left for the rows that pad a graph.
        cache = CacheManager(16, BlockPool(63))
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


@pytest.mark.parametrize("graph_sizes", [None, [2, 4, 8]], ids=["eager", "replayed"])
def test_drafts_are_transformers_cold_cached_and_after_a_fork_at_a_blocks_end(
    tmp_path, graph_sizes
):
    model, donor = with_mtp(tmp_path)
    engine = Engine(model, 3, graph_sizes)
    prompt = random_prompt(70, "mtp")
    for tokens, hit in [(prompt, 0), (prompt, 64), ([*prompt[:48], 7, 8], 32)]:
        (sequence,) = engine.run([tokens], [{}])
        assert sequence.cached_tokens == hit
        for made, token in enumerate(sequence.output[:12], len(tokens) + 1):
            expected = reference_drafts(model, donor, sequence.tokens[:made], 3)
            assert token.drafts and list(token.drafts) == expected[: len(token.drafts)]


def test_drafts_after_accepted_ones_equal_those_made_with_none_to_verify(tmp_path):
    """At this temperature the shared noise decides many samples, so some drafts are accepted."""
    model, _ = with_mtp(tmp_path)
    prompts = [random_prompt(length, 0) for length in (9, 30)]
    samplings = [{"temperature": 2.0, "seed": seed} for seed in (1, 2)]
    verifying = Engine(model, 3, graph_sizes=[2, 4, 8])
    sequences = verifying.run(prompts, samplings)
    stats = verifying.scheduler.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens

    # With a step of one token there is no room to verify a draft, so every token gets its own.
    for sequence, prompt, sampling in zip(sequences, prompts, samplings, strict=True):
        (expected,) = Engine(model, 3, step_tokens=1).run([prompt], [sampling])
        assert sequence.tokens == expected.tokens
        for token, alone in zip(sequence.output, expected.output, strict=True):
            assert token.drafts == alone.drafts or not token.drafts


def test_drafting_stops_at_the_end_of_a_sequences_blocks_and_spoils_no_entry(tmp_path):
    model, donor = with_mtp(tmp_path)
    (sequence,) = Engine(model, 3).run([random_prompt(15, "end")], [{}])
    assert [len(token.drafts) for token in sequence.output[:2]] == [2, 3]
    for made, token in enumerate(sequence.output[:2], 16):
        expected = reference_drafts(model, donor, sequence.tokens[:made], len(token.drafts))
        assert list(token.drafts) == expected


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
