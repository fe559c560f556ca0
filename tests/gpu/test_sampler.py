"""The device's sampler against the CPU's, which is tested against transformers."""

import pytest
import torch

from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.executor import host_sampler
from splitserve.executor.device_sampler import DeviceSampler
from splitserve.kernels.gpu.local import local_kernels

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 1.8, -9.0])


def on_device(logits, draws):
    kernels = local_kernels(torch.float32)
    collect = DeviceSampler(kernels.sample, kernels.device).start(logits.to(kernels.device), draws)
    kernels.runtime.fence()()
    return collect()


def test_greedy_rows_equal_the_cpus_with_penalties_bias_bans_and_logprobs():
    logits = torch.randn(6, 5000)
    logits[5, 4321] = torch.nan
    best = logits.topk(3).indices.tolist()
    settings = [
        {"logprobs": 3},
        {"logit_bias": {4999: 9.0, best[1][0]: 1.0}, "logprobs": 0},
        {"repetition_penalty": 3.0},
        {"presence_penalty": 1.0, "frequency_penalty": 1.0, "logprobs": 20},
        {"min_tokens": 5, "stop_tokens": frozenset(best[4][:2])},
        {},
    ]
    draws = [
        SampleRequest(SamplingParams(9, **s), 4, 1, b + b[1:2] if i in (2, 3) else [])
        for i, (s, b) in enumerate(zip(settings, best, strict=True))
    ]
    *answers, not_a_number = on_device(logits, draws)
    assert not_a_number is None
    for row, draw, ours in zip(logits.numpy(), draws, answers, strict=False):
        theirs = host_sampler.sample(row, draw)
        assert (ours.id, ours.logprob) == (theirs.id, pytest.approx(theirs.logprob, abs=1e-5))
        assert dict(ours.alternatives) == pytest.approx(dict(theirs.alternatives), abs=1e-5)


def test_draws_follow_the_distribution_and_depend_only_on_seed_and_position():
    draws = [
        SampleRequest(SamplingParams(9, temperature=0.7, seed=2**64 - 1 - i % 2), i // 2, 0, [])
        for i in range(300)
    ]
    tokens = [token.id for token in on_device(LOGITS.repeat(300, 1), draws)]
    shares = torch.tensor(tokens).bincount(minlength=len(LOGITS)) / 300
    assert (shares - (LOGITS / 0.7).softmax(0)).abs().max() < 0.07
    assert [token.id for token in on_device(LOGITS.repeat(9, 1), draws[:-10:-1])] == tokens[:-10:-1]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, {1, 7}),
        ({"top_p": 0.0}, {1}),
        ({"top_p": 0.6}, {1, 7, 3}),
        ({"min_p": 0.7}, {1, 7}),
        ({"top_k": 3, "top_p": 0.7, "min_p": 0.1}, {1, 7}),
    ],
    ids=str,
)
def test_cuts(settings, kept):
    draws = [
        SampleRequest(SamplingParams(9, temperature=1, **settings), i, 0, []) for i in range(12)
    ]
    assert {token.id for token in on_device(LOGITS.repeat(12, 1), draws)} == kept


def test_masks_and_given_tokens():
    plain = SamplingParams(9, logprobs=0)
    draws = [SampleRequest(plain, 1, 1, [], allowed=mask) for mask in (b"\x14\x01", None, b"\0\0")]
    draws.append(SampleRequest(plain, 1, 1, [], given=6))
    masked, free, impossible, given = on_device(LOGITS.repeat(4, 1), draws)
    assert (masked.id, free.id, impossible, given.id) == (4, 1, None, 6)
    assert given.logprob == pytest.approx(float(LOGITS.log_softmax(0)[6]), abs=1e-5)
