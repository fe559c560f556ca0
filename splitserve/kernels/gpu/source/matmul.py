"""Matrix products: dense, for each head, and grouped by expert.

FP8 weights have a scale for each run of 128 inputs, shared by ROW_RUN rows. A shard may
begin `phase` inputs into a run. If x has scales too, the product is in FP8; otherwise the weights
are widened as they are read, as those in FP4 (FORMAT e2m1), int8 and int4 always are.

Programs that share a result meet at a counter, and the last to arrive finishes it for all. None
waits for another, and the order of arrival changes no sum.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import (
    FP4_BLOCK,
    FP8_BLOCK,
    INT_GROUP,
    dot,
    store_quantised,
    widen,
    widen_fp4,
)


@triton.jit
def quantise(
    x,
    codes,
    scales,
    phases,
    x_stride,
    inputs,
    spans,
    PHASE_UNIT: tl.constexpr,
    SPANS: tl.constexpr,
):
    """Rounds x to FP8, with a scale for each token and run. Grid: tokens, groups of SPANS runs."""
    row = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1) * SPANS + tl.arange(0, SPANS)
    column = span[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    if phases is not None:
        column -= tl.load(phases) * PHASE_UNIT
    inside = (column >= 0) & (column < inputs)
    values = tl.load(x + row * x_stride + column, inside, 0.0)
    code_pointers = codes + row * inputs + column
    store_quantised(values, code_pointers, inside, scales + row * spans + span, span < spans)


@triton.jit
def _arrives_last(counter, programs):
    """The last program sees what the others stored, and clears the counter for the next launch."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _load_fp4(rows, scale_rows, step, spans, K: tl.constexpr):
    """One step's K weights of each row. Each byte is read once, so that the loads are wide."""
    byte = (tl.arange(0, K // 2) + step * (K // 2))[None, :]
    pairs = tl.load(rows + byte, byte < spans * (FP4_BLOCK // 2), 0).to(tl.int32)
    span = (tl.arange(0, K // FP4_BLOCK) + step * (K // FP4_BLOCK))[None, :]
    exponents = tl.load(scale_rows + span, span < spans, 0)
    codes = tl.join(pairs, pairs >> 4).reshape(rows.shape[0], K // FP4_BLOCK, FP4_BLOCK)
    return widen_fp4(codes, exponents[:, :, None]).reshape(rows.shape[0], K)


@triton.jit
def _load_integers(rows, scale_rows, step, spans, BITS: tl.constexpr, K: tl.constexpr):
    """Like `_load_fp4`. Past a row's end the scales are zero, and so are the weights."""
    byte = (tl.arange(0, K * BITS // 8) + step * (K * BITS // 8))[None, :]
    codes = tl.load(rows + byte, byte < spans * (INT_GROUP * BITS // 8), 0).to(tl.int32)
    if BITS == 4:
        codes = tl.join(codes & 15, codes >> 4)
    span = (tl.arange(0, K // INT_GROUP) + step * (K // INT_GROUP))[None, :]
    scales = tl.load(scale_rows + span, span < spans, 0.0).to(tl.float32)
    values = codes.reshape(rows.shape[0], K // INT_GROUP, INT_GROUP) - (1 << (BITS - 1))
    return (values.to(tl.float32) * scales[:, :, None]).reshape(rows.shape[0], K)


@triton.jit
def _multiply_tile(
    x_rows,
    x_scale_rows,
    column_tile,
    first_step,
    end_step,
    w,
    w_stride,
    w_scales,
    phase,
    spans,
    outputs,
    inputs,
    GATED: tl.constexpr,
    FORMAT: tl.constexpr,
    ROW_RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Multiplies M rows of x by N weight rows, over some steps of K inputs. Returns [M, N].

    Hopper's instructions need 64 rows in their first operand but only 8 in the second, and only
    the first can be widened in registers. So the weights are the first, except in a large tile in
    FP8: there a thread then holds the sums of 2 rows of x and not of 32, and reads as few scales.
    In a gated tile, gate and up rows alternate.
    """
    rows_first: tl.constexpr = M >= 64 and x_scale_rows is not None
    rows_per_output: tl.constexpr = 2 if GATED else 1
    is_integer: tl.constexpr = FORMAT == "int8" or FORMAT == "int4"
    bits: tl.constexpr = 4 if FORMAT == "int4" else 8
    column = column_tile * N + tl.arange(0, N)
    if GATED:
        w_row = (column // 2 % outputs + column % 2 * outputs).to(tl.int64)
    else:
        w_row = (column % outputs).to(tl.int64)
    w_rows = w + w_row[:, None] * w_stride
    total = tl.zeros((M, N) if rows_first else (N, M), tl.float32)
    for step in range(first_step, end_step):
        k = (step * K + tl.arange(0, K) - phase)[None, :]
        inside = (k >= 0) & (k < inputs) if RAGGED else tl.full((1, K), 1, tl.int1)
        rows = tl.load(x_rows[:, None] + k, inside, 0.0)
        if FORMAT == "e2m1":
            weights = _load_fp4(w_rows, w_scales + w_row[:, None] * spans, step, spans, K)
        elif is_integer:
            scale_rows = w_scales + w_row[:, None] * spans
            weights = _load_integers(w_rows, scale_rows, step, spans, bits, K)
        else:
            weights = tl.load(w_rows + k, inside, 0.0)
        if w_scales is None or FORMAT == "e2m1" or is_integer:
            total = dot(weights.to(rows.dtype), tl.trans(rows), total)
        else:
            # With FP8 weights, a step is one run of inputs.
            if ROW_RUN * rows_per_output < N:
                scale = tl.load(w_scales + w_row // ROW_RUN * spans + step)
            # Otherwise the tile lies within a run of rows. Fewer scales save many registers.
            elif GATED:
                gate_pointer = w_scales + column_tile * (N // 2) // ROW_RUN * spans + step
                up_scale = tl.load(gate_pointer + outputs // ROW_RUN * spans)
                scale = tl.where(column % 2 == 0, tl.load(gate_pointer), up_scale)
            else:
                scale = tl.load(w_scales + column_tile * N // ROW_RUN * spans + step)[None]
            if x_scale_rows is None:
                widened = widen(weights, FORMAT).to(rows.dtype)
                total += dot(widened, tl.trans(rows), None) * scale[:, None]
            else:
                x_scale = tl.load(x_scale_rows + step)
                if rows_first:
                    total += tl.dot(rows, tl.trans(weights)) * (x_scale[:, None] * scale[None, :])
                else:
                    total += tl.dot(weights, tl.trans(rows)) * (scale[:, None] * x_scale[None, :])
    if not rows_first:
        total = tl.trans(total)
    return total


@triton.jit
def _store_tile(
    total,
    column_tile,
    out,
    codes,
    code_scales,
    out_row,
    is_row,
    counters,
    outputs,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Stores a product of [M, N], after any gating. With `codes`, it is also rounded to FP8."""
    width: tl.constexpr = N // 2 if GATED else N
    result = total
    if GATED:
        gate, up = tl.split(tl.reshape(result, (M, width, 2)))
        if LIMIT is not None:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate) * up
    row_start = out_row[:, None] * outputs
    column = column_tile * width + tl.arange(0, width)[None, :]
    tl.store(out + row_start + column, result, is_row[:, None] & (column < outputs))

    if codes is not None:
        # A run of outputs shares a scale, so the last of its tiles rounds all of it.
        span = column_tile * width // FP8_BLOCK
        span_width = tl.minimum(FP8_BLOCK, outputs - span * FP8_BLOCK)
        if _arrives_last(counters + span, tl.cdiv(span_width, width)):
            span_column = span * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
            inside = is_row[:, None] & (span_column < outputs)
            values = tl.load(out + row_start + span_column, inside, 0.0, cache_modifier=".cg")
            scale_pointers = code_scales + out_row * tl.cdiv(outputs, FP8_BLOCK) + span
            store_quantised(values, codes + row_start + span_column, inside, scale_pointers, is_row)


@triton.jit
def _sum_splits(parts, splits, M: tl.constexpr, N: tl.constexpr):
    # Several loads are in flight at once, as many as the registers hold with ease.
    at_once: tl.constexpr = 8 if M * N <= 1024 else 2
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, splits, at_once):
        for offset in tl.static_range(at_once):
            split = first + offset
            total += tl.load(parts + split * (M * N), split < splits, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def matmul(
    x,
    x_scales,
    out,
    codes,
    code_scales,
    w,
    w_scales,
    phases,
    partial_sums,
    split_counters,
    span_counters,
    rows,
    splits,
    x_stride,
    x_group_stride,
    w_stride,
    w_group_stride,
    scale_group_stride,
    spans,
    outputs,
    inputs,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    PHASE_UNIT: tl.constexpr,
    ROW_RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Computes out [rows, groups, outputs]. Grid: row tiles, column tiles, groups x splits.

    Row tiles come first, so that programs that run together read the same weights. A product with
    too few tiles to fill the card also divides its inputs among `splits` programs.
    """
    row_tile = tl.program_id(0)
    column_tile = tl.program_id(1)
    groups = tl.num_programs(2) // splits
    group = (tl.program_id(2) // splits).to(tl.int64)
    split = tl.program_id(2) % splits
    row = row_tile.to(tl.int64) * M + tl.arange(0, M)
    x_row = tl.minimum(row, rows - 1)
    phase = 0
    if phases is not None:
        phase = tl.load(phases + group) * PHASE_UNIT
    steps = tl.cdiv(inputs + phase, K)
    total = _multiply_tile(
        x_rows=x + group * x_group_stride + x_row * x_stride,
        x_scale_rows=None if x_scales is None else x_scales + x_row * spans,
        column_tile=column_tile,
        first_step=steps * split // splits,
        end_step=steps * (split + 1) // splits,
        w=w + group * w_group_stride,
        w_stride=w_stride,
        w_scales=None if w_scales is None else w_scales + group * scale_group_stride,
        phase=phase,
        spans=spans,
        outputs=outputs,
        inputs=inputs,
        GATED=GATED,
        FORMAT=FORMAT,
        ROW_RUN=ROW_RUN,
        RAGGED=RAGGED,
        M=M,
        N=N,
        K=K,
    )
    is_whole = splits == 1
    # The outer test is decided at compile time, and the inner one at run time.
    if partial_sums is not None:  # noqa: SIM102
        if splits > 1:
            tile = (group * tl.num_programs(1) + column_tile) * tl.num_programs(0) + row_tile
            within_tile = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
            parts = partial_sums + tile * splits * (M * N) + within_tile
            tl.store(parts + split * (M * N), total)
            is_whole = _arrives_last(split_counters + tile, splits)
            if is_whole:
                total = _sum_splits(parts, splits, M, N)
    if is_whole:
        _store_tile(
            total=total,
            column_tile=column_tile,
            out=out,
            codes=codes,
            code_scales=code_scales,
            out_row=row * groups + group,
            is_row=row < rows,
            counters=span_counters + row_tile * tl.cdiv(outputs, FP8_BLOCK),
            outputs=outputs,
            GATED=GATED,
            LIMIT=LIMIT,
            M=M,
            N=N,
        )


@triton.jit
def expert_matmul(
    x,
    x_scales,
    out,
    codes,
    code_scales,
    w,
    w_scales,
    phases,
    order,
    counts,
    span_counters,
    choices_per_row,
    x_stride,
    experts,
    w_stride,
    w_group_stride,
    scale_group_stride,
    spans,
    outputs,
    inputs,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    PHASE_UNIT: tl.constexpr,
    ROW_RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    EXPERTS2: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Computes one output row for each choice of an expert. Grid: column tiles, row tiles.

    Each program finds its expert from the counts, so the host never learns the routing. If that
    needs more row tiles than the grid has, programs take several.
    """
    expert_ids = tl.arange(0, EXPERTS2)
    row_tiles = tl.sum(tl.cdiv(tl.load(counts + expert_ids, expert_ids < experts, 0), M), 0)
    for row_tile in range(tl.program_id(1), row_tiles, tl.num_programs(1)):
        count = tl.load(counts + expert_ids, expert_ids < experts, 0)
        tiles = tl.cdiv(count, M)
        is_before = tl.cumsum(tiles, 0) <= row_tile
        expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
        # These are the tile's positions among its expert's choices.
        position = (row_tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * M + tl.arange(0, M)
        expert_count = tl.load(counts + expert)
        first = tl.sum(tl.where(is_before, count, 0), 0)
        choice = tl.load(order + first + tl.minimum(position, expert_count - 1))
        x_row = (choice // choices_per_row).to(tl.int64)
        phase = 0
        if phases is not None:
            phase = tl.load(phases + expert) * PHASE_UNIT
        total = _multiply_tile(
            x_rows=x + x_row * x_stride,
            x_scale_rows=None if x_scales is None else x_scales + x_row * spans,
            column_tile=tl.program_id(0),
            first_step=0,
            end_step=tl.cdiv(inputs + phase, K),
            w=w + expert * w_group_stride,
            w_stride=w_stride,
            w_scales=None if w_scales is None else w_scales + expert * scale_group_stride,
            phase=phase,
            spans=spans,
            outputs=outputs,
            inputs=inputs,
            GATED=GATED,
            FORMAT=FORMAT,
            ROW_RUN=ROW_RUN,
            RAGGED=RAGGED,
            M=M,
            N=N,
            K=K,
        )
        _store_tile(
            total=total,
            column_tile=tl.program_id(0),
            out=out,
            codes=codes,
            code_scales=code_scales,
            out_row=choice.to(tl.int64),
            is_row=position < expert_count,
            counters=span_counters + row_tile * tl.cdiv(outputs, FP8_BLOCK),
            outputs=outputs,
            GATED=GATED,
            LIMIT=LIMIT,
            M=M,
            N=N,
        )
