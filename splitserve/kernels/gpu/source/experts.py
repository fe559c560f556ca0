"""What surrounds the experts' products: the gate, sorting choices by expert, and combining."""

import triton
import triton.language as tl


@triton.jit
def _best(values, indices, none):
    """The lowest index of the largest value."""
    return tl.min(tl.where(values == tl.max(values, 0), indices, none), 0)


@triton.jit
def gate(
    logit_parts,
    bias,
    chosen,
    weights,
    scale,
    PARTS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TERMS: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS2: tl.constexpr,
    SIZE2: tl.constexpr,
    TOP_K2: tl.constexpr,
):
    """A token's logits come as PARTS partial sums over GROUPS x SIZE experts. Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUPS2), tl.arange(0, SIZE2)[None, :]
    expert = group[:, None] * SIZE + member
    exists = (group[:, None] < GROUPS) & (member < SIZE)
    logits = tl.zeros((GROUPS2, SIZE2), tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(
            logit_parts + (token * PARTS + part) * (GROUPS * SIZE) + expert, exists, 0
        )
    logits = tl.where(logits == logits, logits, 0.0)  # NaN must still choose experts that exist
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    elif SCORING == "sqrtsoftplus":  # far below zero, adding 1 would round the exponential away
        small = tl.exp(-tl.abs(logits))
        rest = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + rest)
    else:
        logits = tl.where(exists, tl.minimum(logits, 1e30), -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merit = tl.where(exists, scores + tl.load(bias + expert, exists, 0.0), -float("inf"))

    if TOP_GROUPS < GROUPS:
        worth = tl.max(merit, 1)
        if TERMS == 2:
            first = tl.min(tl.where(merit == worth[:, None], member, SIZE2), 1)
            worth += tl.max(tl.where(member == first[:, None], -float("inf"), merit), 1)
        is_kept = group < 0
        for _ in tl.static_range(TOP_GROUPS):
            is_kept |= group == _best(tl.where(is_kept, -float("inf"), worth), group, GROUPS2)
        merit = tl.where(is_kept[:, None], merit, -float("inf"))

    rank = tl.arange(0, TOP_K2)
    picks, shares = tl.zeros((TOP_K2,), tl.int32), tl.zeros((TOP_K2,), tl.float32)
    for k in range(TOP_K):
        pick = tl.min(tl.where(exists & (merit == tl.max(merit)), expert, GROUPS * SIZE - 1))
        is_pick = exists & (expert == pick)
        picks = tl.where(rank == k, pick, picks)
        shares = tl.where(rank == k, tl.sum(tl.where(is_pick, scores, 0.0)), shares)
        merit = tl.where(is_pick, -float("inf"), merit)
    if NORMALISE:
        shares /= tl.sum(shares, 0) + 1e-20
    tl.store(chosen + token * TOP_K + rank, picks, rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, shares * scale, rank < TOP_K)


@triton.jit
def count_choices(chosen, counts, choices, STEP: tl.constexpr):
    """Grid: experts."""
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, choices, STEP):
        at = start + tl.arange(0, STEP)
        found += (tl.load(chosen + at, at < choices, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found, 0))


@triton.jit
def sort_choices(chosen, counts, order, choices, EXPERTS2: tl.constexpr, STEP: tl.constexpr):
    """Lists the choices expert by expert. It has no atomics, so runs repeat. Grid: experts."""
    expert, each = tl.program_id(0), tl.arange(0, EXPERTS2)
    filled = tl.sum(tl.load(counts + each, each < expert, 0), 0)
    for start in range(0, choices, STEP):
        at = start + tl.arange(0, STEP)
        is_ours = tl.load(chosen + at, at < choices, -1) == expert
        tl.store(order + filled + tl.cumsum(is_ours.to(tl.int32), 0) - 1, at, is_ours)
        filled += tl.sum(is_ours.to(tl.int32), 0)


@triton.jit
def combine(out, out_stride, results, chosen, weights, width, TOP_K: tl.constexpr, N: tl.constexpr):
    """Adds a token's weighted results to its row. Grid: tokens, columns."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * N + tl.arange(0, N)
    total = tl.load(out + token * out_stride + at, at < width, 0.0).to(tl.float32)
    for k in tl.static_range(TOP_K):
        choice = token * TOP_K + k
        is_here = tl.load(chosen + choice) >= 0
        result = tl.load(results + choice * width + at, (at < width) & is_here, 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice, is_here, 0.0)
    tl.store(out + token * out_stride + at, total, at < width)
