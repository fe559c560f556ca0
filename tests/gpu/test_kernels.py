"""Every Triton kernel against plain torch, at sizes that no tile divides."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.formats.fp8 import fp8_entry_bytes
from splitserve.kernels.formats.fp8_matrix import FP8, Fp8Matrix, decode_entries, quantised
from splitserve.kernels.gate import Gate
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels, local_target
from splitserve.kernels.reference.kernels import ReferenceKernels
from tests.support.family_kernels import CHECKS, run_check
from tests.support.kernels import GATES, nan_cache, paged_contexts, random_matrices

DEVICE = "cpu" if IS_INTERPRETED else "cuda"
# The interpreter is wrong in bfloat16, so there float16 takes the 16-bit tiles and casts.
NARROW = torch.float16 if IS_INTERPRETED else torch.bfloat16
OWN_FP8 = local_target().fp8
FP8_FORMS = ["e4m3", "e4m3fnuz", None] if IS_INTERPRETED else list({OWN_FP8, None})

both_types = pytest.mark.parametrize("dtype", [torch.float32, NARROW], ids=str)
weight_forms = pytest.mark.parametrize("form", ["plain", *FP8_FORMS], ids=str)
cache_types = pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=str)


class Pair:
    """Our backend, and the reference in float32."""

    def __init__(self, dtype=torch.float32, form="plain", **changes):
        fp8 = OWN_FP8 if form == "plain" else form
        self.ours = local_kernels(dtype, replace(local_target(), fp8=fp8, **changes))
        self.theirs = ReferenceKernels(torch.float32, DEVICE, fp8_inputs=fp8 is not None)
        self.dtype, self.stored = dtype, dtype if form == "plain" else FP8
        self.tolerance = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        if self.stored == FP8 and fp8 and not IS_INTERPRETED:
            self.tolerance = max(self.tolerance, 2e-3)  # FP8 tensor cores add in about 14 bits

    def random(self, *shape):
        return torch.randn(shape).to(DEVICE, self.dtype)

    def weights(self, groups, outputs, inputs, gated=False, first=27, step=0):
        matrices = random_matrices(groups, outputs * (1 + gated), inputs, self.stored, first, step)
        return [backend.pack(matrices, groups, gated) for backend in (self.ours, self.theirs)]

    def agree(self, actual, expected):
        scale = float(expected.abs().max()) if expected.numel() else 0
        assert_close(actual.float(), expected.float(), rtol=0, atol=self.tolerance * scale)


@both_types
@weight_forms
@pytest.mark.parametrize("gated", [False, True])
def test_linear(dtype, form, gated):
    pair = Pair(dtype, form)
    for rows, outputs, inputs, first in [
        (0, 7, 5, 27),
        (1, 7, 5, 27),
        (17, 97, 131, 27),
        (131, 144, 320, 64),
        (5, 256, 256, 128),
    ]:
        ours, theirs = pair.weights(1, outputs, inputs, gated, first)
        x = pair.random(rows, inputs + 16)[:, 16:]
        pair.agree(pair.ours.linear(x, ours), pair.theirs.linear(x.float(), theirs))


@weight_forms
def test_linear_per_head(form):
    pair = Pair(form=form)
    ours, theirs = pair.weights(5, 37, 150, step=50)
    x = pair.random(9, 5, 160)[..., :150]
    pair.agree(pair.ours.linear_per_head(x, ours), pair.theirs.linear_per_head(x, theirs))


@pytest.mark.parametrize("form", FP8_FORMS, ids=str)
def test_every_fp8_value_is_read_and_rounded_exactly(form):
    pair = Pair(form=form)
    values = torch.arange(256, dtype=torch.uint8)[torch.arange(256) % 128 != 127].view(FP8)
    matrix = Fp8Matrix.cut(values[:, None], torch.ones(2, 1), range(254), range(1))
    one = torch.ones(1, 1, 1, device=DEVICE)
    widened = pair.ours.linear_per_head(one, pair.ours.pack([matrix]))
    assert torch.equal(widened.flatten().cpu(), values.float())

    grid = values[:127].float()
    x = torch.stack([grid[1:], (grid[1:] + grid[:-1]) / 2, -grid[1:] * 0.97, -grid[1:] / 4096])
    x = torch.cat([x, torch.full((4, 2), 448.0)], 1).to(DEVICE)  # so that the scales are 1
    identity = Fp8Matrix.cut(torch.eye(128).to(FP8), torch.ones(1, 1), range(128), range(128))
    assert torch.equal(pair.ours.linear(x, pair.ours.pack([identity])), quantised(x) if form else x)


def test_uncut_fp8_weights_keep_one_scale_for_each_block():
    (weight, _), size = Pair(form=OWN_FP8).weights(2, 576, 256, first=0), 2 * 576 * 256
    assert weight.nbytes == size + 2 * 5 * 2 * 4


@both_types
@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm(dtype, adds):
    pair = Pair(dtype)
    x, weight = pair.random(7, 90)[:, :77], torch.rand(77).to(DEVICE)
    addend, copy = pair.random(7, 77) if adds else None, x.clone()
    pair.agree(
        pair.ours.rms_norm(x, weight, 1e-3, addend),
        pair.theirs.rms_norm(copy, weight, 1e-3, addend),
    )
    assert torch.equal(x, copy)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, FP8], ids=str)
def test_rope_and_cache(stored):
    pair, latent, rope = Pair(), 150, 6
    q, cos_sin, norm = pair.random(9, 19, 16), pair.random(9, 3, 2), pair.random(latent)
    kv = pair.random(9, latent + rope) * torch.logspace(-6, 0, latent + rope).to(DEVICE)
    slots, results = torch.randperm(24)[:9].to(DEVICE), []
    for backend in (pair.ours, pair.theirs):
        rotated, cache = q.clone(), nan_cache(3, 8, latent, rope, stored, DEVICE)
        backend.rope_and_cache(rotated, kv, norm, 1e-6, cos_sin, cache, slots)
        entries = cache.flatten(0, 1)
        results.append(
            (rotated, decode_entries(entries, latent) if stored == FP8 else entries.float())
        )
    assert_close(*results, rtol=1e-5, atol=1e-6, equal_nan=True)


@both_types
@cache_types
@pytest.mark.parametrize(
    ("heads", "processors", "spans"),
    [(9, 8, [(700, 1)]), (70, 8, [(0, 1), (200, 2)]), (9, 1, [(15, 1), (16, 1), (60, 4)])],
    ids=["split", "two head tiles", "unsplit"],
)
def test_absorbed_attention(dtype, stored, heads, processors, spans):
    pair = Pair(dtype, processors=processors)
    cache, metadata = paged_contexts(spans, 150, 6, stored, DEVICE)
    q = pair.random(len(metadata.positions), heads, 156)
    pair.agree(
        pair.ours.absorbed_attention(*q.split([150, 6], 2), cache, metadata, 0.1),
        pair.theirs.absorbed_attention(*q.float().split([150, 6], 2), cache, metadata, 0.1),
    )


@both_types
@pytest.mark.parametrize(("form", "stored"), [("plain", torch.bfloat16), (OWN_FP8, FP8)], ids=str)
@pytest.mark.parametrize("window", [4096, 100])
def test_expanded_attention(dtype, form, stored, window):
    pair = Pair(dtype, form)
    pair.ours.attention.window = window
    cache, metadata = paged_contexts([(0, 1), (66, 33), (230, 7), (16, 140)], 37, 6, stored, DEVICE)
    keys, values, q = pair.weights(2, 11, 37), pair.weights(2, 19, 37), pair.random(181, 2, 17)
    pair.agree(
        pair.ours.expanded_attention(q, keys[0], values[0], cache, metadata, 0.3),
        pair.theirs.expanded_attention(q.float(), keys[1], values[1], cache, metadata, 0.3),
    )


@pytest.mark.parametrize("inputs", [50, 256])
@pytest.mark.parametrize(
    "gate", [*GATES.values(), Gate(160, 6, 8, 3, 1, "softmax", False, 16.0)], ids=str
)
def test_route(gate, inputs):
    pair = Pair()
    ours, theirs = pair.weights(1, gate.experts, inputs)
    x, bias = pair.random(12, inputs), pair.random(gate.experts) * (gate.scoring != "softmax")
    assert_close(pair.ours.route(x, ours, bias, gate), pair.theirs.route(x, theirs, bias, gate))
    chosen, _ = pair.ours.route(x[:2] * torch.nan, ours, bias, gate)
    assert 0 <= chosen.min() <= chosen.max() < gate.experts


@pytest.mark.parametrize(
    ("dtype", "form"),
    [(NARROW, "plain"), *((torch.float32, f) for f in ["plain", *FP8_FORMS])],
    ids=str,
)
@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_experts_some_of_which_are_empty(dtype, form, tokens):
    pair = Pair(dtype, form)
    gate_up, down = pair.weights(6, 23, 150, gated=True), pair.weights(6, 150, 23)
    x, shares, out = (
        pair.random(tokens, 150),
        torch.rand(tokens, 2).to(DEVICE),
        pair.random(tokens, 150),
    )
    with_gaps = torch.tensor([0, 1, -1, 4], dtype=torch.int32)
    chosen, expected = (
        with_gaps[torch.rand(tokens, 4).topk(2).indices].to(DEVICE),
        out.float().clone(),
    )
    pair.ours.add_experts(out, x, chosen, shares, gate_up[0], down[0])
    pair.theirs.add_experts(expected, x.float(), chosen, shares, gate_up[1], down[1])
    if pair.stored == FP8 and form and not IS_INTERPRETED:
        pair.tolerance = 2e-2  # a sum that differs can round a step apart before the second product
    pair.agree(out, expected)


def test_checksums():
    pair, blocks = Pair(), torch.tensor([3, 0, 2], device=DEVICE)
    pool = torch.randint(256, (4, 40_008), dtype=torch.uint8).to(DEVICE)
    for first in (0, 2**31 + 5):
        assert torch.equal(*(k.checksums(pool, blocks, first) for k in (pair.ours, pair.theirs)))


def far_apart(tensor):
    """A copy whose last row is over 2^31 elements in. A host never touches the pages between."""
    stride = 2**31 // (len(tensor) - 1) + 1024 & ~15
    memory = tensor.new_empty(stride * (len(tensor) - 1) + tensor[0].numel())
    return memory.as_strided(tensor.shape, (stride, *tensor[0].contiguous().stride())).copy_(tensor)


@cache_types
def test_cache_offsets_past_32_bits(stored):
    pair, slots = Pair(), torch.tensor([8, 9], device=DEVICE)
    width = fp8_entry_bytes(32, 8) if stored == FP8 else 40
    near = torch.zeros(3, 4, width, dtype=torch.uint8 if stored == FP8 else stored, device=DEVICE)
    q, kv, cos_sin, norm = (
        pair.random(*shape) for shape in [(2, 1, 40), (2, 40), (2, 4, 2), (32,)]
    )
    metadata, up = (
        make_attention_metadata([Chunk([0, 0], 0, [2], None)], q.device),
        pair.weights(1, 32, 32),
    )
    results = []
    for backend, cache, weight in [(pair.ours, far_apart(near), up[0]), (pair.theirs, near, up[1])]:
        backend.rope_and_cache(q.clone(), kv, norm, 1e-6, cos_sin, cache, slots)
        absorbed = backend.absorbed_attention(*q.split([32, 8], 2), cache, metadata, 0.2)
        expanded = backend.expanded_attention(q, weight, weight, cache, metadata, 0.2)
        results.append(torch.cat([absorbed, expanded]))
    pair.agree(*results)


def test_weight_row_and_pool_offsets_past_32_bits():
    pair = Pair(NARROW)
    (gate_up, plain_up), (down, plain_down) = pair.weights(3, 16, 32, True), pair.weights(3, 32, 16)
    x, chosen = pair.random(3, 32), torch.tensor([[2], [0], [2]], dtype=torch.int32, device=DEVICE)
    out, expected, shares = far_apart(x), x.float(), torch.ones(3, 1, device=DEVICE)
    far_up, far_down = (replace(w, values=far_apart(w.values)) for w in (gate_up, down))
    pair.ours.add_experts(out, far_apart(x), chosen, shares, far_up, far_down)
    pair.theirs.add_experts(expected, x.float(), chosen, shares, plain_up, plain_down)
    pair.agree(out, expected)
    heads = pair.random(3, 3, 16)
    pair.agree(
        pair.ours.linear_per_head(far_apart(heads), far_down),
        pair.theirs.linear_per_head(heads.float(), plain_down),
    )
    norm = torch.ones(32, device=DEVICE)
    pair.agree(pair.ours.rms_norm(out, norm, 1e-6), pair.theirs.rms_norm(expected, norm, 1e-6))

    pool = torch.empty(2**21 + 1, 4096, dtype=torch.uint8, device=DEVICE)
    pool[-1].random_(256)
    last = torch.tensor([2**21], device=DEVICE)
    assert torch.equal(*(k.checksums(pool, last, 0) for k in (pair.ours, pair.theirs)))


@both_types
@pytest.mark.parametrize("name", CHECKS)
def test_the_other_families_kernels(name, dtype):
    pair = Pair(dtype)
    run_check(name, pair.ours, pair.tolerance)
