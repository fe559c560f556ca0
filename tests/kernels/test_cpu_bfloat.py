"""The native products with bfloat16 weights, which some processors pack into compact panels."""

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


def reads_compact_panels(kernels):
    if kernels.name != "native avx512":
        return False
    processor = Path("/proc/cpuinfo").read_text()
    return all(word in processor for word in ("AuthenticAMD", "avx512_bf16", "avx512vbmi"))


def as_multiplied(kernels, x):
    """What a product with ordinary weights makes of its inputs on this processor."""
    inputs = x.shape[-1]
    rounds = reads_compact_panels(kernels) and inputs % 2 == 0 and inputs > 2
    return x.bfloat16().float() if rounds else x


def random_matrix(outputs, inputs):
    return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()


def every_value():
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)


def with_outliers(values, outputs, inputs):
    """An ordinary matrix, with these values at random places."""
    matrix = random_matrix(outputs, inputs)
    matrix.view(-1)[torch.randperm(matrix.numel())[: len(values)]] = values
    return matrix


def wide_ranging(*shape):
    """These have too many exponents for a compact panel's codes, and none that overflows a sum."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-60, 60, shape)).bfloat16()


@pytest.mark.parametrize("inputs", [2, 4, 256, 1024])
def test_packing_keeps_every_bit_of_every_value(kernels, inputs):
    """Only among 1,024 inputs are the values sparse enough for the panels to be compact."""
    matrix = with_outliers(every_value(), max(2**16 // inputs, 8190), inputs)
    weight = kernels.pack([matrix])
    assert weight.is_compact[0] == (reads_compact_panels(kernels) and inputs == 1024)
    read = kernels.look_up(weight, torch.arange(len(matrix)))
    assert torch.equal(read.view(torch.int32), matrix.view(torch.int16).int() << 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("instruction_set", usable_instruction_sets())
def test_products_use_each_weight_exactly_whatever_its_size(instruction_set, dtype):
    torch.manual_seed(0)
    kernels = CpuKernels(instruction_set, dtype, threads=3)
    # Only the second group's last panel has too many outliers, so the others are packed again.
    matrices = [with_outliers(wide_ranging(60), 90, 150) for _ in range(3)]
    matrices[1][70:] = wide_ranging(20, 150)
    weight = kernels.pack(matrices, 3)
    is_compact = reads_compact_panels(kernels)
    assert weight.is_compact[:] == [is_compact, False, is_compact]
    identity = torch.eye(150)[:, None].repeat(1, 3, 1)
    expected = torch.stack(matrices).float().permute(2, 0, 1)
    for rows in [*range(1, 14), 150]:
        assert torch.equal(kernels.linear_per_head(identity[:rows], weight), expected[:rows])


def test_a_gated_product_uses_the_outliers_of_both_halves(kernels):
    matrix = with_outliers(wide_ranging(60).clamp(-1e6, 1e6), 2 * 45, 150)
    weight = kernels.pack([matrix], gated=True)
    assert weight.is_compact[0] == reads_compact_panels(kernels)
    gate, up = matrix.float().T.chunk(2, dim=1)
    agree(kernels.linear(torch.eye(150), weight), silu(gate) * up)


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


def test_plain_and_compact_experts_serve_side_by_side(kernels):
    gate_ups = [random_matrix(48, 50) for _ in range(4)]
    downs = [random_matrix(50, 24) for _ in range(4)]
    for matrix in (gate_ups[1], downs[2]):
        matrix[:, ::2] *= 2.0 ** -torch.randint(60, matrix[:, ::2].shape)
    compact = reads_compact_panels(kernels)
    packed = kernels.pack(gate_ups, 4, gated=True), kernels.pack(downs, 4)
    assert packed[0].is_compact[:] == [compact, False, compact, compact]
    assert packed[1].is_compact[:] == [compact, compact, False, compact]
    x = torch.randn(7, 50)
    expected = torch.zeros(7, 50)
    for gate_up, down in zip(gate_ups, downs, strict=True):
        inner = kernels.linear(x, kernels.pack([gate_up], gated=True))
        expected += kernels.linear(inner, kernels.pack([down]))
    actual = torch.zeros(7, 50)
    kernels.add_experts(actual, x, torch.arange(4).int().repeat(7, 1), torch.ones(7, 4), *packed)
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
