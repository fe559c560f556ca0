"""Scoring entries for selection, and compressing tokens into entries."""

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
    """Only for tokens that have entries to choose among. Grid: tokens, shares of the entries."""
    token = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATIO
    for first in range(
        tl.program_id(1) * N, tl.where(count > TOP_K, count, 0), tl.num_programs(1) * N
    ):
        index, head, at = first + tl.arange(0, N), tl.arange(0, M), tl.arange(0, WIDTH2)
        table = tables + tl.load(sequence_of + token).to(tl.int64) * table_stride
        last, is_inside = (index + 1) * RATIO - 1, (at < WIDTH)[None, :]
        block = tl.load(table + last // BLOCK, index < count, 0).to(tl.int64)
        entry = block * block_stride + last % BLOCK // RATIO * WIDTH
        keys = tl.load(cache + entry[:, None] + at, (index < count)[:, None] & is_inside, 0.0)
        rows = (token * HEADS + head)[:, None] * WIDTH
        queries = tl.load(q + rows + at, (head < HEADS)[:, None] & is_inside, 0.0)
        scores = tl.maximum(dot(queries, tl.trans(keys.to(queries.dtype)), None), 0.0)
        merits = tl.sum(
            scores * tl.load(weights + token * HEADS + head, head < HEADS, 0)[:, None], 0
        )
        bits = merits.to(tl.int32, bitcast=True)  # stored as integers in the same order
        tl.store(out + token * out_stride + index, bits ^ (bits >> 31 & 0x7FFFFFFF), index < count)


@triton.jit
def _reaching(merits, count, least, STEP: tl.constexpr):
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, count, STEP):
        at = start + tl.arange(0, STEP)
        found += ((tl.load(merits + at, at < count, 0) >= least) & (at < count)).to(tl.int32)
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
    """Finds the least merit to be chosen bit by bit, at a cost that follows the context and not
    its limit. Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    count, merits = (tl.load(positions + token) + 1) // RATIO, all_merits + token * stride
    if count > TOP_K:
        least, bit = tl.full((), -(1 << 31), tl.int64), tl.full((), 1 << 31, tl.int64)
        for _ in range(32):
            least += tl.where(_reaching(merits, count, least + bit, STEP) >= TOP_K, bit, 0)
            bit >>= 1
        ties_left, filled = TOP_K - _reaching(merits, count, least + 1, STEP), 0
        for start in range(0, count, STEP):
            at = start + tl.arange(0, STEP)
            merit = tl.load(merits + at, at < count, 0)
            ties = ((merit == least) & (at < count)).to(tl.int32)
            is_tie_taken = (ties > 0) & (tl.cumsum(ties, 0) <= ties_left)
            taken = (((merit > least) & (at < count)) | is_tie_taken).to(tl.int32)
            tl.store(chosen + token * TOP_K + filled + tl.cumsum(taken, 0) - 1, at, taken > 0)
            ties_left, filled = ties_left - tl.sum(ties, 0), filled + tl.sum(taken, 0)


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
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    known = tl.load(positions + token) + 1
    if known % RATIO == 0:
        at = tl.arange(0, WIDTH2)[None, :]
        largest = tl.full((1, WIDTH2), -1e30, tl.float32)
        mass, pooled = tl.zeros((1, WIDTH2), tl.float32), tl.zeros((1, WIDTH2), tl.float32)
        for back in range(tl.minimum(known, SPANS * RATIO)):
            source = tl.load(recent + token * recent_stride + back).to(tl.int64)
            part = (SPANS - 1 - back // RATIO) * WIDTH + at
            own = raw + source // RAW_BLOCK * raw_stride + source % RAW_BLOCK * 2 * SPANS * WIDTH
            gate = tl.load(own + SPANS * WIDTH + part, at < WIDTH, 0.0).to(tl.float32)
            gate += tl.load(bias + (RATIO - 1 - back % RATIO) * SPANS * WIDTH + part, at < WIDTH, 0)
            top = tl.maximum(largest, gate)
            kept, share = tl.exp(largest - top), tl.exp(gate - top)
            pooled = pooled * kept + share * tl.load(own + part, at < WIDTH, 0.0).to(tl.float32)
            largest, mass = top, mass * kept + share
        pooled /= mass
        pooled *= tl.rsqrt(tl.sum(pooled * pooled) / WIDTH + eps)
        pooled *= tl.load(norm_weight + at, at < WIDTH, 0.0)
        is_turned = (at >= WIDTH - ROPE) & (at < WIDTH)
        turn = tl.load(cos_sin + (token + 1) * ROPE - WIDTH + at, is_turned, 0.0)
        cos, sin = tl.split(tl.reshape(turn, (1, WIDTH2 // 2, 2)))
        slot = tl.load(slots + token).to(tl.int64)
        entry = cache + slot // BLOCK * block_stride + slot % BLOCK * WIDTH
        store_rounded(
            entry + at, tl.where(is_turned, rotated(pooled, cos, sin), pooled), at < WIDTH
        )
