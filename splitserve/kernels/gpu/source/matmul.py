"""Matrix products: dense, for each head, and grouped by expert.

FP8 weights have a scale for each run of 128 inputs, shared by ROW_RUN rows. A shard may
begin `phase` inputs into a run. If x has scales too, the product is in FP8; otherwise the weights
are widened as they are read, as FP4 weights (FORMAT e2m1) always are.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import dot, e4m3_bits, widen, widen_fp4


@triton.jit
def quantise(
    x,
    x_stride,
    out,
    scales,
    phases,
    inputs,
    spans,
    PHASE_UNIT: tl.constexpr,
    GAIN: tl.constexpr,
    SPANS: tl.constexpr,
):
    """One scale for each token and run of 128 inputs. Grid: tokens, groups of runs."""
    row = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1) * SPANS + tl.arange(0, SPANS)
    at = span[:, None] * 128 + tl.arange(0, 128)[None, :] - tl.load(phases) * PHASE_UNIT
    inside = (at >= 0) & (at < inputs)
    values = tl.load(x + row * x_stride + at, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 448.0
    tl.store(out + row * inputs + at, e4m3_bits(values / scale[:, None]), inside)
    tl.store(scales + row * spans + span, scale * GAIN, span < spans)


@triton.jit
def _tile(
    x_rows,
    x_scale_rows,
    out_rows,
    is_row,
    column_tile,
    w,
    w_stride,
    w_scales,
    phase,
    spans,
    outputs,
    inputs,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    ROW_RUN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """M rows by N weight rows. Gate and up rows alternate, so that one thread has both."""
    column = column_tile * N + tl.arange(0, N)
    if GATED:
        w_row = (column // 2 % outputs + column % 2 * outputs).to(tl.int64)
    else:
        w_row = (column % outputs).to(tl.int64)
    k = tl.arange(0, K) - phase
    x_at = x_rows[:, None] + k[None, :]
    w_at = w + w_row[None, :] * w_stride + k[:, None]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, inputs + phase, K):
        inside = (k + start >= 0) & (k + start < inputs)
        a = tl.load(x_at + start, inside[None, :], 0.0)
        if FORMAT == "e2m1":
            place = (k + start)[:, None]
            pairs = tl.load(w + w_row[None, :] * w_stride + place // 2, inside[:, None], 0)
            powers = tl.load(w_scales + w_row[None, :] * spans + place // 32, inside[:, None], 0)
            b = widen_fp4(pairs.to(tl.int32) >> (place % 2 * 4), powers)
        else:
            b = tl.load(w_at + start, inside[:, None], 0.0)
        if w_scales is None or FORMAT == "e2m1":
            total = dot(a, b.to(a.dtype), total)
        else:
            span = start // 128
            if ROW_RUN * (1 + GATED) < N:
                scale = tl.load(w_scales + w_row // ROW_RUN * spans + span)[None, :]
            elif GATED:  # the tile lies within a run, which saves many registers
                gate_at = w_scales + column_tile * (N // 2) // ROW_RUN * spans + span
                up_scale = tl.load(gate_at + outputs // ROW_RUN * spans)
                scale = tl.where(column % 2 == 0, tl.load(gate_at), up_scale)[None, :]
            else:
                scale = tl.load(w_scales + column_tile * N // ROW_RUN * spans + span)
            if x_scale_rows is None:
                total += dot(a, widen(b, FORMAT).to(a.dtype), None) * scale
            else:
                total += tl.dot(a, b) * (tl.load(x_scale_rows + span)[:, None] * scale)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (M, N // 2, 2)))
        if LIMIT is not None:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate) * up
        at = column_tile * (N // 2) + tl.arange(0, N // 2)
    else:
        result, at = total, column
    tl.store(out_rows[:, None] + at[None, :], result, is_row[:, None] & (at < outputs)[None, :])


@triton.jit
def matmul(
    x,
    x_stride,
    x_group_stride,
    x_scales,
    out,
    out_stride,
    rows,
    w,
    w_stride,
    w_group_stride,
    w_scales,
    scale_group_stride,
    phases,
    spans,
    outputs,
    inputs,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    PHASE_UNIT: tl.constexpr,
    ROW_RUN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """out [rows, groups, outputs]. Grid: row tiles (first, to share weights), columns, groups."""
    group = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    read = tl.minimum(row, rows - 1)
    phase = 0
    if w_scales is not None:
        phase = tl.load(phases + group) * PHASE_UNIT
        w_scales += group * scale_group_stride
    _tile(
        x + group * x_group_stride + read * x_stride,
        None if x_scales is None else x_scales + read * spans,
        out + group * outputs + row * out_stride,
        row < rows,
        tl.program_id(1),
        w + group * w_group_stride,
        w_stride,
        w_scales,
        phase,
        spans,
        outputs,
        inputs,
        GATED,
        LIMIT,
        FORMAT,
        ROW_RUN,
        M,
        N,
        K,
    )


@triton.jit
def expert_matmul(
    x,
    x_stride,
    x_scales,
    out,
    order,
    counts,
    experts,
    choices_per_row,
    w,
    w_stride,
    w_group_stride,
    w_scales,
    scale_group_stride,
    phases,
    spans,
    outputs,
    inputs,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    PHASE_UNIT: tl.constexpr,
    ROW_RUN: tl.constexpr,
    EXPERTS2: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """One output row for each choice. Grid: columns, the most row tiles that any routing needs.

    Each program finds its expert from the counts, so the host never learns the routing.
    """
    tile, each = tl.program_id(1), tl.arange(0, EXPERTS2)
    count = tl.load(counts + each, each < experts, 0)
    tiles = (count + M - 1) // M
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert < experts:
        rank = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * M + tl.arange(0, M)
        own = tl.load(counts + expert)
        first = tl.sum(tl.where(is_before, count, 0), 0)
        choice = tl.load(order + first + tl.minimum(rank, own - 1))
        read = (choice // choices_per_row).to(tl.int64)
        phase = 0
        if w_scales is not None:
            phase = tl.load(phases + expert) * PHASE_UNIT
        _tile(
            x + read * x_stride,
            None if x_scales is None else x_scales + read * spans,
            out + choice.to(tl.int64) * outputs,
            rank < own,
            tl.program_id(0),
            w + expert * w_group_stride,
            w_stride,
            None if w_scales is None else w_scales + expert * scale_group_stride,
            phase,
            spans,
            outputs,
            inputs,
            GATED,
            LIMIT,
            FORMAT,
            ROW_RUN,
            M,
            N,
            K,
        )
