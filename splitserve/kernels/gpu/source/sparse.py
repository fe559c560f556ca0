"""Scoring entries for selection, and compressing tokens into entries.

An entry's merit is the score that the indexer gives it for one query.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import dot, store_rounded
from splitserve.kernels.gpu.source.rows import rotated


@triton.jit
def index_merits(
    q,
    weights,
    tables,
    table_stride,
    sequence_of,
    positions,
    cache,
    block_stride,
    out,
    out_stride,
    HEADS: tl.constexpr,
    M: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH2: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
):
    """Scores the entries of each token that has more than TOP_K to choose among.

    Grid: tokens, programs that take turns at tiles of N entries.
    """
    token = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATIO
    start = tl.program_id(1) * N
    end = tl.where(count > TOP_K, count, 0)
    for first in range(start, end, tl.num_programs(1) * N):
        index = first + tl.arange(0, N)
        head = tl.arange(0, M)
        column = tl.arange(0, WIDTH2)
        table = tables + tl.load(sequence_of + token).to(tl.int64) * table_stride
        last_token = (index + 1) * RATIO - 1
        is_inside = (column < WIDTH)[None, :]
        block = tl.load(table + last_token // BLOCK, index < count, 0).to(tl.int64)
        entry = block * block_stride + last_token % BLOCK // RATIO * WIDTH
        keys = tl.load(cache + entry[:, None] + column, (index < count)[:, None] & is_inside, 0.0)
        rows = (token * HEADS + head)[:, None] * WIDTH
        queries = tl.load(q + rows + column, (head < HEADS)[:, None] & is_inside, 0.0)
        # Hopper's instructions need 64 rows in their first operand, and there may be fewer heads.
        scores = tl.maximum(dot(keys.to(queries.dtype), tl.trans(queries), None), 0.0)
        head_weights = tl.load(weights + token * HEADS + head, head < HEADS, 0)
        merits = tl.sum(scores * head_weights[None, :], 1)
        # Merits are stored as integers that sort as the floats do, for `top_merits` to bisect.
        bits = merits.to(tl.int32, bitcast=True)
        tl.store(out + token * out_stride + index, bits ^ (bits >> 31 & 0x7FFFFFFF), index < count)


@triton.jit
def _count_reaching(merits, count, threshold, STEP: tl.constexpr):
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, count, STEP):
        index = start + tl.arange(0, STEP)
        merit = tl.load(merits + index, index < count, 0)
        found += ((merit >= threshold) & (index < count)).to(tl.int32)
    return tl.sum(found, 0)


@triton.jit
def top_merits(
    all_merits,
    stride,
    positions,
    chosen,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
):
    """Lists the TOP_K entries of most merit. Grid: tokens.

    It finds the lowest merit to be chosen bit by bit, so its cost follows the length of the context
    and not the longest that is allowed.
    """
    token = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATIO
    merits = all_merits + token * stride
    if count > TOP_K:
        threshold = tl.full((), -(1 << 31), tl.int64)
        bit = tl.full((), 1 << 31, tl.int64)
        for _ in range(32):
            reaching = _count_reaching(merits, count, threshold + bit, STEP)
            threshold += tl.where(reaching >= TOP_K, bit, 0)
            bit >>= 1
        ties_left = TOP_K - _count_reaching(merits, count, threshold + 1, STEP)
        filled = 0
        for start in range(0, count, STEP):
            index = start + tl.arange(0, STEP)
            merit = tl.load(merits + index, index < count, 0)
            ties = ((merit == threshold) & (index < count)).to(tl.int32)
            is_tie_taken = (ties > 0) & (tl.cumsum(ties, 0) <= ties_left)
            taken = (((merit > threshold) & (index < count)) | is_tie_taken).to(tl.int32)
            tl.store(chosen + token * TOP_K + filled + tl.cumsum(taken, 0) - 1, index, taken > 0)
            ties_left -= tl.sum(ties, 0)
            filled += tl.sum(taken, 0)


@triton.jit
def compress(
    raw,
    raw_stride,
    recent,
    recent_stride,
    positions,
    bias,
    norm_weight,
    eps,
    cos_sin,
    cache,
    block_stride,
    slots,
    RAW_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    SPANS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH2: tl.constexpr,
    ROPE: tl.constexpr,
):
    """Each token that ends a group pools the group by an online softmax of gates. Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(positions + token) + 1
    if length % RATIO == 0:
        column = tl.arange(0, WIDTH2)[None, :]
        max_gate = tl.full((1, WIDTH2), -1e30, tl.float32)
        exp_sum = tl.zeros((1, WIDTH2), tl.float32)
        pooled = tl.zeros((1, WIDTH2), tl.float32)
        for distance in range(tl.minimum(length, SPANS * RATIO)):
            raw_slot = tl.load(recent + token * recent_stride + distance).to(tl.int64)
            raw_column = (SPANS - 1 - distance // RATIO) * WIDTH + column
            raw_block = raw + raw_slot // RAW_BLOCK * raw_stride
            raw_entry = raw_block + raw_slot % RAW_BLOCK * 2 * SPANS * WIDTH
            raw_gates = raw_entry + SPANS * WIDTH
            gate = tl.load(raw_gates + raw_column, column < WIDTH, 0.0).to(tl.float32)
            bias_row = bias + (RATIO - 1 - distance % RATIO) * SPANS * WIDTH
            gate += tl.load(bias_row + raw_column, column < WIDTH, 0)
            new_max = tl.maximum(max_gate, gate)
            rescale = tl.exp(max_gate - new_max)
            weight = tl.exp(gate - new_max)
            pooled *= rescale
            value = tl.load(raw_entry + raw_column, column < WIDTH, 0.0).to(tl.float32)
            pooled += weight * value
            max_gate = new_max
            exp_sum = exp_sum * rescale + weight
        pooled /= exp_sum
        pooled *= tl.rsqrt(tl.sum(pooled * pooled) / WIDTH + eps)
        pooled *= tl.load(norm_weight + column, column < WIDTH, 0.0)
        is_rotated = (column >= WIDTH - ROPE) & (column < WIDTH)
        angles = tl.load(cos_sin + (token + 1) * ROPE - WIDTH + column, is_rotated, 0.0)
        cos, sin = tl.split(tl.reshape(angles, (1, WIDTH2 // 2, 2)))
        slot = tl.load(slots + token).to(tl.int64)
        entry = cache + slot // BLOCK * block_stride + slot % BLOCK * WIDTH
        store_rounded(
            entry + column, tl.where(is_rotated, rotated(pooled, cos, sin), pooled), column < WIDTH
        )
