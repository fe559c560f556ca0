"""Top-k and top-p on a vocabulary of many steps: what they keep, and how much they read."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from splitserve.engine.sampling_params import SamplingParams
from splitserve.executor.host_sampler import _least_weight
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels
from splitserve.kernels.gpu.source.sampling import least_kept
from tests.support.kernels import first_by_default

STEP = 512
VOCABULARY = 7 * STEP - 83
R1_VOCABULARY = 129_280
SCORES = {
    "peaked": lambda: 5 * torch.randn(VOCABULARY),
    "flat": lambda: torch.randn(VOCABULARY),
    "far below the best": lambda: torch.cat([torch.tensor([40.0]), torch.randn(VOCABULARY - 1)]),
    "mostly masked": lambda: torch.randn(VOCABULARY).where(torch.rand(VOCABULARY) < 0.01, -1e9),
    "best in one lane": lambda: torch.randn(VOCABULARY) + 6 * (torch.arange(VOCABULARY) % STEP < 1),
}
FILTERS = [
    {"top_k": 300, "top_p": 0.9, "min_p": 1e-7},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 2 * VOCABULARY},
    {"top_p": 0.0},
    {"top_p": 0.5},
    {"top_p": 0.99},
    {"top_p": 0.8, "min_p": 0.05},
]


@triton.jit
def find_least_weight(scores, vocabulary, max_score, settings, lists, out, STEP: tl.constexpr):
    row = (scores, vocabulary, max_score, tl.load(settings))
    tl.store(out, least_kept(row, lists, settings, STEP).to(tl.float32, bitcast=True))


def settings_of(params, device):
    return torch.tensor([1.0, params.min_p, params.top_k, params.top_p], device=device)


def check_kept_tokens(kernels, scores, **filters):
    params = SamplingParams(max_tokens=1, temperature=1, **filters)
    least = torch.zeros(1, device=kernels.device)
    kernels.launch(
        find_least_weight,
        grid=(1,),
        scores=scores.to(kernels.device),
        vocabulary=VOCABULARY,
        max_score=float(scores.max()),
        settings=settings_of(params, kernels.device),
        lists=least.new_empty(VOCABULARY + STEP, dtype=torch.int32),
        out=least,
        STEP=STEP,
    )
    weights = (scores - scores.max()).exp().numpy()
    expected = weights >= _least_weight(weights[weights > 0], params)
    # The kernel's exponential may differ in its last bits. No two weights are as close as that.
    actual = weights.astype(float) >= float(least) * (1 - 5e-6)
    assert actual.sum() == expected.sum()


@first_by_default("kind", SCORES)
@first_by_default("filters", FILTERS)
def test_the_filters_keep_the_tokens_that_the_hosts_sort_keeps(kind, filters):
    check_kept_tokens(local_kernels(torch.float32), SCORES[kind](), **filters)


@first_by_default("filters", [{"top_k": 40}, {"top_p": 0.7}])
@first_by_default("spread", [2, 0])
def test_tokens_that_tie_are_kept_together(filters, spread):
    scores = (spread * torch.randn(VOCABULARY)).round()
    check_kept_tokens(local_kernels(torch.float32), scores, **filters)


def sample(scores, positions, **filters):
    kernels = local_kernels(torch.float32)
    settings = settings_of(SamplingParams(max_tokens=1, **filters), kernels.device)
    seeds = torch.tensor([[7, position] for position in positions], device=kernels.device)
    rows = len(positions)
    return kernels.sample(
        scores.repeat(rows, 1).to(kernels.device), settings.repeat(rows, 1), seeds
    )


@pytest.mark.full
def test_a_filter_draws_what_masking_the_other_tokens_would():
    scores = torch.randn(13_000)
    masked = scores.where(scores >= scores.topk(5000).values[-1], -torch.inf)
    tokens = sample(scores, range(6), top_k=5000)
    assert len(tokens.unique()) == 6
    assert torch.equal(tokens, sample(masked, range(6)))


@pytest.mark.skipif(not IS_INTERPRETED, reason="only the interpreter can count loads")
@first_by_default(
    ("filters", "deviation", "most_passes"),
    [({"top_p": 0.95}, 4, 5), ({"top_k": 50, "top_p": 0.95}, 4, 7), ({"top_p": 0.95}, 1, 12)],
)
def test_the_filters_read_r1s_vocabulary_a_few_times(monkeypatch, filters, deviation, most_passes):
    load = interpreter_builder.create_masked_load
    scores_read = []

    def counting_load(pointers, mask, *arguments):
        if pointers.get_element_ty() == tl.float32:
            scores_read.append(mask.data.sum())
        return load(pointers, mask, *arguments)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counting_load)
    sample(deviation * torch.randn(R1_VOCABULARY), [0], **filters)
    assert 1 < sum(scores_read) / R1_VOCABULARY <= most_passes
