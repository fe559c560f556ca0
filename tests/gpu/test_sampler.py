"""The device's sampler against the host's, which is tested against transformers."""

from dataclasses import replace

import pytest
import torch

from splitserve.engine.sampling_params import LogitBias, SampledToken, SampleRequest, SamplingParams
from splitserve.executor import device_penalties, host_sampler
from splitserve.executor.device_penalties import DevicePenalties
from splitserve.executor.device_sampler import DeviceSampler
from splitserve.kernels.gpu.local import local_kernels
from splitserve.kernels.memory import upload
from tests.support.kernels import first_by_default

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 1.8, -9.0])


def request(position=1, prompt_length=0, history=(), allowed=None, given=None, **settings):
    params = SamplingParams(max_tokens=9, **settings)
    return SampleRequest(
        params, position, prompt_length, list(history), allowed=allowed, given=given
    )


def on_device(logits, requests):
    kernels = local_kernels(torch.float32)
    sampler = DeviceSampler(kernels.runtime, *logits.shape)
    collect = sampler.start(logits.to(kernels.device), requests)
    wait = kernels.runtime.fence()
    wait()
    return collect()


def sampled_ids(requests):
    """Samples each request from LOGITS."""
    return [token.id for token in on_device(LOGITS.repeat(len(requests), 1), requests)]


def test_rows_that_share_a_bias_get_it_and_it_is_uploaded_once(monkeypatch):
    uploaded_sizes = []

    def counting_upload(values, dtype, device):
        uploaded_sizes.append(len(values))
        return upload(values, dtype, device)

    monkeypatch.setattr(device_penalties, "upload", counting_upload)
    shared = LogitBias.of({token: 12.0 * token for token in range(len(LOGITS))})
    biases = [shared, None, LogitBias.of({2: 9.0}), shared]
    assert sampled_ids([request(logit_bias=bias) for bias in biases]) == [8, 1, 2, 8]
    assert uploaded_sizes.count(len(LOGITS)) == 2


def test_kept_counts_follow_a_sequence_through_rejected_drafts_and_the_loss_of_its_row():
    kernels = local_kernels(torch.float32)
    penalties = DevicePenalties(kernels.runtime.penalty_kernel, kernels.device, 2, len(LOGITS))
    params = SamplingParams(
        max_tokens=9,
        min_tokens=2,
        stop_tokens=frozenset({0, 3}),
        presence_penalty=0.3,
        frequency_penalty=0.2,
        repetition_penalty=1.5,
        logit_bias=LogitBias.of({2: 4.0}),
    )
    latest = torch.tensor([5, 1], device=kernels.device)

    def check(admission, history, tails, pending_sample=None):
        requests = [
            SampleRequest(
                params, len(history) + len(tail), 2, history, None, None, tail, pending_sample
            )
            for tail in tails
        ]
        requests = [request(), *(replace(each, admission=admission) for each in requests)]
        logits = LOGITS.repeat(len(requests), 1).to(kernels.device)
        scores = penalties.apply(logits, requests, latest).cpu()
        for row, each in zip(scores, requests, strict=True):
            resolved = each.resolved([SampledToken(5), SampledToken(1)])
            expected = host_sampler._adjusted(LOGITS.numpy(), resolved)
            torch.testing.assert_close(row, torch.from_numpy(expected))

    check(1, [1, 6], tails=[(), (7,), (7, 7)])
    check(1, [1, 6, 7, 3], tails=[(0,)], pending_sample=1)
    check(2, [4, 4, 4], tails=[()])
    check(3, [8, 0], tails=[()])
    check(1, [1, 6, 7, 3, 1], tails=[()])


def test_greedy_rows_equal_the_hosts_with_penalties_bias_bans_and_logprobs():
    logits = torch.randn(6, 5000)
    logits[5, 4321] = torch.nan
    best = logits.topk(3).indices.tolist()
    # The penalised rows have seen their three best tokens, and the second best twice.
    histories = [[*tokens, tokens[1]] for tokens in best]
    settings = [
        {"logprobs": 3},
        {"logit_bias": LogitBias.of({4999: 9.0, best[1][0]: 1.0}), "logprobs": 0},
        {"repetition_penalty": 3.0, "history": histories[2]},
        {
            "presence_penalty": 1.0,
            "frequency_penalty": 1.0,
            "logprobs": 20,
            "history": histories[3],
        },
        {"min_tokens": 5, "stop_tokens": frozenset(best[4][:2])},
        {},
    ]
    requests = [request(position=4, prompt_length=1, **each) for each in settings]
    *samples, not_a_number = on_device(logits, requests)
    assert not_a_number is None
    for row, actual in enumerate(samples):
        expected = host_sampler.sample(logits[row].numpy(), requests[row])
        assert actual.id == expected.id
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert dict(actual.alternatives) == pytest.approx(dict(expected.alternatives), abs=1e-5)


@pytest.mark.full
def test_samples_follow_the_distribution_and_depend_only_on_seed_and_position():
    requests = [
        request(position, temperature=0.7, seed=seed)
        for position in range(150)
        for seed in (2**64 - 1, 2**64 - 2)
    ]
    tokens = sampled_ids(requests)
    frequencies = torch.tensor(tokens).bincount(minlength=len(LOGITS)) / len(requests)
    assert (frequencies - (LOGITS / 0.7).softmax(0)).abs().max() < 0.07
    # The last nine give the same tokens in another batch, and in reverse order.
    assert sampled_ids(requests[::-1][:9]) == tokens[::-1][:9]


@first_by_default(
    ("settings", "kept"),
    [
        ({"top_k": 3, "top_p": 0.7, "min_p": 0.1}, {1, 7}),
        ({"top_k": 2}, {1, 7}),
        ({"top_p": 0.0}, {1}),
        ({"top_p": 0.6}, {1, 7, 3}),
        ({"min_p": 0.7}, {1, 7}),
    ],
)
def test_top_k_top_p_and_min_p_keep_only_the_likeliest_tokens(settings, kept):
    requests = [request(position, temperature=1, **settings) for position in range(12)]
    assert set(sampled_ids(requests)) == kept


def test_masks_limit_the_choice_and_given_tokens_replace_it():
    tokens_2_4_and_8 = b"\x14\x01"
    requests = [
        request(logprobs=0, allowed=tokens_2_4_and_8),
        request(logprobs=0),
        request(logprobs=0, allowed=b"\0\0"),
        request(logprobs=0, given=6),
    ]
    masked, free, impossible, given = on_device(LOGITS.repeat(4, 1), requests)
    assert masked.id == 4
    assert free.id == 1
    assert impossible is None
    assert given.id == 6
    assert given.logprob == pytest.approx(float(LOGITS.log_softmax(0)[6]), abs=1e-5)
