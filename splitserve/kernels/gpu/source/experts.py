"""What surrounds the experts' products: the gate, sorting choices by expert, and combining."""

import triton
import triton.language as tl


@triton.jit
def _argmax(values, indices, past_end):
    """The lowest index of the largest value."""
    return tl.min(tl.where(values == tl.max(values, 0), indices, past_end), 0)


@triton.jit
def gate(
    all_logits,
    bias,
    is_padding,
    marked_tokens,
    first_copies,
    copy_counts,
    group_of_copy,
    slot_of_copy,
    turn,
    token_counts,
    groups,
    slots,
    weights,
    local_group,
    scale,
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
    """Chooses a token's experts, and places and counts them as `ExpertMap` does. Grid: tokens.

    `is_padding` is read for the first `marked_tokens` tokens. Without `groups`, only the choices
    of `local_group` keep their slots.
    """
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS2)
    member = tl.arange(0, GROUP_SIZE2)[None, :]
    expert = group[:, None] * GROUP_SIZE + member
    exists = (group[:, None] < GROUPS) & (member < GROUP_SIZE)
    logits = tl.load(all_logits + token * (GROUPS * GROUP_SIZE) + expert, exists, 0.0)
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
    is_choice = choice < TOP_K
    tl.store(weights + token * TOP_K + choice, picked_scores * scale, is_choice)

    is_served = is_choice & (tl.load(is_padding + token, token < marked_tokens, 0) == 0)
    tl.atomic_add(token_counts + picks, 1, is_served, sem="relaxed")
    copy = tl.load(first_copies + picks) + (tl.load(turn) + token) % tl.load(copy_counts + picks)
    serving_group = tl.load(group_of_copy + copy)
    if groups is None:
        is_served &= serving_group == local_group
    else:
        tl.store(groups + token * TOP_K + choice, serving_group, is_choice)
    tl.store(slots + token * TOP_K + choice, tl.load(slot_of_copy + copy, is_served, -1), is_choice)


@triton.jit
def sort_choices(chosen, counts, order, choices, STEP: tl.constexpr):
    """Counts each expert's choices, and lists the choices expert by expert. Grid: experts.

    It uses no atomics, so the order is the same in every run.
    """
    expert = tl.program_id(0)
    earlier = tl.zeros((STEP,), tl.int32)
    for start in range(0, choices, STEP):
        choice = start + tl.arange(0, STEP)
        slot = tl.load(chosen + choice, choice < choices, -1)
        earlier += ((slot >= 0) & (slot < expert)).to(tl.int32)
    first = tl.sum(earlier, 0)
    filled = first
    for start in range(0, choices, STEP):
        choice = start + tl.arange(0, STEP)
        is_match = tl.load(chosen + choice, choice < choices, -1) == expert
        tl.store(order + filled + tl.cumsum(is_match.to(tl.int32), 0) - 1, choice, is_match)
        filled += tl.sum(is_match.to(tl.int32), 0)
    tl.store(counts + expert, filled - first)


@triton.jit
def combine(out, results, chosen, weights, out_stride, width, TOP_K: tl.constexpr, N: tl.constexpr):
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
