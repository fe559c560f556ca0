"""The native products under `--dtype bfloat16`, whose inputs some processors round to it."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import silu

from splitserve.kernels.cpu.kernels import CpuKernels
from splitserve.kernels.cpu.library import usable_instruction_sets
from splitserve.kernels.reference.kernels import ReferenceKernels
from tests.kernels.test_cpu import agree
from tests.support.kernels import GATES, random_bias


@pytest.fixture(params=usable_instruction_sets())
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(request.param, torch.bfloat16, threads=3)


def as_multiplied(kernels, x):
    """What a product makes of its inputs on this processor."""
    rounds = False
    if kernels.name == "native avx512" and x.shape[-1] % 2 == 0:
        processor = Path("/proc/cpuinfo").read_text()
        rounds = "AuthenticAMD" in processor and "avx512_bf16" in processor
    return x.bfloat16().float() if rounds else x


def random_matrix(outputs, inputs):
    return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()


@pytest.mark.parametrize("gated", [False, True])
def test_a_product_errs_only_by_the_rounding_of_its_inputs(kernels, gated):
    for outputs, inputs in [(1, 2), (7, 5), (33, 18), (64, 64), (97, 130), (200, 1500)]:
        matrix = random_matrix(2 * outputs if gated else outputs, inputs)
        weight = kernels.pack([matrix], gated=gated)
        for rows in [*range(14), 50, 131]:
            x = torch.randn(rows, inputs + 3)[:, 3:]
            expected = as_multiplied(kernels, x) @ matrix.float().T
            if gated:
                expected = silu(expected[:, :outputs]) * expected[:, outputs:]
            agree(kernels.linear(x, weight), expected)


def test_each_head_is_multiplied_by_its_own_inputs(kernels):
    matrices = [random_matrix(37, 22) for _ in range(5)]
    x = torch.randn(9, 5, 30)[..., :22]
    expected = torch.einsum(
        "thi,hoi->tho", as_multiplied(kernels, x), torch.stack(matrices).float()
    )
    agree(kernels.linear_per_head(x, kernels.pack(matrices, 5)), expected)


def test_a_row_depends_on_no_other_and_keeps_its_nan(kernels):
    weight = kernels.pack([random_matrix(100, 300)])
    x = torch.randn(70, 300)
    x[39, 299] = torch.nan
    x[40, 7] = torch.inf
    y = kernels.linear(x, weight)
    assert not y[39:41].isfinite().any()
    for row in (38, 41):
        assert torch.equal(y[row : row + 1], kernels.linear(x[row : row + 1], weight))


@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_each_expert_gets_its_own_tokens(kernels, tokens):
    gate_ups = [random_matrix(48, 50) for _ in range(6)]
    downs = [random_matrix(50, 24) for _ in range(6)]
    x = torch.randn(tokens, 50)
    chosen = torch.rand(tokens, 6).topk(2).indices.int()
    weights = torch.rand(tokens, 2)
    expected = torch.zeros(tokens, 50)
    for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        inner = kernels.linear(x, kernels.pack([gate_up], gated=True))
        share = (weights * (chosen == expert)).sum(1, keepdim=True)
        expected += share * kernels.linear(inner, kernels.pack([down]))
    actual = torch.zeros(tokens, 50)
    packed = kernels.pack(gate_ups, 6, gated=True), kernels.pack(downs, 6)
    kernels.add_experts(actual, x, chosen, weights, *packed)
    agree(actual, expected)


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_experts_are_chosen_from_inputs_that_are_not_rounded(kernels, gate):
    reference = ReferenceKernels(torch.float32)
    matrix = random_matrix(20, 50)
    x = torch.randn(100, 50)
    bias = random_bias(gate)
    agree(
        kernels.choose_experts(x, kernels.pack([matrix]), bias, gate),
        reference.choose_experts(x, reference.pack([matrix]), bias, gate),
    )
