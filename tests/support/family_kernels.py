"""Checks of the kernels beyond plain MLA, for any backend. It needs only torch."""

from functools import partial

import torch
from torch.testing import assert_close

from splitserve.kernels.formats.fp4_matrix import Fp4Matrix
from splitserve.kernels.formats.fp8_matrix import FP8, encode_entries
from splitserve.kernels.formats.integer import INT4_FORMAT, INT8_FORMAT
from splitserve.kernels.formats.integer_matrix import quantise
from splitserve.kernels.interface import Compression
from splitserve.kernels.reference.kernels import ReferenceKernels
from tests.support.kernels import BLOCK_SIZE, Weights, nan_cache, paged_contexts

# Each sequence has this many earlier tokens and queries.
SPANS = [(0, 1), (150, 1), (2, 3), (50, 13)]
QUERIES = sum(queries for _, queries in SPANS)


class Comparison:
    """A backend under test, beside the reference in float32."""

    def __init__(self, tested, tolerance, fp8_inputs=False):
        self.tested = tested
        self.device = tested.device
        self.reference = ReferenceKernels(torch.float32, tested.device, fp8_inputs)
        # The tolerance is a share of the largest expected value.
        self.tolerance = tolerance

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.tested.activation_dtype)

    def pack(self, matrices, **options):
        return Weights(
            self.tested.pack(matrices, len(matrices), **options),
            self.reference.pack(matrices, len(matrices), **options),
        )

    def agree(self, actual, expected):
        largest = float(expected.abs().max()) if expected.numel() else 0
        assert_close(actual.float(), expected.float(), rtol=0, atol=self.tolerance * largest)


def check_listed_attention(pair):
    for stored, latent, rope in [(torch.bfloat16, 40, 0), (torch.bfloat16, 37, 6), (FP8, 150, 6)]:
        cache, metadata = paged_contexts([(299, 1)], latent, rope, stored, pair.device)
        for entry_counts in ([0, 1, 70], [200], [0]):
            tokens = len(entry_counts)
            indices = torch.rand(tokens, 300).argsort()[:, :200].to(pair.device)
            slots = metadata.slots(indices, 1, BLOCK_SIZE)
            counts = torch.tensor(entry_counts).to(pair.device, torch.int32)
            q_latent = pair.random(tokens, 19, latent)
            q_rope = pair.random(tokens, 19, rope)
            out, lse = pair.tested.listed_attention(q_latent, q_rope, cache, slots, counts, 0.2)
            expected_out, expected_lse = pair.reference.listed_attention(
                q_latent.float(), q_rope.float(), cache, slots, counts, 0.2
            )
            pair.agree(out, expected_out)
            pair.agree(lse.exp(), expected_lse.exp())


def check_grouped_attention(pair):
    """The rank has the last two of the cache's three groups, and q is a slice too."""
    width = 14
    entries, metadata = paged_contexts(SPANS, 3 * 2 * width, 0, torch.bfloat16, pair.device)
    cache = entries.unflatten(2, (3, 2 * width))[:, :, 1:]
    for group_heads in (1, 7, 35):
        q = pair.random(QUERIES, 2 * group_heads + 1, width)[:, 1:]
        pair.agree(
            pair.tested.grouped_attention(q, cache, metadata, 0.3),
            pair.reference.grouped_attention(q.float(), cache, metadata, 0.3),
        )


def check_grouped_attention_in_fp8(pair):
    """Each head's entries lie together, and the second width needs two scales."""
    for width in (14, 136):
        entries, metadata = paged_contexts(SPANS, 2 * 2 * width, 0, torch.float32, pair.device)
        by_head = entries.unflatten(2, (2, 2, width)).transpose(1, 2)
        encoded = encode_entries(by_head.flatten(0, 3)).view(*by_head.shape[:3], -1)
        cache = encoded.transpose(1, 2)
        q = pair.random(QUERIES, 6, width)
        expected = pair.reference.grouped_attention(q.float(), cache, metadata, 0.1)
        pair.agree(pair.tested.grouped_attention(q, cache, metadata, 0.1), expected)
        exact = entries.unflatten(2, (2, 2 * width))
        unrounded = pair.reference.grouped_attention(q.float(), exact, metadata, 0.1)
        assert 0 < (expected - unrounded).norm() < 0.06 * unrounded.norm()


def check_select_entries(pair):
    top_k = 9
    entries, metadata = paged_contexts(SPANS, 22, 0, torch.bfloat16, pair.device)
    q = pair.random(QUERIES, 36, 22)
    weights = pair.random(QUERIES, 36).float()
    for ratio in (1, 4):
        cache = entries[:, : BLOCK_SIZE // ratio]
        arguments = (q, weights, cache, metadata, top_k, ratio, BLOCK_SIZE)
        actual = pair.tested.select_entries(*arguments).tolist()
        expected = pair.reference.select_entries(*arguments).tolist()
        counts = ((metadata.positions + 1) // ratio).tolist()
        for count, actual_row, expected_row in zip(counts, actual, expected, strict=True):
            assert sorted(actual_row[:count]) == sorted(expected_row[:count])


def check_compress(pair):
    width = 22
    for ratio, spans in [(4, 2), (20, 1)]:
        raw, metadata = paged_contexts(SPANS, 2 * spans * width, 0, torch.bfloat16, pair.device)
        earlier = metadata.positions[:, None] - torch.arange(24, device=pair.device)
        recent = metadata.slots(earlier.clamp(min=0), 1, BLOCK_SIZE)
        cos_sin = pair.random(QUERIES, 3, 2).float()
        bias = pair.random(ratio, spans * width).float()
        compression = Compression(bias, norm_weight=pair.random(width).float(), eps=1e-6)
        slots = torch.randperm(20)[:QUERIES].to(pair.device, torch.int32)
        actual = nan_cache(5, 4, width, 0, torch.float32, pair.device)
        expected = nan_cache(5, 4, width, 0, torch.float32, pair.device)
        for backend, cache in [(pair.tested, actual), (pair.reference, expected)]:
            backend.compress(compression, raw, recent, metadata.positions, cos_sin, cache, slots)
        assert expected.isfinite().any()
        assert_close(actual, expected, equal_nan=True)


def check_sinkhorn(pair):
    expected = pair.random(5, 3, 3).float().softmax(2)
    actual = expected.clone()
    pair.tested.sinkhorn(actual, 3, 1e-3)
    pair.reference.sinkhorn(expected, 3, 1e-3)
    assert_close(actual, expected)


def check_fp4_experts_with_a_limit(pair):
    def three_experts(rows, inputs):
        values = torch.randint(256, (3, rows, inputs // 2), dtype=torch.uint8)
        exponents = torch.randint(121, 125, (3, rows, inputs // 32), dtype=torch.uint8)
        return list(map(Fp4Matrix, values, exponents))

    gate_up = pair.pack(three_experts(2 * 96, 160), gated=True, limit=1.5)
    down = pair.pack(three_experts(160, 96), limit=1.5)
    _check_three_experts(pair, gate_up, down)


def _check_three_experts(pair, gate_up, down):
    x = pair.random(9, 160)
    chosen = torch.rand(9, 3).topk(2).indices.to(pair.device, torch.int32)
    weights = pair.random(9, 2).float()
    actual = torch.zeros_like(x)
    expected = torch.zeros_like(x).float()
    pair.tested.add_experts(actual, x, chosen, weights, gate_up.tested, down.tested)
    pair.reference.add_experts(
        expected, x.float(), chosen, weights, gate_up.reference, down.reference
    )
    pair.agree(actual, expected)


def check_integer_weights(int_format, pair):
    """No width but the experts' inputs is a whole number of groups."""

    def pack(groups, rows, inputs, **options):
        matrices = torch.randn(groups, rows, inputs) / inputs**0.5
        return pair.pack([quantise(each, int_format, pair.device) for each in matrices], **options)

    _check_three_experts(pair, pack(3, 2 * 45, 160, gated=True), pack(3, 160, 45))
    dense = pack(1, 97, 131)
    for rows in (1, 19):
        x = pair.random(rows, 131)
        pair.agree(
            pair.tested.linear(x, dense.tested), pair.reference.linear(x.float(), dense.reference)
        )
    per_head = pack(3, 37, 21)
    x = pair.random(5, 3, 21)
    pair.agree(
        pair.tested.linear_per_head(x, per_head.tested),
        pair.reference.linear_per_head(x.float(), per_head.reference),
    )
    listed = torch.tensor([96, 0, 40, 40, 17], device=pair.device)
    looked_up = pair.tested.look_up(dense.tested, listed)
    assert torch.equal(
        looked_up, pair.reference.look_up(dense.reference, listed).to(looked_up.dtype)
    )


# Each check takes a `Comparison`.
CHECKS = {
    "listed_attention": check_listed_attention,
    "grouped_attention": check_grouped_attention,
    "grouped_attention_in_fp8": check_grouped_attention_in_fp8,
    "select_entries": check_select_entries,
    "compress": check_compress,
    "sinkhorn": check_sinkhorn,
    "fp4_experts_with_a_limit": check_fp4_experts_with_a_limit,
    "int8_weights": partial(check_integer_weights, INT8_FORMAT),
    "int4_weights": partial(check_integer_weights, INT4_FORMAT),
}
