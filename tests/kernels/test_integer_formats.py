"""Rounding to 8 and 4 bits, and reading what compressed-tensors packs."""

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32

from splitserve.kernels.formats.integer import INT4_FORMAT, INT8_FORMAT, INT_GROUP
from splitserve.kernels.formats.integer_matrix import IntMatrix, quantise

CPU = torch.device("cpu")
both_formats = pytest.mark.parametrize("int_format", [INT8_FORMAT, INT4_FORMAT], ids=["8", "4"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rounded(matrix, int_format, **options):
    return quantise(matrix, int_format, CPU, **options).to(torch.float32)


@both_formats
@pytest.mark.parametrize("shape", [(1, 1), (3, 31), (70, 33), (2100, 64)], ids=str)
def test_a_matrix_of_any_shape_takes_its_planned_bytes_and_stays_near(int_format, shape):
    matrix = torch.randn(shape)
    result = quantise(matrix, int_format, CPU)
    assert result.shape == shape
    assert result.nbytes == int_format.compact_bytes(*shape)
    step = matrix.abs().amax(1, keepdim=True) / (int_format.offset - 1)
    most_steps = 0.51 if int_format.bits == 8 else 1.5
    assert ((result.to(torch.float32) - matrix).abs() <= most_steps * step).all()


def test_four_bits_lose_less_than_a_scale_that_is_taken_from_the_largest_weight():
    groups = torch.randn(4000, INT_GROUP)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales
    error = (rounded(groups, INT4_FORMAT) - groups).square().sum()
    assert error < 0.93 * (plain - groups).square().sum()


@both_formats
def test_zeros_stay_zero_and_nan_is_not_lost(int_format):
    matrix = torch.zeros(3, 2 * INT_GROUP)
    matrix[1, 0] = 1e-38
    matrix[2, 40] = torch.nan
    result = rounded(matrix, int_format)
    assert not result[:2].any()
    assert result[2, 40].isnan()


def test_square_groups_round_a_transpose_to_the_same_values():
    matrix = torch.randn(70, 100)
    transposed = rounded(matrix.T, INT8_FORMAT, square=True)
    assert torch.equal(rounded(matrix, INT8_FORMAT, square=True), transposed.T)


def test_any_shard_of_what_compressed_tensors_packs_reads_as_its_values():
    codes = torch.randint(-8, 8, (10, 4 * INT_GROUP), dtype=torch.int8)
    scales = torch.randn(10, 4).bfloat16()
    tensors = {"w": pack_to_int32(codes, num_bits=4), "w_scale": scales}
    expected = codes * scales.float().repeat_interleave(INT_GROUP, 1)
    for rows, columns in [(slice(None), slice(None)), (slice(3, 7), slice(32, 96))]:
        shard = IntMatrix.read(tensors.get, "w", rows, columns, transposed=False)
        assert torch.equal(shard.to(torch.float32), expected[rows, columns])
