"""Applies logit biases, penalties and bans, from what the device keeps for each sequence."""

import triton
import triton.language as tl


@triton.jit
def penalise(
    logits,
    out,
    vocabulary,
    marks,
    biases,
    requests,
    request_width,
    penalties,
    IS_STOP: tl.constexpr,
    GENERATED: tl.constexpr,
    STEP: tl.constexpr,
):
    """`kernels.runtime.PenaltyKernel` describes the arguments. Grid: rows, pieces of a row."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * STEP + tl.arange(0, STEP)
    is_token = token < vocabulary
    request = requests + row * request_width
    sequence = tl.load(request)
    is_kept = is_token & (sequence >= 0)
    kept = tl.maximum(sequence, 0) * vocabulary + token
    mark = tl.load(marks + kept, is_kept, 0)
    for column in range(2, request_width):
        mark += tl.where(token == tl.load(request + column), GENERATED, 0)

    score = tl.load(logits + row * vocabulary + token, is_token, 0.0)
    score += tl.load(biases + kept, is_kept, 0.0)
    repetition = tl.load(penalties + 3 * row)
    presence = tl.load(penalties + 3 * row + 1)
    frequency = tl.load(penalties + 3 * row + 2)
    stop_mark = mark & IS_STOP
    repeated = tl.where(score > 0, score / repetition, score * repetition)
    score = tl.where(mark != stop_mark, repeated, score)
    count = (mark // GENERATED).to(tl.float32)
    score -= tl.where(count > 0, presence + frequency * count, 0.0)
    is_banned = (stop_mark != 0) & (tl.load(request + 1) != 0)
    tl.store(out + row * vocabulary + token, tl.where(is_banned, -float("inf"), score), is_token)
