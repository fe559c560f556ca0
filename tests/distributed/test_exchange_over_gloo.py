"""The expert exchange among four real ranks, against transformers."""

import pytest
import torch

from splitserve.layout import Layout, RankCoords
from tests.kernels.test_triton_model import Fp8Inputs
from tests.support.checkpoints import (
    TOLERANCE,
    make_checkpoint,
    read_tensors,
    reference_logprobs,
    reference_model,
    write_tensors,
)
from tests.support.client import random_prompt
from tests.support.gloo_ranks import Case, run_on_ranks

pytestmark = pytest.mark.full

# The third replica is idle, and the first fills its graph.
SEQUENCE_COUNTS = [6, 4, 0, 5]
DECODED = 4
# Each has a routing, a layout, the size of a pool, and the rows that are sent to each pool.
ROOMY = {
    "room for all": ("even", "dp=4", 1, None),
    "one rank, room for all": ("one rank", "dp=4", 1, None),
    "pooled": ("even", "dp=4", 2, 11),
    "pooled slices": ("even", "dp=2,tp=2,ep=2", 2, None),
}
TIGHT = {
    "tight": ("even", "dp=4", 1, 1),
    "one rank": ("one rank", "dp=4", 1, 5),
    "one rank, pooled": ("one rank", "dp=4", 2, 9),
    "one rank, slices": ("one rank", "dp=2,tp=2,ep=2", 1, 2),
    "one rank, pipeline": ("one rank", "dp=2,pp=2", 1, 5),
}


def sequences(counts, length):
    return [
        [random_prompt(length, f"{replica} {index}") for index in range(count)]
        for replica, count in enumerate(counts)
    ]


def route_all_to_first_rank(folder):
    """Every token then chooses experts 0 and 1, with weights that still differ."""
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensor[:2] = 10
    write_tensors(folder, tensors)
    return folder


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folders = {
        "even": make_checkpoint(tmp_path_factory.mktemp("even")),
        "one rank": route_all_to_first_rank(make_checkpoint(tmp_path_factory.mktemp("one"))),
    }
    made = {}
    for name, (routing, layout, pool, capacity) in (ROOMY | TIGHT).items():
        tokens = sequences(SEQUENCE_COUNTS[: Layout.parse(layout).dp], length=4 + DECODED)
        made[name] = Case(folders[routing], layout, tokens, DECODED, pool, capacity)
    return made


@pytest.fixture(scope="module")
def outcomes(cases, tmp_path_factory):
    return run_on_ranks(cases, tmp_path_factory.mktemp("ranks"))


def gaps(case, outcomes, judge=None):
    """Each sequence's largest difference from transformers' logprobs."""
    found = []
    for rank, outcome in enumerate(outcomes):
        if outcome.logprobs is not None:
            replica = RankCoords(Layout.parse(case.layout), rank).replica
            for index, tokens in enumerate(case.sequences[replica]):
                expected = reference_logprobs(judge or case.folder, tokens)[-case.decoded - 1 :]
                found.append((outcome.logprobs[:, index] - expected).abs().max())
    assert len(found) == sum(map(len, case.sequences))
    return torch.stack(found)


@pytest.mark.parametrize("name", ROOMY)
def test_steps_that_have_room_match_transformers_at_the_first_try(cases, outcomes, name):
    assert gaps(cases[name], outcomes[name]).max() <= TOLERANCE
    assert not any(any(outcome.overflows) for outcome in outcomes[name])


@pytest.mark.parametrize("name", TIGHT)
def test_steps_that_overflow_drop_no_token(cases, outcomes, name):
    assert gaps(cases[name], outcomes[name]).max() <= TOLERANCE
    # Every rank learns of each overflow. After the second, one step skips its graph.
    assert [outcome.overflows for outcome in outcomes[name]] == [[True] * 3] * 4


@pytest.mark.slow
def test_tritons_kernels_send_fp8_and_match_transformers_rounding_alike(fp8_checkpoints, tmp_path):
    """An input that rounds the other way moves a logprob by 0.1, so the median is judged."""
    folder, dequantised = fp8_checkpoints
    tokens = sequences([3, 2, 0, 2], length=2)
    case = Case(folder, "dp=4", tokens, decoded=1, pool=2, capacity=5, uses_triton=True)
    outcomes = run_on_ranks({"fp8": case}, tmp_path)["fp8"]
    assert all(outcome.sent_types == {torch.float8_e4m3fn} for outcome in outcomes)
    assert all(outcome.overflows == [False] for outcome in outcomes)

    judge = reference_model(dequantised)
    judge.set_experts_implementation("eager")
    with Fp8Inputs(judge):
        assert gaps(case, outcomes, dequantised).median() <= TOLERANCE
