"""Every native kernel, in every instruction set that runs here, against plain torch."""

import pytest
import torch
from torch.testing import assert_close

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.cpu.kernels import CpuKernels
from splitserve.kernels.cpu.library import usable_instruction_sets
from splitserve.kernels.formats.fp8 import fp8_entry_bytes
from splitserve.kernels.formats.fp8_matrix import FP8, decode_entries
from splitserve.kernels.formats.integer import INT4_FORMAT, INT8_FORMAT, INT_GROUP
from splitserve.kernels.formats.integer_matrix import IntMatrix, quantise
from splitserve.kernels.reference.kernels import ReferenceKernels
from tests.support.family_kernels import CHECKS, Comparison
from tests.support.kernels import (
    GATES,
    Weights,
    every_fp8_number,
    paged_contexts,
    random_bias,
    random_matrices,
    unscaled,
)

reference = ReferenceKernels(torch.float32)
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
all_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8], ids=str)
TOLERANCE = 2e-5


def builds():
    """`make test` runs the fastest instruction set on three threads, and `test-full` the rest."""
    instruction_sets = usable_instruction_sets()
    for name in instruction_sets:
        for threads in (1, 3):
            is_default = name == instruction_sets[-1] and threads == 3
            yield pytest.param((name, threads), marks=[] if is_default else [pytest.mark.full])


@pytest.fixture(params=list(builds()), ids=str)
def native(request):
    torch.manual_seed(0)
    instruction_set, threads = request.param
    return CpuKernels(instruction_set, torch.float32, threads)


def agree(actual, expected):
    assert_close(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


def random_weight(native, groups, outputs, inputs, dtype=torch.bfloat16, gated=False):
    # Gated FP8 matrices begin inside a block, and so does every group after the first.
    first = 27 if gated else 0
    matrices = random_matrices(groups, outputs, inputs, dtype, gated=gated, first=first, step=50)
    return Weights(native.pack(matrices, groups, gated), reference.pack(matrices, groups, gated))


def test_the_native_kernels_were_built():
    assert "portable" in usable_instruction_sets()


@all_types
@pytest.mark.parametrize("gated", [False, True])
def test_linear(native, dtype, gated):
    for outputs, inputs in [(1, 1), (7, 5), (64, 64), (97, 131), (200, 1500)]:
        weight = random_weight(native, 1, outputs, inputs, dtype, gated)
        for rows in [*range(14), 50, 131]:
            x = torch.randn(rows, inputs + 3)[:, 3:]
            agree(native.linear(x, weight.tested), reference.linear(x, weight.reference))


def test_a_rows_product_does_not_depend_on_its_batch(native):
    weight = random_weight(native, 1, 100, 300).tested
    x = torch.randn(70, 300)
    assert torch.equal(native.linear(x, weight)[41:42], native.linear(x[41:42], weight))


@pytest.mark.parametrize("int_format", [INT8_FORMAT, INT4_FORMAT], ids=["int8", "int4"])
@pytest.mark.parametrize("gated", [False, True])
def test_integer_products(native, int_format, gated):
    for outputs, inputs in [(1, 1), (7, 5), (64, 64), (97, 131), (200, 1500)]:
        plain = random_matrices(1, outputs, inputs, torch.float32, gated)[0]
        matrices = [quantise(plain, int_format, native.device)]
        weight = Weights(native.pack(matrices, 1, gated), reference.pack(matrices, 1, gated))
        for rows in [*range(14), 50, 131]:
            x = torch.randn(rows, inputs + 3)[:, 3:]
            agree(native.linear(x, weight.tested), reference.linear(x, weight.reference))


@pytest.mark.parametrize("instruction_set", usable_instruction_sets())
@pytest.mark.parametrize("int_format", [INT8_FORMAT, INT4_FORMAT], ids=["int8", "int4"])
def test_integer_products_for_bfloat16_round_their_inputs_to_twice_the_bits(
    instruction_set, int_format
):
    torch.manual_seed(0)
    kernels = CpuKernels(instruction_set, torch.bfloat16, threads=3)
    matrix = quantise(torch.randn(97, 5 * INT_GROUP) / 12, int_format, kernels.device)
    weight = kernels.pack([matrix])
    unit = 2 ** (2 * int_format.bits - 1)
    for rows in (1, 50):
        # Each input is up to 0.4 of a step from a code, and each group's largest is the last code.
        codes = torch.randint(2 - unit, unit - 1, (rows, 5 * INT_GROUP)).float()
        x = codes + 0.8 * (torch.rand_like(codes) - 0.5)
        codes[:, ::INT_GROUP] = 1 - unit
        x[:, ::INT_GROUP] = 1 - unit
        y = kernels.linear(x / unit, weight)
        assert torch.equal(y, kernels.linear(codes / unit, weight))
        agree(y, codes / unit @ matrix.to(torch.float32).T)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_overflow_a_four_bit_products_short_sums(native, sign):
    values = torch.full((3, INT_GROUP), 0xFF, dtype=torch.uint8)
    matrix = IntMatrix(values, torch.ones(3, 2).bfloat16(), INT4_FORMAT, 2 * INT_GROUP)
    y = native.linear(torch.full((5, 2 * INT_GROUP), 127.0 * sign), native.pack([matrix]))
    assert (y == sign * 7 * 127 * 2 * INT_GROUP).all()


def test_in_an_integer_product_a_row_depends_on_no_other_and_keeps_its_nan(native):
    weight = native.pack([quantise(torch.randn(100, 300), INT4_FORMAT, native.device)])
    x = torch.randn(70, 300)
    x[38] = 0
    x[39, 299] = torch.nan
    x[40, 7] = torch.inf
    y = native.linear(x, weight)
    assert not y[38].any()
    assert not y[39:41].isfinite().any()
    assert torch.equal(y[41:42], native.linear(x[41:42], weight))


def test_activation_survives_extreme_inputs(native):
    identity = torch.eye(1).repeat(2, 1)
    x = torch.tensor([[-1e4], [-90.0], [-20.0], [0.0], [20.0], [90.0], [1e4]])
    agree(native.linear(x, native.pack([identity], gated=True)), torch.nn.functional.silu(x) * x)


def test_linear_per_head(native):
    weight = random_weight(native, 5, 37, 21)
    x = torch.randn(9, 5, 30)[..., :21]
    agree(native.linear_per_head(x, weight.tested), reference.linear_per_head(x, weight.reference))


@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm(native, adds):
    x = torch.randn(70, 90)[:, :77]
    weight = torch.rand(77)
    addend = torch.randn(70, 77) if adds else None
    reference_x = x.clone()
    agree(
        native.rms_norm(x, weight, 1e-3, addend),
        reference.rms_norm(reference_x, weight, 1e-3, addend),
    )
    agree(x, reference_x)


@both_types
def test_rope_and_cache(native, dtype):
    q = torch.randn(40, 3, 16)
    kv = torch.randn(40, 27)
    norm = torch.rand(21)
    cos_sin = torch.rand(40, 3, 2)
    slots = torch.randperm(64)[:40]
    results = []
    for backend in (native, reference):
        rotated = q.clone()
        cache = torch.zeros(8, 2, 8, 27, dtype=dtype)
        backend.rope_and_cache(rotated, kv, norm, 1e-6, cos_sin, cache[:, 1], slots)
        results.append((rotated, cache))
    assert_close(*results)


@all_types
@pytest.mark.parametrize("heads", [1, 9, 16, 40])
@pytest.mark.parametrize(
    "spans",
    [
        [(700, 1)],
        [(0, 1), (530, 1)],
        [(15, 1), (16, 1), (60, 9)],
        # The first has a tile of several tokens that is split, and the second has the widest bands.
        [(0, 3), (700, 2)],
        [(0, 110), (90, 61), (5, 1)],
    ],
    ids=str,
)
def test_absorbed_attention(native, dtype, heads, spans):
    cache, metadata = paged_contexts(spans, 37, 6, dtype)
    q = torch.randn(len(metadata.positions), heads, 43)
    arguments = q[..., :37].contiguous(), q[..., 37:], cache, metadata, 0.3
    agree(native.absorbed_attention(*arguments), reference.absorbed_attention(*arguments))


@all_types
@pytest.mark.parametrize(("latent", "rope"), [(512, 64), (165, 40), (130, 70)])
def test_absorbed_attention_on_entries_of_several_slices(native, dtype, latent, rope):
    cache, metadata = paged_contexts([(130, 1), (7, 2)], latent, rope, dtype)
    q = torch.randn(len(metadata.positions), 20, latent + rope)
    arguments = q[..., :latent].contiguous(), q[..., latent:], cache, metadata, 0.05
    agree(native.absorbed_attention(*arguments), reference.absorbed_attention(*arguments))


@both_types
@pytest.mark.parametrize("width", [80, 128])
def test_grouped_attention_on_heads_of_several_slices(native, dtype, width):
    cache, metadata = paged_contexts([(130, 1), (7, 9)], 2 * 2 * width, 0, dtype)
    q = torch.randn(len(metadata.positions), 6, width)
    arguments = q, cache.unflatten(2, (2, 2 * width)), metadata, 0.1
    agree(native.grouped_attention(*arguments), reference.grouped_attention(*arguments))


@all_types
def test_expanded_attention(native, dtype):
    cache, metadata = paged_contexts([(0, 1), (0, 33), (500, 70), (16, 300)], 37, 6, dtype)
    key_up = random_weight(native, 3, 11, 37, dtype)
    value_up = random_weight(native, 3, 19, 37, dtype)
    q = torch.randn(len(metadata.positions), 3, 17)
    agree(
        native.expanded_attention(q, key_up.tested, value_up.tested, cache, metadata, 0.3),
        reference.expanded_attention(q, key_up.reference, value_up.reference, cache, metadata, 0.3),
    )


def for_bfloat16(native):
    return CpuKernels(native.name.split()[-1], torch.bfloat16, threads=3)


def errs_less_than_bfloat16(actual, attend, q):
    """bfloat16 would round at least the queries and the result."""
    expected = attend(q)
    bound = attend(q.bfloat16().float()).bfloat16().float() - expected
    assert (actual - expected).norm() < bound.norm() / 2
    assert (actual - expected).abs().max() < bound.abs().max()


# With no sharpness every key has the same weight, and with much one key has nearly all.
any_sharpness = pytest.mark.parametrize("sharpness", [0, 0.1, 3])
# A trained model's RoPE keys may be far larger than its latents.
any_rope_size = pytest.mark.parametrize("rope_size", [1, 1024])


@any_sharpness
@any_rope_size
@pytest.mark.parametrize(("nope", "value_width"), [(11, 19), (128, 128)])
def test_expanded_attention_for_bfloat16(native, nope, value_width, sharpness, rope_size):
    kernels = for_bfloat16(native)
    spans = [(0, 1), (0, 33), (500, 70), (16, 300)]
    cache, metadata = paged_contexts(spans, 37, 6, torch.bfloat16)
    key_up = random_weight(kernels, 3, nope, 37)
    value_up = random_weight(kernels, 3, value_width, 37)
    q = torch.randn(len(metadata.positions), 3, nope + 6)
    cache[..., 37:] *= rope_size
    q[..., nope:] /= rope_size
    rest = cache, metadata, sharpness

    def attend(queries):
        return reference.expanded_attention(queries, key_up.reference, value_up.reference, *rest)

    actual = kernels.expanded_attention(q, key_up.tested, value_up.tested, *rest)
    errs_less_than_bfloat16(actual, attend, q)


@any_sharpness
@any_rope_size
@pytest.mark.parametrize(("latent", "rope", "heads"), [(512, 64, 20), (32, 6, 3), (64, 0, 40)])
@pytest.mark.parametrize("spans", [[(700, 1)], [(0, 1), (130, 1), (7, 30)]], ids=["split", "batch"])
def test_absorbed_attention_for_bfloat16(native, spans, latent, rope, heads, sharpness, rope_size):
    cache, metadata = paged_contexts(spans, latent, rope, torch.bfloat16)
    q = torch.randn(len(metadata.positions), heads, latent + rope)
    cache[..., latent:] *= rope_size
    q[..., latent:] /= rope_size

    def attend(queries, kernels=reference):
        parts = queries[..., :latent].contiguous(), queries[..., latent:]
        return kernels.absorbed_attention(*parts, cache, metadata, sharpness)

    errs_less_than_bfloat16(attend(q, for_bfloat16(native)), attend, q)


def test_rounded_attention_survives_extreme_vectors_and_keeps_a_nan_to_its_query(native):
    """One element has all of a vector's length, which gives the largest code and product."""
    kernels = for_bfloat16(native)
    cache, metadata = paged_contexts([(40, 60)], 8, 2, torch.bfloat16)
    cache[...] = -1e4 * torch.eye(10)[0]
    identity = kernels.pack([torch.eye(8)])
    q = -1e4 * torch.eye(10)[0].expand(60, 1, 10).contiguous()
    q[3] = 0
    q[7, 0, 5] = torch.nan
    expected = cache[0, 0, :8].float().repeat(60, 1, 1)
    expected[7] = torch.nan
    actual = kernels.expanded_attention(q, identity, identity, cache, metadata, 1)
    assert_close(actual, expected, rtol=2**-9, atol=0, equal_nan=True)


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_route(native, gate):
    weight = random_weight(native, 1, 20, 50)
    x = torch.randn(100, 50)
    bias = random_bias(gate)
    agree(
        native.choose_experts(x, weight.tested, bias, gate),
        reference.choose_experts(x, weight.reference, bias, gate),
    )


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_nan_is_routed_to_experts_that_exist(native, gate):
    weight = random_weight(native, 1, 20, 50).tested
    chosen, _ = native.choose_experts(torch.full((2, 50), torch.nan), weight, torch.zeros(20), gate)
    assert 0 <= chosen.min() <= chosen.max() < 20


@all_types
@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_experts(native, dtype, tokens):
    gate_up = random_weight(native, 6, 23, 50, dtype, gated=True)
    down = random_weight(native, 6, 50, 23, dtype)
    x = torch.randn(tokens, 50)
    weights = torch.rand(tokens, 2)
    shared = torch.randn(tokens, 50)
    experts_with_gaps = torch.tensor([0, 1, -1, 4, 5], dtype=torch.int32)
    chosen = experts_with_gaps[torch.rand(tokens, 5).topk(2).indices]
    actual = shared.clone()
    expected = shared.clone()
    native.add_experts(actual, x, chosen, weights, gate_up.tested, down.tested)
    reference.add_experts(expected, x, chosen, weights, gate_up.reference, down.reference)
    agree(actual, expected)


def test_checksums_agree_and_notice_every_flipped_bit_and_a_swap(native):
    block = torch.randint(256, (168,), dtype=torch.uint8)
    # Row 0 is the block itself, row 1 has two words swapped, and each other has one bit flipped.
    pool = block.repeat(168 * 8 + 2, 1)
    for bit in range(168 * 8):
        pool[2 + bit, bit // 8] ^= 1 << (bit % 8)
    pool[1, :8] = block[:8].roll(4)
    blocks = torch.arange(len(pool))
    sums = native.checksums(pool, blocks, 0)
    assert torch.equal(sums, reference.checksums(pool, blocks, 0))
    assert sums[0] not in sums[1:]
    for backend in (native, reference):
        head = pool[:, :40].contiguous()
        tail = pool[:, 40:].contiguous()
        pieces = backend.checksums(head, blocks, 0) + backend.checksums(tail, blocks, 10)
        assert torch.equal(pieces, sums)


def test_every_fp8_value_is_widened_exactly(native):
    values = every_fp8_number()
    weight = native.pack([unscaled(values[:, None])])
    assert torch.equal(native.linear(torch.ones(1, 1), weight)[0], values.float())


def test_fp8_entries_round_as_torch_does(native):
    latent = 150
    rope = 6
    kv = torch.randn(64, latent + rope) * torch.logspace(-6, 0, latent + rope)
    results = []
    for backend in (native, reference):
        cache = torch.zeros(4, 16, fp8_entry_bytes(latent, rope), dtype=torch.uint8)
        q = torch.ones(64, 1, rope)
        cos_sin = torch.ones(64, 3, 2)
        backend.rope_and_cache(q, kv, torch.ones(latent), 1e-6, cos_sin, cache, torch.arange(64))
        results.append(decode_entries(cache.flatten(0, 1), latent))
    assert_close(*results, rtol=1e-5, atol=0)
    exact = reference.rms_norm(kv[:, :latent], torch.ones(latent), 1e-6)
    assert_close(results[0][:, :latent], exact, rtol=1 / 16, atol=1e-5)


def test_an_idle_replica_stores_no_rows_in_an_fp8_cache(native):
    cache = torch.zeros(1, 4, fp8_entry_bytes(64, 4), dtype=torch.uint8)
    for backend in (native, reference):
        backend.rope_and_cache(
            q=torch.zeros(0, 1, 8),
            kv=torch.zeros(0, 68),
            norm_weight=torch.ones(64),
            eps=1e-6,
            cos_sin=torch.zeros(0, 2, 2),
            cache=cache,
            slots=torch.zeros(0, dtype=torch.int64),
        )
    assert not cache.any()


def test_cache_offsets_past_32_bits(native):
    cache = torch.empty(2**31 + 1024, dtype=torch.bfloat16).as_strided((2, 4, 8), (2**31, 8, 1))
    q = torch.randn(1, 1, 8)
    kv = torch.randn(1, 8)
    cos_sin = torch.rand(1, 1, 2)
    native.rope_and_cache(q, kv, torch.ones(6), 1e-6, cos_sin, cache, torch.tensor([4]))
    metadata = make_attention_metadata([Chunk([0], 0, [1])], reference.device)
    only_value = native.absorbed_attention(
        q[..., :6].contiguous(), q[..., 6:], cache, metadata, 1.0
    )
    agree(only_value[0, 0], reference.rms_norm(kv[0, :6], torch.ones(6), 1e-6).bfloat16().float())


@pytest.mark.parametrize("name", CHECKS)
def test_the_other_families_kernels(native, name):
    CHECKS[name](Comparison(native, TOLERANCE))
