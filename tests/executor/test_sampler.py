import numpy as np
import pytest
import torch
from transformers import generation

from splitserve.engine.sampling_params import LogitBias, SampleRequest, SamplingParams
from splitserve.executor.host_sampler import sample

LOGITS = np.array([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 1.8], np.float32)


def sampled(logits=LOGITS, position=1, history=(), prompt_length=1, **settings):
    return sample(
        logits, SampleRequest(SamplingParams(9, **settings), position, prompt_length, list(history))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 1.0, "top_k": 3},
        {"temperature": 1.0, "top_k": 99},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_transformers_gives(settings):
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
    }
    scores = torch.from_numpy(LOGITS)[None]
    for name, warper in warpers.items():
        if name in settings:
            scores = warper(settings[name])(None, scores)
    expected = scores[0].softmax(-1).numpy()
    shares = (
        np.bincount([sampled(position=p, **settings).id for p in range(1, 4001)], minlength=8)
        / 4000
    )
    assert not shares[expected == 0].any()
    assert np.abs(shares - expected).max() < 0.025


def test_a_seeded_sample_is_not_moved_by_rounding_noise():
    random = np.random.default_rng(0)
    flat = random.normal(0, 0.5, 50_000).astype(np.float32)
    nudged = flat + np.linspace(0, 1e-4, len(flat), dtype=np.float32)

    def tokens(logits, seed):
        return [
            sampled(logits, position, temperature=1.0, seed=seed).id for position in range(1, 50)
        ]

    assert tokens(flat, 7) == tokens(nudged, 7) != tokens(flat, 8)


def test_penalties_count_the_prompt_only_for_repetition():
    in_prompt = {"history": [1], "prompt_length": 1}
    assert sampled(**in_prompt, repetition_penalty=1.2).id == 7
    assert sampled(**in_prompt, presence_penalty=2.0, frequency_penalty=2.0).id == 1
    made_twice = {"history": [0, 1, 1], "prompt_length": 1, "position": 3}
    assert sampled(**made_twice, presence_penalty=0.15).id == 1
    assert sampled(**made_twice, presence_penalty=0.25).id == 7
    assert sampled(**made_twice, frequency_penalty=0.15).id == 7
    assert sampled(LOGITS - 5, **in_prompt, repetition_penalty=1.2).id == 7


def test_stop_tokens_wait_for_min_tokens():
    rules = {"min_tokens": 2, "stop_tokens": frozenset([1])}
    assert [sampled(position=position, **rules).id for position in (1, 2, 3)] == [7, 7, 1]


def test_logprobs_are_the_models_own():
    token = sampled(temperature=0.3, logit_bias=LogitBias.of({6: 100.0}), logprobs=2)
    expected = torch.from_numpy(LOGITS).log_softmax(-1).tolist()
    assert (token.id, token.logprob) == (6, pytest.approx(expected[6]))
    assert token.alternatives == ((1, pytest.approx(expected[1])), (7, pytest.approx(expected[7])))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(poison):
    assert sampled(np.array([1, poison, 2], np.float32)) is None


def test_no_noise_lets_a_hopeless_token_win():
    logits = np.full(2**17, -45, np.float32)
    logits[7] = 0
    assert {sampled(logits, position, temperature=1.0).id for position in range(400)} == {7}
