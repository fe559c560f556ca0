"""Matrix products: dense, for each head, and grouped by expert.

FP8 weights have a scale for each run of 128 inputs, shared by ROW_RUN rows. A shard may
begin `phase` inputs into a run. If x has scales too, the product is in FP8; otherwise the weights
are widened as they are read, as FP4 weights (FORMAT e2m1) always are.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import (
    FP4_BLOCK,
    FP8_BLOCK,
    FP8_MAX,
    dot,
    e4m3_bits,
    widen,
    widen_fp4,
)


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
    """Rounds x to FP8, with a scale for each token and run. Grid: tokens, groups of SPANS runs."""
    row = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1) * SPANS + tl.arange(0, SPANS)
    column = (
        span[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :] - tl.load(phases) * PHASE_UNIT
    )
    inside = (column >= 0) & (column < inputs)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / FP8_MAX
    tl.store(out + row * inputs + column, e4m3_bits(values / scale[:, None]), inside)
    tl.store(scales + row * spans + span, scale * GAIN, span < spans)


@triton.jit
def _multiply_tile(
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
    """Multiplies M rows of x by N weight rows, and stores the result.

    In a gated tile, gate and up rows alternate, so that one thread has both.
    """
    rows_per_output: tl.constexpr = 2 if GATED else 1
    column = column_tile * N + tl.arange(0, N)
    if GATED:
        w_row = (column // 2 % outputs + column % 2 * outputs).to(tl.int64)
    else:
        w_row = (column % outputs).to(tl.int64)
    k = tl.arange(0, K) - phase
    x_pointers = x_rows[:, None] + k[None, :]
    w_pointers = w + w_row[None, :] * w_stride + k[:, None]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, inputs + phase, K):
        inside = (k + start >= 0) & (k + start < inputs)
        a = tl.load(x_pointers + start, inside[None, :], 0.0)
        if FORMAT == "e2m1":
            w_column = (k + start)[:, None]
            pairs = tl.load(w + w_row[None, :] * w_stride + w_column // 2, inside[:, None], 0)
            exponent_rows = w_scales + w_row[None, :] * spans
            exponents = tl.load(exponent_rows + w_column // FP4_BLOCK, inside[:, None], 0)
            b = widen_fp4(pairs.to(tl.int32) >> (w_column % 2 * 4), exponents)
        else:
            b = tl.load(w_pointers + start, inside[:, None], 0.0)
        if w_scales is None or FORMAT == "e2m1":
            total = dot(a, b.to(a.dtype), total)
        else:
            span = start // FP8_BLOCK
            if ROW_RUN * rows_per_output < N:
                scale = tl.load(w_scales + w_row // ROW_RUN * spans + span)[None, :]
            # Otherwise the tile lies within a run of rows. Fewer scales save many registers.
            elif GATED:
                gate_pointer = w_scales + column_tile * (N // 2) // ROW_RUN * spans + span
                up_scale = tl.load(gate_pointer + outputs // ROW_RUN * spans)
                scale = tl.where(column % 2 == 0, tl.load(gate_pointer), up_scale)[None, :]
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
        out_column = column_tile * (N // 2) + tl.arange(0, N // 2)
    else:
        result = total
        out_column = column
    out_pointers = out_rows[:, None] + out_column[None, :]
    tl.store(out_pointers, result, is_row[:, None] & (out_column < outputs)[None, :])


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
    """Computes out [rows, groups, outputs]. Grid: row tiles, column tiles, groups.

    Row tiles come first, so that programs that run together read the same weights.
    """
    group = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    x_row = tl.minimum(row, rows - 1)
    phase = 0
    if w_scales is not None:
        phase = tl.load(phases + group) * PHASE_UNIT
        w_scales += group * scale_group_stride
    _multiply_tile(
        x_rows=x + group * x_group_stride + x_row * x_stride,
        x_scale_rows=None if x_scales is None else x_scales + x_row * spans,
        out_rows=out + group * outputs + row * out_stride,
        is_row=row < rows,
        column_tile=tl.program_id(1),
        w=w + group * w_group_stride,
        w_stride=w_stride,
        w_scales=w_scales,
        phase=phase,
        spans=spans,
        outputs=outputs,
        inputs=inputs,
        GATED=GATED,
        LIMIT=LIMIT,
        FORMAT=FORMAT,
        ROW_RUN=ROW_RUN,
        M=M,
        N=N,
        K=K,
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
    """Computes one output row for each choice of an expert.

    Grid: column tiles, the most row tiles that any routing needs.

    Each program finds its expert from the counts, so the host never learns the routing.
    """
    tile = tl.program_id(1)
    expert_ids = tl.arange(0, EXPERTS2)
    count = tl.load(counts + expert_ids, expert_ids < experts, 0)
    tiles = (count + M - 1) // M
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert < experts:
        # These are the tile's positions among its expert's choices.
        position = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * M + tl.arange(0, M)
        expert_count = tl.load(counts + expert)
        first = tl.sum(tl.where(is_before, count, 0), 0)
        choice = tl.load(order + first + tl.minimum(position, expert_count - 1))
        x_row = (choice // choices_per_row).to(tl.int64)
        phase = 0
        if w_scales is not None:
            phase = tl.load(phases + expert) * PHASE_UNIT
        _multiply_tile(
            x_rows=x + x_row * x_stride,
            x_scale_rows=None if x_scales is None else x_scales + x_row * spans,
            out_rows=out + choice.to(tl.int64) * outputs,
            is_row=position < expert_count,
            column_tile=tl.program_id(0),
            w=w + expert * w_group_stride,
            w_stride=w_stride,
            w_scales=None if w_scales is None else w_scales + expert * scale_group_stride,
            phase=phase,
            spans=spans,
            outputs=outputs,
            inputs=inputs,
            GATED=GATED,
            LIMIT=LIMIT,
            FORMAT=FORMAT,
            ROW_RUN=ROW_RUN,
            M=M,
            N=N,
            K=K,
        )
