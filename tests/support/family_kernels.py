"""Checks of the kernels beyond plain MLA, for any backend. It needs only torch."""

import torch
from torch.testing import assert_close

from splitserve.kernels.formats.fp4_matrix import Fp4Matrix
from splitserve.kernels.formats.fp8_matrix import FP8
from splitserve.kernels.interface import Compression
from splitserve.kernels.reference.kernels import ReferenceKernels
from tests.support.kernels import nan_cache, paged_contexts

SPANS = [(0, 1), (150, 1), (2, 3), (50, 13)]


def check_listed_attention(ours, theirs, random, agree):
    for stored, latent, rope in [(torch.bfloat16, 40, 0), (torch.bfloat16, 37, 6), (FP8, 150, 6)]:
        cache, metadata = paged_contexts([(299, 1)], latent, rope, stored, ours.device)
        for counts in ([0, 1, 70], [200], [0]):
            indices = torch.rand(len(counts), 300).argsort()[:, :200].to(ours.device)
            listed = (
                metadata.slots(indices, 1, 16),
                torch.tensor(counts).to(ours.device, torch.int32),
            )
            q = random(len(counts), 19, latent), random(len(counts), 19, rope)
            out, log_mass = ours.listed_attention(*q, cache, *listed, 0.2)
            expected = theirs.listed_attention(*(x.float() for x in q), cache, *listed, 0.2)
            agree(out, expected[0])
            agree(log_mass.exp(), expected[1].exp())


def check_grouped_attention(ours, theirs, random, agree):
    cache, metadata = paged_contexts(SPANS, 3 * 2 * 14, 0, torch.bfloat16, ours.device)
    for members in (1, 7, 35):
        q, own = random(18, 2 * members + 1, 14)[:, 1:], cache.unflatten(2, (3, 28))[:, :, 1:]
        agree(
            ours.grouped_attention(q, own, metadata, 0.3),
            theirs.grouped_attention(q.float(), own, metadata, 0.3),
        )


def check_select_entries(ours, theirs, random, agree):
    cache, metadata = paged_contexts(SPANS, 22, 0, torch.bfloat16, ours.device)
    q, weights = random(18, 36, 22), random(18, 36).float()
    for ratio in (1, 4):
        results = (
            backend.select_entries(
                q, weights, cache[:, : 16 // ratio], metadata, 9, ratio, 16
            ).tolist()
            for backend in (ours, theirs)
        )
        for count, *rows in zip(
            ((metadata.positions + 1) // ratio).tolist(), *results, strict=True
        ):
            assert sorted(rows[0][:count]) == sorted(rows[1][:count])


def check_compress(ours, theirs, random, agree):
    for ratio, spans in [(4, 2), (20, 1)]:
        raw, metadata = paged_contexts(SPANS, 2 * spans * 22, 0, torch.bfloat16, ours.device)
        earlier = metadata.positions[:, None] - torch.arange(24, device=ours.device)
        recent, cos_sin = metadata.slots(earlier.clamp(min=0), 1, 16), random(18, 3, 2).float()
        how = Compression(random(ratio, spans * 22).float(), random(22).float(), 1e-6)
        slots = torch.randperm(20)[:18].to(ours.device, torch.int32)
        caches = [nan_cache(5, 4, 22, 0, torch.float32, ours.device) for _ in range(2)]
        for backend, cache in zip((ours, theirs), caches, strict=True):
            backend.compress(how, raw, recent, metadata.positions, cos_sin, cache, slots)
        assert caches[1].isfinite().any()
        assert_close(*caches, equal_nan=True)


def check_sinkhorn(ours, theirs, random, agree):
    squares = random(5, 3, 3).float().softmax(2)
    ours.sinkhorn(actual := squares.clone(), 3, 1e-3)
    theirs.sinkhorn(squares, 3, 1e-3)
    assert_close(actual, squares)


def check_fp4_experts_with_a_limit(ours, theirs, random, agree):
    def packed(rows, inputs, gated):
        values = torch.randint(256, (3, rows, inputs // 2), dtype=torch.uint8)
        scales = torch.randint(121, 125, (3, rows, inputs // 32), dtype=torch.uint8)
        return [k.pack(map(Fp4Matrix, values, scales), 3, gated, 1.5) for k in (ours, theirs)]

    gate_up, down = packed(2 * 96, 160, True), packed(160, 96, False)
    x, chosen = random(9, 160), torch.rand(9, 3).topk(2).indices.to(ours.device, torch.int32)
    shares, out, expected = random(9, 2).float(), torch.zeros_like(x), torch.zeros_like(x).float()
    ours.add_experts(out, x, chosen, shares, gate_up[0], down[0])
    theirs.add_experts(expected, x.float(), chosen, shares, gate_up[1], down[1])
    agree(out, expected)


CHECKS = {name[6:]: check for name, check in list(globals().items()) if name.startswith("check_")}


def run_check(name, ours, tolerance):
    def agree(actual, expected):
        assert_close(actual.float(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))

    def random(*shape):
        return torch.randn(shape).to(ours.device, ours.activation_dtype)

    CHECKS[name](ours, ReferenceKernels(torch.float32, ours.device), random, agree)
