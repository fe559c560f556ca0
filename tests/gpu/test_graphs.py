"""Short prompts, penalties and MTP drafts in graphs, against eager steps."""

import random
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from splitserve.config import EngineConfig
from splitserve.engine.sampling_params import LogitBias, SamplingParams
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels
from tests.gpu.test_engine import CONFIG, write_checkpoint
from tests.support.devices import device_runner, generate, reference_runner

pytestmark = pytest.mark.full

ENGINE_CONFIG = EngineConfig(dtype="float32", max_num_seqs=2, max_num_batched_tokens=32)
MTP_CONFIG = replace(CONFIG, num_nextn_predict_layers=1, uses_mtp=True)
TOLERANCE = 2e-3


def prompts_of(*lengths):
    return [random.Random(length).choices(range(CONFIG.vocab_size), k=length) for length in lengths]


def replaying_runner(checkpoint, engine_config):
    """Any pass of its model that is not a graph's fails."""
    runner = device_runner(checkpoint, local_kernels(torch.float32), engine_config)
    runner.model.forward = None
    runner.model.compute = None
    runner.model.predict = None
    return runner


def runners(folder, config=CONFIG, engine_config=ENGINE_CONFIG):
    checkpoint = write_checkpoint(folder, is_fp8=False, config=config)
    return replaying_runner(checkpoint, engine_config), reference_runner(checkpoint, engine_config)


def drafts_of(generated):
    return [[token.drafts for token in answer] for answer in generated.answers]


def assert_same_answers(actual, expected):
    assert actual.tokens == expected.tokens
    for answer, right in zip(actual.answers, expected.answers, strict=True):
        logprobs = [token.logprob for token in right]
        assert [token.logprob for token in answer] == pytest.approx(logprobs, abs=TOLERANCE)


def test_a_step_with_a_ten_token_chunk_beside_a_stream_replays_a_graph(tmp_path):
    runner, reference = runners(tmp_path)
    # The third prompt is admitted when the first has ended, and the second is still decoding.
    prompts = prompts_of(1, 2, 10)
    params = [SamplingParams(length, logprobs=0) for length in (1, 4, 2)]
    actual = generate(runner, ENGINE_CONFIG, prompts, params)
    assert_same_answers(actual, generate(reference, ENGINE_CONFIG, prompts, params))
    assert runner.model.kernels.runtime.late_compiles == 0


def test_penalised_streams_overlap_and_count_the_token_that_is_still_being_sampled(tmp_path):
    runner, reference = runners(tmp_path)
    # The bias would repeat token 7 for ever, so each count decides what comes next.
    bias = LogitBias.of({7: 60, 8: 50})
    params = [
        SamplingParams(4, logprobs=0, logit_bias=bias, frequency_penalty=20),
        SamplingParams(2, logprobs=0, logit_bias=bias, presence_penalty=20),
        # This one takes over the rows of the one before, and must inherit nothing.
        SamplingParams(2, logprobs=0, repetition_penalty=1.5),
    ]
    prompts = prompts_of(14, 2, 3)
    actual = generate(runner, ENGINE_CONFIG, prompts, params)
    assert actual.tokens[:2] == [[7, 8, 7, 8], [7, 8]]
    assert_same_answers(actual, generate(reference, ENGINE_CONFIG, prompts, params))
    assert actual.overlapped_steps >= 3
    assert runner.model.kernels.runtime.late_compiles == 0


def test_mtp_drafts_in_graphs_without_waiting_for_the_device(tmp_path):
    engine_config = replace(ENGINE_CONFIG, speculative_tokens=2)
    runner, reference = runners(tmp_path, MTP_CONFIG, engine_config)
    prompts = prompts_of(3, 2)
    greedy = SamplingParams(3, logprobs=0, frequency_penalty=1)
    # At this temperature the noise decides, and a draft has the same noise as its sample.
    hot = SamplingParams(7, temperature=1e4, seed=3)

    actual = generate(runner, engine_config, prompts, [greedy, hot])
    expected = generate(reference, engine_config, prompts[:1], [greedy])
    assert_same_answers(actual._replace(answers=actual.answers[:1]), expected)
    assert drafts_of(actual)[:1] == drafts_of(expected)
    assert all(len(drafts) == 2 for drafts in drafts_of(actual)[0])
    assert actual.stats.accepted_tokens == 4
    assert runner.model.kernels.runtime.late_compiles == 0


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 2])
def test_a_changing_mix_of_sequences_gets_the_answers_of_eager_steps(tmp_path, drafts):
    """Sequences cross blocks and take over each other's rows, as graphs of all sizes take turns."""
    sequences = 3 if IS_INTERPRETED else 16
    most_tokens = 4 if IS_INTERPRETED else 36
    checkpoint = write_checkpoint(tmp_path, is_fp8=False, config=MTP_CONFIG if drafts else CONFIG)
    engine_config = replace(
        ENGINE_CONFIG, max_num_seqs=2 if IS_INTERPRETED else 6, speculative_tokens=drafts
    )
    kinds = [
        {"frequency_penalty": 0.7, "repetition_penalty": 1.3},
        # At this temperature the noise decides, so the drafts are accepted.
        {"temperature": 1e4},
        {"temperature": 0.8, "presence_penalty": 1, "logit_bias": LogitBias.of({7: 3})},
        {},
    ]
    source = random.Random(0)
    prompts = prompts_of(*source.sample(range(1, most_tokens + 1), sequences))
    params = [
        SamplingParams(source.randint(3, most_tokens), seed=index, logprobs=0, **kind)
        for index, kind in zip(range(sequences), cycle(kinds))
    ]

    runner = replaying_runner(checkpoint, engine_config)
    actual = generate(runner, engine_config, prompts, params)
    eager_config = replace(engine_config, enforce_eager=True)
    eager_runner = device_runner(checkpoint, local_kernels(torch.float32), eager_config)
    expected = generate(eager_runner, eager_config, prompts, params)
    assert_same_answers(actual, expected)
    assert drafts_of(actual) == drafts_of(expected)
    assert bool(actual.stats.accepted_tokens) == bool(drafts)
    assert runner.model.kernels.runtime.late_compiles == 0
