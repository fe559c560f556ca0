"""Attention over the paged cache. Scores are in base 2, so `scale` includes log2(e).

A cache comes as three views of its entries: `latents`, `ropes` and, if it is FP8, `scales`.
`block_stride` and ENTRY count elements of `latents`.

Every kernel keeps an online softmax, as FlashAttention does: for each query, the largest score so
far (`max_score`), the sum of exponentials (`exp_sum`), and the weighted sum of values (`total`).
`lse` is the log-sum-exp of a query's scores, by which partial results are merged.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import dot, widen


@triton.jit
def _load_entries(
    table,
    position,
    is_valid,
    latents,
    ropes,
    scales,
    block_stride,
    dtype: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT2: tl.constexpr,
    ROPE2: tl.constexpr,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
    LISTED: tl.constexpr = False,
):
    """Returns the latents and RoPE keys at some positions, and zeros where those are not valid.

    Other slots are never read, as they may hold NaN. With LISTED, `table` has slots, not blocks.
    """
    if LISTED:
        slot = tl.load(table + position, is_valid, 0)
        block = slot // BLOCK
        offset = slot % BLOCK
    else:
        block = tl.load(table + position // BLOCK, is_valid, 0)
        offset = position % BLOCK
    entry = (block.to(tl.int64) * block_stride + offset * ENTRY)[:, None]
    is_row = is_valid[:, None]
    latent_column = tl.arange(0, LATENT2)[None, :]
    rope_column = tl.arange(0, ROPE2)[None, :]
    latent = tl.load(latents + entry + latent_column, is_row & (latent_column < LATENT), 0.0)
    if scales is None:
        rope = tl.load(ropes + entry + rope_column, is_row & (rope_column < ROPE), 0.0)
    else:
        # Here `entry` counts bytes, while RoPE keys are bfloat16 and scales are float32.
        rope = tl.load(ropes + entry // 2 + rope_column, is_row & (rope_column < ROPE), 0.0)
        run = tl.arange(0, LATENT2 // RUN)[None, :]
        scale = tl.load(scales + entry // 4 + run, is_row & (run * RUN < LATENT), 0.0)
        runs = tl.reshape(widen(latent, FORMAT), (position.shape[0], LATENT2 // RUN, RUN))
        latent = tl.reshape(runs.to(tl.float32) * scale[:, :, None], latent.shape)
    return latent.to(dtype), rope.to(dtype)


@triton.jit
def _update_softmax(scores, values, max_score, exp_sum, total):
    """Adds one tile of keys to an online softmax."""
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    total = dot(weights.to(values.dtype), values, total * rescale[:, None])
    return new_max, exp_sum * rescale + tl.sum(weights, 1), total


@triton.jit
def _split_length(length, splits, MIN_SPLIT: tl.constexpr):
    """The keys in each split of a context, which is a multiple of MIN_SPLIT."""
    return tl.cdiv(tl.cdiv(length, splits), MIN_SPLIT) * MIN_SPLIT


@triton.jit
def absorbed_attention(
    q_latent,
    q_stride,
    q_head_stride,
    q_rope,
    rope_stride,
    rope_head_stride,
    tables,
    table_stride,
    sequence_of,
    positions,
    scale,
    out,
    lse,
    latents,
    ropes,
    scales,
    block_stride,
    BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT2: tl.constexpr,
    ROPE2: tl.constexpr,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Attends with M heads of one query over one split of its context.

    Grid: tokens x head tiles, splits.

    The grid does not depend on the context, so a graph can replay it. Short contexts leave their
    later splits unused. Without `sequence_of`, each token has a table of its own, of slots.
    """
    head_tiles = tl.cdiv(HEADS, M)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    token = (tl.program_id(0) // head_tiles).to(tl.int64)
    length = tl.load(positions + token) + 1
    first = split * _split_length(length, splits, MIN_SPLIT)
    if first < length:
        end = tl.minimum(length, first + _split_length(length, splits, MIN_SPLIT))
        head = tl.program_id(0) % head_tiles * M + tl.arange(0, M)
        head_row = head[:, None]
        latent_column = tl.arange(0, LATENT2)[None, :]
        rope_column = tl.arange(0, ROPE2)[None, :]
        inside = (head_row < HEADS) & (latent_column < LATENT)
        latent_rows = q_latent + token * q_stride + head_row * q_head_stride
        q = tl.load(latent_rows + latent_column, inside, 0.0)
        rope_rows = q_rope + token * rope_stride + head_row * rope_head_stride
        q_rotated = tl.load(rope_rows + rope_column, (head_row < HEADS) & (rope_column < ROPE), 0.0)
        if sequence_of is None:
            table = tables + token * table_stride
        else:
            table = tables + tl.load(sequence_of + token).to(tl.int64) * table_stride
        max_score = tl.full((M,), -float("inf"), tl.float32)
        exp_sum = tl.zeros((M,), tl.float32)
        total = tl.zeros((M, LATENT2), tl.float32)
        for start in range(first, end, N):
            position = start + tl.arange(0, N)
            latent, rope = _load_entries(
                table=table,
                position=position,
                is_valid=position < end,
                latents=latents,
                ropes=ropes,
                scales=scales,
                block_stride=block_stride,
                dtype=q.dtype,
                BLOCK=BLOCK,
                ENTRY=ENTRY,
                LATENT=LATENT,
                ROPE=ROPE,
                LATENT2=LATENT2,
                ROPE2=ROPE2,
                RUN=RUN,
                FORMAT=FORMAT,
                LISTED=sequence_of is None,
            )
            scores = dot(q, tl.trans(latent), dot(q_rotated, tl.trans(rope), None)) * scale
            scores = tl.where((position < end)[None, :], scores, -float("inf"))
            max_score, exp_sum, total = _update_softmax(scores, latent, max_score, exp_sum, total)
        row = (token * HEADS + head) * splits + split
        tl.store(out + row[:, None] * LATENT + latent_column, total / exp_sum[:, None], inside)
        if lse is not None:
            tl.store(lse + row, max_score + tl.log2(exp_sum), head < HEADS)


@triton.jit
def merge_splits(
    parts,
    lse,
    positions,
    out,
    out_lse,
    heads,
    splits,
    LATENT: tl.constexpr,
    LATENT2: tl.constexpr,
    SPLITS2: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
):
    """Joins the results of a context's splits, each weighted by its sum. Grid: tokens x heads."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(positions + row // heads) + 1
    split = tl.arange(0, SPLITS2)
    column = tl.arange(0, LATENT2)
    is_used = split * _split_length(length, splits, MIN_SPLIT) < length
    split_lse = tl.load(lse + row * splits + split, is_used, -float("inf"))
    weights = tl.exp2(split_lse - tl.max(split_lse, 0))
    pointers = parts + (row * splits + split[:, None]) * LATENT + column[None, :]
    values = tl.load(pointers, is_used[:, None] & (column < LATENT)[None, :], 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * LATENT + column, merged, (column < LATENT) & (length > 0))
    if out_lse is not None:
        tl.store(out_lse + row, tl.max(split_lse, 0) + tl.log2(tl.sum(weights, 0)), length > 0)


@triton.jit
def gather_entries(
    tables,
    table_stride,
    key_starts,
    first_sequence,
    segment_start,
    segment_end,
    out_latents,
    out_ropes,
    latents,
    ropes,
    scales,
    block_stride,
    BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT2: tl.constexpr,
    ROPE2: tl.constexpr,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
    N: tl.constexpr,
):
    """Copies a segment of the contexts, which are laid end to end. Grid: key tiles, sequences."""
    sequence = (first_sequence + tl.program_id(1)).to(tl.int64)
    context_start = tl.load(key_starts + sequence)
    first = tl.maximum(context_start, segment_start) + tl.program_id(0) * N
    end = tl.minimum(tl.load(key_starts + sequence + 1), segment_end)
    if first < end:
        key = first + tl.arange(0, N)
        latent, rope = _load_entries(
            table=tables + sequence * table_stride,
            position=key - context_start,
            is_valid=key < end,
            latents=latents,
            ropes=ropes,
            scales=scales,
            block_stride=block_stride,
            dtype=out_latents.dtype.element_ty,
            BLOCK=BLOCK,
            ENTRY=ENTRY,
            LATENT=LATENT,
            ROPE=ROPE,
            LATENT2=LATENT2,
            ROPE2=ROPE2,
            RUN=RUN,
            FORMAT=FORMAT,
        )
        row = (key - segment_start)[:, None]
        is_row = (key < end)[:, None]
        latent_column = tl.arange(0, LATENT2)[None, :]
        rope_column = tl.arange(0, ROPE2)[None, :]
        tl.store(
            out_latents + row * LATENT + latent_column, latent, is_row & (latent_column < LATENT)
        )
        tl.store(out_ropes + row * ROPE + rope_column, rope, is_row & (rope_column < ROPE))


@triton.jit
def expanded_attention(
    q,
    q_stride,
    q_head_stride,
    keys,
    ropes,
    values,
    query_starts,
    key_starts,
    first_sequence,
    segment_start,
    segment_end,
    scale,
    out,
    carried,
    carried_lse,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    NOPE2: tl.constexpr,
    ROPE2: tl.constexpr,
    VALUE2: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Attends with M queries of one head over a segment of expanded keys.

    Grid: query tiles, heads, sequences.

    A context that goes on past the segment leaves its online softmax in `carried`.
    """
    head = tl.program_id(1)
    sequence = first_sequence + tl.program_id(2)
    first_query = tl.load(query_starts + sequence)
    queries = tl.load(query_starts + sequence + 1) - first_query
    # The last queries have the most keys, so their tiles start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    if first_row < queries:
        context_start = tl.load(key_starts + sequence)
        length = (tl.load(key_starts + sequence + 1) - context_start).to(tl.int32)
        # From here on, keys count from the segment's start, so `first_key` may be negative.
        first_key = (context_start - segment_start).to(tl.int32)
        segment_keys = (segment_end - segment_start).to(tl.int32)
        # This is the key of the tile's first query, which is the last that this query may see.
        diagonal_key = first_key + length - queries + first_row
        end = tl.minimum(tl.minimum(diagonal_key + M, first_key + length), segment_keys)

        is_row = (first_row + tl.arange(0, M) < queries)[:, None]
        token = (first_query + first_row + tl.arange(0, M)).to(tl.int64)[:, None]
        nope_column = tl.arange(0, NOPE2)[None, :]
        rope_column = tl.arange(0, ROPE2)[None, :]
        value_column = tl.arange(0, VALUE2)[None, :]
        q_rows = q + token * q_stride + head * q_head_stride
        q_nope = tl.load(q_rows + nope_column, is_row & (nope_column < NOPE), 0.0)
        q_rope = tl.load(q_rows + NOPE + rope_column, is_row & (rope_column < ROPE), 0.0)
        row = token * HEADS + head
        is_carried = is_row & (first_key < 0)
        total = tl.load(
            carried + row * VALUE + value_column, is_carried & (value_column < VALUE), 0.0
        )
        max_score = tl.reshape(tl.load(carried_lse + row, is_carried, -1e30), (M,))
        # A carried result is normalised, so its sum is 1 when its largest score is taken as `lse`.
        exp_sum = tl.zeros((M,), tl.float32) + (first_key < 0).to(tl.float32)
        for start in range(tl.maximum(first_key, 0), end, N):
            key = start + tl.arange(0, N)
            key_row = key.to(tl.int64)[:, None]
            is_key = (key < end)[:, None]
            nope_rows = keys + (key_row * HEADS + head) * NOPE
            nope = tl.load(nope_rows + nope_column, is_key & (nope_column < NOPE), 0.0)
            rope = tl.load(ropes + key_row * ROPE + rope_column, is_key & (rope_column < ROPE), 0.0)
            value_rows = values + (key_row * HEADS + head) * VALUE
            value = tl.load(value_rows + value_column, is_key & (value_column < VALUE), 0.0)
            scores = dot(q_nope, tl.trans(nope), dot(q_rope, tl.trans(rope), None)) * scale
            last_visible = tl.minimum(diagonal_key + tl.arange(0, M), end - 1)
            scores = tl.where(key[None, :] <= last_visible[:, None], scores, -float("inf"))
            max_score, exp_sum, total = _update_softmax(scores, value, max_score, exp_sum, total)
        total /= exp_sum[:, None]
        if first_key + length <= segment_keys:
            tl.store(out + row * VALUE + value_column, total, is_row & (value_column < VALUE))
        else:
            tl.store(carried + row * VALUE + value_column, total, is_row & (value_column < VALUE))
            tl.store(carried_lse + row, (max_score + tl.log2(exp_sum))[:, None], is_row)


@triton.jit
def grouped_attention(
    q,
    q_stride,
    tables,
    table_stride,
    sequence_of,
    positions,
    query_starts,
    scale,
    out,
    cache,
    block_stride,
    BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH2: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Attends with a group's heads, for as many tokens as M rows hold. Grid: tokens, groups.

    The program of a tile's first token does all its work, so the grid needs no list of tiles.
    """
    first = tl.program_id(0)
    group = tl.program_id(1)
    sequence = tl.load(sequence_of + first).to(tl.int64)
    if (first - tl.load(query_starts + sequence)) % (M // GROUP_HEADS) == 0:
        tokens = tl.minimum(M // GROUP_HEADS, tl.load(query_starts + sequence + 1) - first)
        token_offset = tl.arange(0, M)[:, None] // GROUP_HEADS
        column = tl.arange(0, WIDTH2)[None, :]
        head = group * GROUP_HEADS + tl.arange(0, M)[:, None] % GROUP_HEADS
        token = (first + token_offset).to(tl.int64)
        inside = (token_offset < tokens) & (column < WIDTH)
        queries = tl.load(q + token * q_stride + head * WIDTH + column, inside, 0.0)
        position = tl.load(positions + first)
        max_score = tl.full((M,), -float("inf"), tl.float32)
        exp_sum = tl.zeros((M,), tl.float32)
        total = tl.zeros((M, WIDTH2), tl.float32)
        for start in range(0, position + tokens, N):
            key = start + tl.arange(0, N)
            is_valid = key < position + tokens
            block = tl.load(tables + sequence * table_stride + key // BLOCK, is_valid, 0)
            entry = block.to(tl.int64) * block_stride + key % BLOCK * ENTRY + group * 2 * WIDTH
            key_pointers = cache + entry[:, None] + column
            is_read = is_valid[:, None] & (column < WIDTH)
            keys = tl.load(key_pointers, is_read, 0.0).to(queries.dtype)
            scores = dot(queries, tl.trans(keys), None)
            is_visible = key[None, :] <= position + token_offset
            scores = tl.where(is_visible, scores * scale, -float("inf"))
            values = tl.load(key_pointers + WIDTH, is_read, 0.0).to(queries.dtype)
            max_score, exp_sum, total = _update_softmax(scores, values, max_score, exp_sum, total)
        row = token * tl.num_programs(1) * GROUP_HEADS + head
        tl.store(out + row * WIDTH + column, total / exp_sum[:, None], inside)
