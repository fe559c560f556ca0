"""Every Triton kernel against plain torch, at sizes that no tile divides."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.expert_map import ExpertMap
from splitserve.kernels.formats.fp8 import FP8_BLOCK, fp8_entry_bytes
from splitserve.kernels.formats.fp8_matrix import FP8, decode_entries, quantised
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels, local_target
from splitserve.kernels.gpu.tiling import dense_tiling
from splitserve.kernels.sizes import ceil_div
from tests.support.family_kernels import CHECKS, Comparison
from tests.support.kernels import (
    GATES,
    every_fp8_number,
    first_by_default,
    nan_cache,
    paged_contexts,
    random_bias,
    random_matrices,
    unscaled,
)

DEVICE = "cpu" if IS_INTERPRETED else "cuda"
# The interpreter is wrong in bfloat16, so there float16 takes the 16-bit tiles and casts.
NARROW = torch.float16 if IS_INTERPRETED else torch.bfloat16
CARD_FP8 = local_target().fp8
# A form is the kind of FP8 in which a card multiplies FP8 weights. With None it widens them.
FP8_FORMS = ["e4m3", "e4m3fnuz", None] if IS_INTERPRETED else list(dict.fromkeys([CARD_FP8, None]))
MANY_EXPERTS_GATE = replace(GATES["group-limited"], experts=160, top_k=6, groups=8, top_groups=3)

both_types = first_by_default("dtype", [torch.float32, NARROW])
weight_forms = first_by_default("form", [*FP8_FORMS, "widened", "plain"])
cache_types = first_by_default("stored", [torch.bfloat16, FP8])


class Pair(Comparison):
    """The Triton kernels beside the reference. The form "plain" means unquantised weights.

    The form "widened" is the card's own, with inputs that are not rounded. In the other forms of
    FP8 they are rounded however few they are.
    """

    def __init__(self, dtype=torch.float32, form="plain", **target_changes):
        fp8 = CARD_FP8 if form in ("plain", "widened") else form
        rounds_inputs = form not in ("plain", "widened", None)
        target_changes = {"most_widened_rows": 0 if rounds_inputs else 999} | target_changes
        self.weight_type = dtype if form == "plain" else FP8
        self.uses_fp8_tensor_cores = rounds_inputs and not IS_INTERPRETED
        tolerance = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        if self.uses_fp8_tensor_cores:
            # Those cores add in about 14 bits.
            tolerance = max(tolerance, 2e-3)
        kernels = local_kernels(dtype, replace(local_target(), fp8=fp8, **target_changes))
        super().__init__(kernels, tolerance, fp8_inputs=rounds_inputs)

    def weights(self, groups, outputs, inputs, gated=False, first=27, step=0):
        matrices = random_matrices(
            groups, outputs, inputs, self.weight_type, gated=gated, first=first, step=step
        )
        return self.pack(matrices, gated=gated)


@both_types
@weight_forms
@first_by_default("gated", [True, False])
@first_by_default(
    ("rows", "outputs", "inputs", "first"),
    [(17, 97, 131, 27), (0, 7, 5, 27), (1, 7, 5, 27), (131, 144, 320, 64), (5, 256, 256, 128)],
)
def test_linear(dtype, form, gated, rows, outputs, inputs, first):
    # With one processor, every product fills the card, and so takes the tile that suits its rows.
    pair = Pair(dtype, form, processors=1)
    weight = pair.weights(1, outputs, inputs, gated=gated, first=first)
    x = pair.random(rows, inputs + 16)[:, 16:]
    pair.agree(
        pair.tested.linear(x, weight.tested), pair.reference.linear(x.float(), weight.reference)
    )


@both_types
@weight_forms
@first_by_default("rows", [20, 3, 70])
def test_a_product_whose_inputs_are_split_among_programs(dtype, form, rows):
    pair = Pair(dtype, form, processors=40)
    weight = pair.weights(1, 40, 1200, gated=True)
    shape = weight.tested.form.shape
    assert dense_tiling(pair.tested.target, shape, rows, FP8_BLOCK).splits > 2
    # A second product would go wrong if the first had left its counters set.
    for _ in range(2):
        x = pair.random(rows, 1200)
        actual = pair.tested.linear(x, weight.tested)
        pair.agree(actual, pair.reference.linear(x.float(), weight.reference))
    assert torch.equal(pair.tested.linear(x, weight.tested), actual)


@pytest.mark.skipif(IS_INTERPRETED, reason="only a GPU runs programs at the same time")
@pytest.mark.parametrize("rows", [1, 48, 200])
def test_programs_that_share_a_result_give_the_same_bits_in_every_run(rows):
    pair = Pair(NARROW, "widened", most_widened_rows=local_target().most_widened_rows)
    gate_up = pair.weights(1, 256, 7168, gated=True, first=0).tested
    down = pair.weights(1, 7168, 256, first=0).tested
    inputs = [pair.random(rows, 7168) for _ in range(2)]
    expected = [pair.tested.mlp(x, gate_up, down) for x in inputs]
    # The inputs alternate, so a sum that is read too early holds the other's numbers.
    results = [pair.tested.mlp(inputs[run % 2], gate_up, down) for run in range(2000)]
    assert all(torch.equal(result, expected[run % 2]) for run, result in enumerate(results))


@both_types
@first_by_default("form", FP8_FORMS)
@first_by_default(("rows", "processors"), [(20, 16), (140, 1)], ids=["split", "whole"])
def test_a_gated_product_rounds_its_result_as_a_separate_launch_would(
    dtype, form, rows, processors
):
    pair = Pair(dtype, form, processors=processors)
    gate_up = pair.weights(1, 150, 256, gated=True, first=0).tested
    down = pair.weights(1, 40, 150, first=0).tested
    x = pair.random(rows, 256)
    apart = pair.tested.linear(pair.tested.linear(x, gate_up), down)
    assert torch.equal(pair.tested.mlp(x, gate_up, down), apart)


@pytest.mark.skipif(not CARD_FP8, reason="the card has no FP8")
@both_types
def test_a_norm_rounds_its_result_only_for_enough_rows(dtype):
    pair = Pair(dtype, CARD_FP8, most_widened_rows=16)
    following = pair.weights(1, 8, 300, first=0).tested
    weight = torch.rand(300).to(DEVICE)
    x = pair.random(17, 300)
    plain = pair.tested.rms_norm(x, weight, 1e-3)
    assert torch.equal(pair.tested.rms_norm_for_fp8(x[:16], weight, 1e-3), plain[:16])

    fused = pair.tested.rms_norm_for_fp8(x, weight, 1e-3)
    apart = pair.tested.quantise(plain, following)
    assert torch.equal(fused.values, plain)
    assert torch.equal(fused.codes.view(torch.uint8), apart.codes.view(torch.uint8))
    assert torch.equal(fused.scales, apart.scales)


@weight_forms
def test_linear_per_head(form):
    pair = Pair(form=form)
    weight = pair.weights(5, 37, 150, step=50)
    x = pair.random(9, 5, 160)[..., :150]
    pair.agree(
        pair.tested.linear_per_head(x, weight.tested),
        pair.reference.linear_per_head(x, weight.reference),
    )


@first_by_default("form", FP8_FORMS)
def test_every_fp8_value_is_read_and_rounded_exactly(form):
    kernels = Pair(form=form).tested
    values = every_fp8_number()
    one = torch.ones(1, 1, 1, device=DEVICE)
    widened = kernels.linear_per_head(one, kernels.pack([unscaled(values[:, None])]))
    assert torch.equal(widened.flatten().cpu(), values.float())

    positive = values[1:127].float()
    halfway = (positive + values[:126].float()) / 2
    x = torch.stack([positive, halfway, -positive * 0.97, -positive / 4096])
    # With the largest FP8 number in each row, the rows' scales are 1.
    x = torch.cat([x, torch.full((4, 2), 448.0)], 1).to(DEVICE)
    identity = kernels.pack([unscaled(torch.eye(128).to(FP8))])
    assert torch.equal(kernels.linear(x, identity), quantised(x) if form else x)


def test_uncut_fp8_weights_keep_one_scale_for_each_block():
    weight = Pair(form=CARD_FP8).weights(2, 576, 256, first=0).tested
    value_bytes = 576 * 256
    scale_bytes = 4 * ceil_div(576, 128) * ceil_div(256, 128)
    assert weight.nbytes == 2 * (value_bytes + scale_bytes)


@both_types
@first_by_default("adds", [True, False])
def test_rms_norm(dtype, adds):
    pair = Pair(dtype)
    x = pair.random(7, 90)[:, :77]
    reference_x = x.clone()
    weight = torch.rand(77).to(DEVICE)
    addend = pair.random(7, 77) if adds else None
    pair.agree(
        pair.tested.rms_norm(x, weight, 1e-3, addend),
        pair.reference.rms_norm(reference_x, weight, 1e-3, addend),
    )
    assert torch.equal(x, reference_x)


@first_by_default("stored", [FP8, torch.float32, torch.bfloat16])
def test_rope_and_cache(stored):
    pair = Pair()
    latent = 150
    rope = 6
    q = pair.random(9, 19, 16)
    cos_sin = pair.random(9, rope // 2, 2)
    norm_weight = pair.random(latent)
    kv = pair.random(9, latent + rope) * torch.logspace(-6, 0, latent + rope).to(DEVICE)
    slots = torch.randperm(24)[:9].to(DEVICE)

    def rotated_q_and_entries(backend):
        rotated = q.clone()
        cache = nan_cache(3, 8, latent, rope, stored, DEVICE)
        backend.rope_and_cache(rotated, kv, norm_weight, 1e-6, cos_sin, cache, slots)
        entries = cache.flatten(0, 1)
        return rotated, decode_entries(entries, latent) if stored == FP8 else entries.float()

    actual = rotated_q_and_entries(pair.tested)
    expected = rotated_q_and_entries(pair.reference)
    assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True)


@both_types
@cache_types
@first_by_default(
    ("heads", "processors", "spans"),
    [
        (9, 4, [(3, 1), (700, 1), (40, 2), (290, 1), (0, 1)]),
        (70, 8, [(0, 1), (200, 2)]),
        (70, 1, [(15, 1), (16, 1), (60, 4)]),
        (2, 8, [(1400, 1)]),
    ],
    ids=["skewed", "two head tiles", "unsplit", "more splits than are merged at once"],
)
def test_absorbed_attention(dtype, stored, heads, processors, spans):
    pair = Pair(dtype, processors=processors)
    cache, metadata = paged_contexts(spans, 150, 6, stored, DEVICE)
    q = pair.random(len(metadata.positions), heads, 156)
    pair.agree(
        pair.tested.absorbed_attention(*q.split([150, 6], 2), cache, metadata, 0.1),
        pair.reference.absorbed_attention(*q.float().split([150, 6], 2), cache, metadata, 0.1),
    )


@first_by_default("block_size", [24, 1, 64])
def test_absorbed_attention_with_blocks_of_other_sizes(block_size):
    pair = Pair(NARROW, processors=2)
    blocks = torch.randperm(ceil_div(200, block_size)).tolist()
    cache = pair.random(len(blocks), block_size, 40)
    metadata = make_attention_metadata([Chunk([0], 199, blocks)], cache.device)
    q = pair.random(1, 3, 40)
    pair.agree(
        pair.tested.absorbed_attention(*q.split([32, 8], 2), cache, metadata, 0.2),
        pair.reference.absorbed_attention(*q.float().split([32, 8], 2), cache, metadata, 0.2),
    )


@both_types
@first_by_default(("form", "stored"), [("plain", torch.bfloat16), (CARD_FP8, FP8)])
@first_by_default("segment_keys", [100, 4096])
def test_expanded_attention(dtype, form, stored, segment_keys):
    pair = Pair(dtype, form)
    pair.tested.attention.segment_keys = segment_keys
    cache, metadata = paged_contexts([(0, 1), (66, 33), (230, 7), (16, 140)], 37, 6, stored, DEVICE)
    key_up = pair.weights(2, 11, 37)
    value_up = pair.weights(2, 19, 37)
    q = pair.random(len(metadata.positions), 2, 17)
    pair.agree(
        pair.tested.expanded_attention(q, key_up.tested, value_up.tested, cache, metadata, 0.3),
        pair.reference.expanded_attention(
            q.float(), key_up.reference, value_up.reference, cache, metadata, 0.3
        ),
    )


@first_by_default("inputs", [256, 50])
@first_by_default("gate", [*GATES.values(), MANY_EXPERTS_GATE], ids=[*GATES, "many experts"])
def test_route_agrees_and_sends_nan_to_experts_that_exist(gate, inputs):
    pair = Pair()
    weight = pair.weights(1, gate.experts, inputs)
    x = pair.random(12, inputs)
    bias = random_bias(gate).to(DEVICE)

    def route(kernels, weight, x):
        expert_map = ExpertMap([list(range(gate.experts))], local_group=0, device=DEVICE)
        return kernels.route(x, weight, bias, gate, expert_map, is_padding=None)

    assert_close(route(pair.tested, weight.tested, x), route(pair.reference, weight.reference, x))
    chosen = route(pair.tested, weight.tested, x[:2] * torch.nan).slots
    assert 0 <= chosen.min() <= chosen.max() < gate.experts


@pytest.mark.parametrize("local_group", [1, None])
def test_the_gate_places_and_counts_choices_but_not_those_of_padding(local_group):
    pair = Pair()
    gate = GATES["group-limited"]
    weight = pair.weights(1, gate.experts, 50)
    bias = random_bias(gate).to(DEVICE)
    # The first experts of each group have a second copy in the other.
    evens = list(range(0, gate.experts, 2))
    odds = list(range(1, gate.experts, 2))
    placement = [evens + odds[:3], odds + evens[:3]]
    tested_map = ExpertMap(placement, local_group, DEVICE)
    reference_map = ExpertMap(placement, local_group, DEVICE)
    for is_padding in (None, torch.arange(6, device=DEVICE) >= 4):
        x = pair.random(6, 50)
        assert_close(
            pair.tested.route(x, weight.tested, bias, gate, tested_map, is_padding),
            pair.reference.route(x, weight.reference, bias, gate, reference_map, is_padding),
        )
    assert torch.equal(tested_map.token_counts, reference_map.token_counts)
    assert tested_map.token_counts.sum() == (6 + 4) * gate.top_k


@first_by_default(
    ("dtype", "form"),
    [(NARROW, "plain"), *((torch.float32, form) for form in ["plain", "widened", *FP8_FORMS])],
)
@first_by_default(
    ("tokens", "expected_choices"),
    [(70, 1), (70, None), (0, None), (1, None)],
    ids=["more than expected", "many", "none", "one"],
)
def test_experts_some_of_which_are_empty(dtype, form, tokens, expected_choices):
    pair = Pair(dtype, form)
    if pair.uses_fp8_tensor_cores:
        # A sum that differs can round a whole FP8 step apart before the second product.
        pair.tolerance = 2e-2
    gate_up = pair.weights(6, 23, 150, gated=True)
    down = pair.weights(6, 150, 23, first=27 if expected_choices else 0)
    x = pair.random(tokens, 150)
    weights = torch.rand(tokens, 2).to(DEVICE)
    actual = pair.random(tokens, 150)
    expected = actual.float().clone()
    experts_with_gaps = torch.tensor([0, 1, -1, 4], dtype=torch.int32)
    chosen = experts_with_gaps[torch.rand(tokens, 4).topk(2).indices].to(DEVICE)
    pair.tested.add_experts(
        actual, x, chosen, weights, gate_up.tested, down.tested, expected_choices
    )
    pair.reference.add_experts(
        expected, x.float(), chosen, weights, gate_up.reference, down.reference
    )
    pair.agree(actual, expected)


@pytest.mark.parametrize("first_word", [0, 2**31 + 5])
def test_checksums(first_word):
    pair = Pair()
    blocks = torch.tensor([3, 0, 2], device=DEVICE)
    pool = torch.randint(256, (4, 40_008), dtype=torch.uint8).to(DEVICE)
    assert torch.equal(
        pair.tested.checksums(pool, blocks, first_word),
        pair.reference.checksums(pool, blocks, first_word),
    )


def far_apart(tensor):
    """A copy whose last row is over 2^31 elements in. A host never touches the pages between."""
    gaps = len(tensor) - 1
    stride = (2**31 // gaps + 1024) // 16 * 16
    memory = tensor.new_empty(stride * gaps + tensor[0].numel())
    return memory.as_strided(tensor.shape, (stride, *tensor[0].contiguous().stride())).copy_(tensor)


@cache_types
def test_cache_offsets_past_32_bits(stored):
    pair = Pair()
    if stored == FP8:
        dense = torch.zeros(3, 4, fp8_entry_bytes(32, 8), dtype=torch.uint8, device=DEVICE)
    else:
        dense = torch.zeros(3, 4, 40, dtype=stored, device=DEVICE)
    q = pair.random(2, 1, 40)
    kv = pair.random(2, 40)
    cos_sin = pair.random(2, 4, 2)
    norm_weight = pair.random(32)
    weight = pair.weights(1, 32, 32)
    # The two tokens lie in the last block.
    slots = torch.tensor([8, 9], device=DEVICE)
    metadata = make_attention_metadata([Chunk([0, 0], 0, [2])], q.device)

    def store_and_attend(backend, cache, up):
        backend.rope_and_cache(q.clone(), kv, norm_weight, 1e-6, cos_sin, cache, slots)
        absorbed = backend.absorbed_attention(*q.split([32, 8], 2), cache, metadata, 0.2)
        expanded = backend.expanded_attention(q, up, up, cache, metadata, 0.2)
        return torch.cat([absorbed, expanded])

    pair.agree(
        store_and_attend(pair.tested, far_apart(dense), weight.tested),
        store_and_attend(pair.reference, dense, weight.reference),
    )


def test_weight_and_row_offsets_past_32_bits():
    pair = Pair(NARROW)
    gate_up = pair.weights(3, 16, 32, gated=True)
    down = pair.weights(3, 32, 16)
    far_gate_up = replace(gate_up.tested, values=far_apart(gate_up.tested.values))
    far_down = replace(down.tested, values=far_apart(down.tested.values))

    x = pair.random(3, 32)
    chosen = torch.tensor([[2], [0], [2]], dtype=torch.int32, device=DEVICE)
    weights = torch.ones(3, 1, device=DEVICE)
    actual = far_apart(x)
    expected = x.float()
    pair.tested.add_experts(actual, far_apart(x), chosen, weights, far_gate_up, far_down)
    pair.reference.add_experts(
        expected, x.float(), chosen, weights, gate_up.reference, down.reference
    )
    pair.agree(actual, expected)

    heads = pair.random(3, 3, 16)
    pair.agree(
        pair.tested.linear_per_head(far_apart(heads), far_down),
        pair.reference.linear_per_head(heads.float(), down.reference),
    )

    norm_weight = torch.ones(32, device=DEVICE)
    pair.agree(
        pair.tested.rms_norm(actual, norm_weight, 1e-6),
        pair.reference.rms_norm(expected, norm_weight, 1e-6),
    )


def test_pool_offsets_past_32_bits():
    pair = Pair(NARROW)
    pool = torch.empty(2**21 + 1, 4096, dtype=torch.uint8, device=DEVICE)
    pool[-1].random_(256)
    last = torch.tensor([2**21], device=DEVICE)
    assert torch.equal(
        pair.tested.checksums(pool, last, 0), pair.reference.checksums(pool, last, 0)
    )


@both_types
@pytest.mark.parametrize("name", CHECKS)
def test_the_other_families_kernels(name, dtype):
    CHECKS[name](Pair(dtype))
