"""Moves tokens into and out of the expert exchange's buffers. `RowKernels` defines each kernel.

Values are copied as bytes, and scales and weights as 32-bit words.
"""

import triton
import triton.language as tl


@triton.jit
def place_rows(
    groups,
    slots,
    serves,
    positions,
    counts,
    overflowed,
    tokens,
    capacity,
    group_count,
    choice_stride,
    TOP_K: tl.constexpr,
    TOP_K2: tl.constexpr,
    STEP: tl.constexpr,
):
    """Numbers the tokens that need a peer. Grid: peers."""
    peer = tl.program_id(0)
    choice = tl.arange(0, TOP_K2)[None, :]
    count = 0
    for start in range(0, tokens, STEP):
        token = start + tl.arange(0, STEP)
        offset = token[:, None].to(tl.int64) * choice_stride + choice
        is_choice = tl.load(slots + offset, (token[:, None] < tokens) & (choice < TOP_K), -1) >= 0
        group = tl.load(groups + offset, is_choice, 0)
        is_served = tl.load(serves + peer * group_count + group, is_choice, 0)
        needs = tl.max(is_served.to(tl.int32), 1)
        position = count + tl.cumsum(needs, 0) - 1
        position = tl.where((needs > 0) & (position < capacity), position, -1)
        tl.store(positions + token * tl.num_programs(0) + peer, position, token < tokens)
        count += tl.sum(needs, 0)
    tl.store(counts + peer, count)
    tl.store(overflowed, 1, count > capacity)


@triton.jit
def pack_rows(
    values,
    scales,
    groups,
    slots,
    weights,
    out_values,
    out_scales,
    out_groups,
    out_slots,
    out_weights,
    serves,
    positions,
    counts,
    starts,
    tokens,
    padded_rows,
    peers,
    group_count,
    scale_stride,
    choice_stride,
    value_stride,
    out_stride,
    width,
    spans,
    TOP_K: tl.constexpr,
    TOP_K2: tl.constexpr,
    SPANS2: tl.constexpr,
    PEERS: tl.constexpr,
    N: tl.constexpr,
):
    """Grid: tokens or padded rows, columns. The first column's programs copy the words too."""
    token = tl.program_id(0).to(tl.int64)
    is_first = tl.program_id(1) == 0
    column = tl.program_id(1) * N + tl.arange(0, N)
    choice = tl.arange(0, TOP_K2)
    span = tl.arange(0, SPANS2)
    has_choice = is_first & (choice < TOP_K)
    has_span = is_first & (span < spans)
    out_word_stride = out_stride // 4

    if token < tokens:
        value = tl.load(values + token * value_stride + column, column < width, 0)
        slot = tl.load(slots + token * choice_stride + choice, has_choice, -1)
        group = tl.load(groups + token * choice_stride + choice, slot >= 0, 0)
        weight = tl.load(weights + token * choice_stride + choice, has_choice, 0)
        if scales is not None:
            scale = tl.load(scales + token * scale_stride + span, has_span, 0)
        for peer in range(peers):
            position = tl.load(positions + token * peers + peer)
            if position >= 0:
                row = (tl.load(starts + peer) + position).to(tl.int64)
                tl.store(out_values + row * out_stride + column, value, column < width)
                words = row * out_word_stride
                is_served = tl.load(serves + peer * group_count + group, slot >= 0, 0) != 0
                tl.store(out_slots + words + choice, tl.where(is_served, slot, -1), has_choice)
                tl.store(out_groups + words + choice, group, has_choice)
                tl.store(out_weights + words + choice, weight, has_choice)
                if scales is not None:
                    tl.store(out_scales + words + span, scale, has_span)

    if is_first & (token < padded_rows):
        for first_peer in range(0, peers, PEERS):
            others = first_peer + tl.arange(0, PEERS)[:, None]
            is_empty = token >= tl.load(counts + others, others < peers, padded_rows)
            empty_words = (tl.load(starts + others, is_empty, 0) + token) * out_word_stride
            tl.store(out_slots + empty_words + choice[None, :], -1, is_empty & has_choice[None, :])


@triton.jit
def unpack_rows(
    values,
    scales,
    groups,
    slots,
    weights,
    out_values,
    out_scales,
    out_groups,
    out_slots,
    out_weights,
    results,
    stride,
    width,
    result_width,
    spans,
    TOP_K: tl.constexpr,
    TOP_K2: tl.constexpr,
    SPANS2: tl.constexpr,
    N: tl.constexpr,
):
    """Grid: rows, columns of the results' bytes. Of an empty row, only the choices are copied."""
    row = tl.program_id(0).to(tl.int64)
    is_first = tl.program_id(1) == 0
    column = tl.program_id(1) * N + tl.arange(0, N)
    choice = tl.arange(0, TOP_K2)
    words = row * (stride // 4)
    slot = tl.load(slots + words + choice, choice < TOP_K, -1)
    has_choice = is_first & (choice < TOP_K)
    out_choice = row * TOP_K + choice
    tl.store(out_slots + out_choice, slot, has_choice)
    tl.store(out_groups + out_choice, tl.load(groups + words + choice, has_choice), has_choice)
    tl.store(out_weights + out_choice, tl.load(weights + words + choice, has_choice), has_choice)
    if tl.max(slot, 0) >= 0:
        value = tl.load(values + row * stride + column, column < width)
        tl.store(out_values + row * width + column, value, column < width)
        tl.store(results + row * result_width + column, 0, column < result_width)
        if scales is not None:
            span = tl.arange(0, SPANS2)
            has_span = is_first & (span < spans)
            scale = tl.load(scales + words + span, has_span)
            tl.store(out_scales + row * spans + span, scale, has_span)


@triton.jit
def sum_rows(out, returned, positions, starts, peers, adds, out_stride, width, N: tl.constexpr):
    """Grid: tokens, columns. Peers are added in order, so the sum is the same in every run."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * N + tl.arange(0, N)
    out_row = out + token * out_stride + column
    total = tl.load(out_row, (column < width) & (adds != 0), 0.0).to(tl.float32)
    for peer in range(peers):
        position = tl.load(positions + token * peers + peer)
        if position >= 0:
            row = (tl.load(starts + peer) + position).to(tl.int64)
            total += tl.load(returned + row * width + column, column < width, 0.0).to(tl.float32)
    tl.store(out_row, total, column < width)
