"""What surrounds the experts' products: the gate, sorting choices by expert, and combining."""

import triton
import triton.language as tl


@triton.jit
def _argmax(values, indices, past_end):
    """The lowest index of the largest value."""
    return tl.min(tl.where(values == tl.max(values, 0), indices, past_end), 0)


@triton.jit
def gate(
    logit_parts,
    bias,
    chosen,
    weights,
    scale,
    PARTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SCORE_TERMS: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS2: tl.constexpr,
    GROUP_SIZE2: tl.constexpr,
    TOP_K2: tl.constexpr,
):
    """Chooses a token's experts and their weights. Grid: tokens.

    Its logits come as PARTS partial sums, each over GROUPS x GROUP_SIZE experts.
    """
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS2)
    member = tl.arange(0, GROUP_SIZE2)[None, :]
    expert = group[:, None] * GROUP_SIZE + member
    exists = (group[:, None] < GROUPS) & (member < GROUP_SIZE)
    logits = tl.zeros((GROUPS2, GROUP_SIZE2), tl.float32)
    for part in tl.static_range(PARTS):
        part_logits = logit_parts + (token * PARTS + part) * (GROUPS * GROUP_SIZE)
        logits += tl.load(part_logits + expert, exists, 0)
    # NaN, which differs from itself, must still choose experts that exist.
    logits = tl.where(logits == logits, logits, 0.0)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    elif SCORING == "sqrtsoftplus":
        # Far from zero, adding 1 would round the exponential away, so a series stands in.
        exponential = tl.exp(-tl.abs(logits))
        log1p = tl.where(
            exponential < 1e-3, exponential - exponential * exponential / 2, tl.log(1 + exponential)
        )
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    else:
        logits = tl.where(exists, tl.minimum(logits, 1e30), -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    biased = tl.where(exists, scores + tl.load(bias + expert, exists, 0.0), -float("inf"))

    if TOP_GROUPS < GROUPS:
        group_score = tl.max(biased, 1)
        if GROUP_SCORE_TERMS == 2:
            best_member = tl.min(tl.where(biased == group_score[:, None], member, GROUP_SIZE2), 1)
            others = tl.where(member == best_member[:, None], -float("inf"), biased)
            group_score += tl.max(others, 1)
        # No group is kept at first.
        is_kept = group < 0
        for _ in tl.static_range(TOP_GROUPS):
            candidates = tl.where(is_kept, -float("inf"), group_score)
            is_kept |= group == _argmax(candidates, group, GROUPS2)
        biased = tl.where(is_kept[:, None], biased, -float("inf"))

    choice = tl.arange(0, TOP_K2)
    picks = tl.zeros((TOP_K2,), tl.int32)
    picked_scores = tl.zeros((TOP_K2,), tl.float32)
    for k in range(TOP_K):
        is_best = exists & (biased == tl.max(biased))
        pick = tl.min(tl.where(is_best, expert, GROUPS * GROUP_SIZE - 1))
        is_pick = exists & (expert == pick)
        picks = tl.where(choice == k, pick, picks)
        picked_scores = tl.where(choice == k, tl.sum(tl.where(is_pick, scores, 0.0)), picked_scores)
        biased = tl.where(is_pick, -float("inf"), biased)
    if NORMALISE:
        picked_scores /= tl.sum(picked_scores, 0) + 1e-20
    tl.store(chosen + token * TOP_K + choice, picks, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, picked_scores * scale, choice < TOP_K)


@triton.jit
def count_choices(chosen, counts, choices, STEP: tl.constexpr):
    """Counts the choices of each expert. Grid: experts."""
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, choices, STEP):
        choice = start + tl.arange(0, STEP)
        found += (tl.load(chosen + choice, choice < choices, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found, 0))


@triton.jit
def sort_choices(chosen, counts, order, choices, EXPERTS2: tl.constexpr, STEP: tl.constexpr):
    """Lists the choices expert by expert. Grid: experts.

    It uses no atomics, so the order is the same in every run.
    """
    expert = tl.program_id(0)
    expert_ids = tl.arange(0, EXPERTS2)
    filled = tl.sum(tl.load(counts + expert_ids, expert_ids < expert, 0), 0)
    for start in range(0, choices, STEP):
        choice = start + tl.arange(0, STEP)
        is_match = tl.load(chosen + choice, choice < choices, -1) == expert
        tl.store(order + filled + tl.cumsum(is_match.to(tl.int32), 0) - 1, choice, is_match)
        filled += tl.sum(is_match.to(tl.int32), 0)


@triton.jit
def combine(out, out_stride, results, chosen, weights, width, TOP_K: tl.constexpr, N: tl.constexpr):
    """Adds a token's weighted results to its row. Grid: tokens, columns."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * N + tl.arange(0, N)
    total = tl.load(out + token * out_stride + column, column < width, 0.0).to(tl.float32)
    for k in tl.static_range(TOP_K):
        choice = token * TOP_K + k
        is_local = tl.load(chosen + choice) >= 0
        result = tl.load(results + choice * width + column, (column < width) & is_local, 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice, is_local, 0.0)
    tl.store(out + token * out_stride + column, total, column < width)
