"""Attention over the paged cache. Scores are in base 2, so `scale` includes log2(e).

A cache comes as three views of its entries: `latents`, `ropes` and, if it is FP8, `scales`.
`block_stride` and ENTRY count elements of `latents`.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import dot, widen


@triton.jit
def _entries(
    table,
    position,
    is_known,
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
    """Slots that are not known are never read, as they may hold NaN."""
    if LISTED:
        slot = tl.load(table + position, is_known, 0)
        block, offset = slot // BLOCK, slot % BLOCK
    else:
        block, offset = tl.load(table + position // BLOCK, is_known, 0), position % BLOCK
    entry, known = (block.to(tl.int64) * block_stride + offset * ENTRY)[:, None], is_known[:, None]
    at, r = tl.arange(0, LATENT2)[None, :], tl.arange(0, ROPE2)[None, :]
    latent = tl.load(latents + entry + at, known & (at < LATENT), 0.0)
    if scales is None:
        rope = tl.load(ropes + entry + r, known & (r < ROPE), 0.0)
    else:
        rope = tl.load(ropes + entry // 2 + r, known & (r < ROPE), 0.0)
        run = tl.arange(0, LATENT2 // RUN)[None, :]
        scale = tl.load(scales + entry // 4 + run, known & (run * RUN < LATENT), 0.0)
        runs = tl.reshape(widen(latent, FORMAT), (position.shape[0], LATENT2 // RUN, RUN))
        latent = tl.reshape(runs.to(tl.float32) * scale[:, :, None], latent.shape)
    return latent.to(dtype), rope.to(dtype)


@triton.jit
def _take_in(scores, values, largest, mass, total):
    """One more stretch of a running softmax."""
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    shares, kept = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
    total = dot(shares.to(values.dtype), values, total * kept[:, None])
    return new_largest, mass * kept + tl.sum(shares, 1), total


@triton.jit
def _split_length(length, splits, LEAST: tl.constexpr):
    return tl.cdiv(tl.cdiv(length, splits), LEAST) * LEAST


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
    log_mass,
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
    LEAST: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """M heads of one query, over one split of its context. Grid: tokens x head tiles, splits.

    The grid does not depend on the context, so a graph can replay it. Short contexts leave their
    later splits unused. Without `sequence_of`, each token has a table of its own, of slots.
    """
    head_tiles, split, splits = tl.cdiv(HEADS, M), tl.program_id(1), tl.num_programs(1)
    token = (tl.program_id(0) // head_tiles).to(tl.int64)
    length = tl.load(positions + token) + 1
    first = split * _split_length(length, splits, LEAST)
    if first < length:
        end = tl.minimum(length, first + _split_length(length, splits, LEAST))
        head = tl.program_id(0) % head_tiles * M + tl.arange(0, M)
        h, at, r = head[:, None], tl.arange(0, LATENT2)[None, :], tl.arange(0, ROPE2)[None, :]
        inside = (h < HEADS) & (at < LATENT)
        q = tl.load(q_latent + token * q_stride + h * q_head_stride + at, inside, 0.0)
        q_turned = tl.load(
            q_rope + token * rope_stride + h * rope_head_stride + r, (h < HEADS) & (r < ROPE), 0.0
        )
        if sequence_of is None:
            table = tables + token * table_stride
        else:
            table = tables + tl.load(sequence_of + token).to(tl.int64) * table_stride
        largest = tl.full((M,), -float("inf"), tl.float32)
        mass, total = tl.zeros((M,), tl.float32), tl.zeros((M, LATENT2), tl.float32)
        for start in range(first, end, N):
            position = start + tl.arange(0, N)
            latent, rope = _entries(
                table,
                position,
                position < end,
                latents,
                ropes,
                scales,
                block_stride,
                q.dtype,
                BLOCK,
                ENTRY,
                LATENT,
                ROPE,
                LATENT2,
                ROPE2,
                RUN,
                FORMAT,
                sequence_of is None,
            )
            scores = dot(q, tl.trans(latent), dot(q_turned, tl.trans(rope), None)) * scale
            scores = tl.where((position < end)[None, :], scores, -float("inf"))
            largest, mass, total = _take_in(scores, latent, largest, mass, total)
        row = (token * HEADS + head) * splits + split
        tl.store(out + row[:, None] * LATENT + at, total / mass[:, None], inside)
        if log_mass is not None:
            tl.store(log_mass + row, largest + tl.log2(mass), head < HEADS)


@triton.jit
def merge_splits(
    parts,
    log_mass,
    positions,
    out,
    out_log_mass,
    heads,
    splits,
    LATENT: tl.constexpr,
    LATENT2: tl.constexpr,
    SPLITS2: tl.constexpr,
    LEAST: tl.constexpr,
):
    """Grid: tokens x heads."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(positions + row // heads) + 1
    split, at = tl.arange(0, SPLITS2), tl.arange(0, LATENT2)
    is_used = split * _split_length(length, splits, LEAST) < length
    logs = tl.load(log_mass + row * splits + split, is_used, -float("inf"))
    shares = tl.exp2(logs - tl.max(logs, 0))
    places = parts + (row * splits + split[:, None]) * LATENT + at[None, :]
    values = tl.load(places, is_used[:, None] & (at < LATENT)[None, :], 0.0)
    merged = tl.sum(values * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + row * LATENT + at, merged, (at < LATENT) & (length > 0))
    if out_log_mass is not None:
        tl.store(out_log_mass + row, tl.max(logs, 0) + tl.log2(tl.sum(shares, 0)), length > 0)


@triton.jit
def gather_entries(
    tables,
    table_stride,
    key_starts,
    first_sequence,
    window_start,
    window_end,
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
    """Copies a window of the contexts, laid end to end. Grid: key tiles, sequences."""
    sequence = (first_sequence + tl.program_id(1)).to(tl.int64)
    origin = tl.load(key_starts + sequence)
    first = tl.maximum(origin, window_start) + tl.program_id(0) * N
    end = tl.minimum(tl.load(key_starts + sequence + 1), window_end)
    if first < end:
        key = first + tl.arange(0, N)
        latent, rope = _entries(
            tables + sequence * table_stride,
            key - origin,
            key < end,
            latents,
            ropes,
            scales,
            block_stride,
            out_latents.dtype.element_ty,
            BLOCK,
            ENTRY,
            LATENT,
            ROPE,
            LATENT2,
            ROPE2,
            RUN,
            FORMAT,
        )
        row, known = (key - window_start)[:, None], (key < end)[:, None]
        at, r = tl.arange(0, LATENT2)[None, :], tl.arange(0, ROPE2)[None, :]
        tl.store(out_latents + row * LATENT + at, latent, known & (at < LATENT))
        tl.store(out_ropes + row * ROPE + r, rope, known & (r < ROPE))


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
    window_start,
    window_end,
    scale,
    out,
    carried,
    carried_log_mass,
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
    """M queries of one head, over a window of expanded keys. Grid: query tiles, heads, sequences.

    A context that goes on past the window leaves its running softmax in `carried`.
    """
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    first_query = tl.load(query_starts + sequence)
    queries = tl.load(query_starts + sequence + 1) - first_query
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * M  # the longest tiles start first
    if first_row < queries:
        origin = tl.load(key_starts + sequence)
        length = (tl.load(key_starts + sequence + 1) - origin).to(tl.int32)
        # From here on, keys count from the window's start.
        shift, window = (
            (origin - window_start).to(tl.int32),
            (window_end - window_start).to(tl.int32),
        )
        own_key = shift + length - queries + first_row
        end = tl.minimum(tl.minimum(own_key + M, shift + length), window)

        is_row = (first_row + tl.arange(0, M) < queries)[:, None]
        token = (first_query + first_row + tl.arange(0, M)).to(tl.int64)[:, None]
        n, r = tl.arange(0, NOPE2)[None, :], tl.arange(0, ROPE2)[None, :]
        v = tl.arange(0, VALUE2)[None, :]
        q_rows = q + token * q_stride + head * q_head_stride
        q_nope = tl.load(q_rows + n, is_row & (n < NOPE), 0.0)
        q_rope = tl.load(q_rows + NOPE + r, is_row & (r < ROPE), 0.0)
        row, is_carried = token * HEADS + head, is_row & (shift < 0)
        total = tl.load(carried + row * VALUE + v, is_carried & (v < VALUE), 0.0)
        largest = tl.reshape(tl.load(carried_log_mass + row, is_carried, -1e30), (M,))
        mass = tl.zeros((M,), tl.float32) + (shift < 0).to(tl.float32)
        for start in range(tl.maximum(shift, 0), end, N):
            key = start + tl.arange(0, N)
            k, known = key.to(tl.int64)[:, None], (key < end)[:, None]
            nope = tl.load(keys + (k * HEADS + head) * NOPE + n, known & (n < NOPE), 0.0)
            rope = tl.load(ropes + k * ROPE + r, known & (r < ROPE), 0.0)
            value = tl.load(values + (k * HEADS + head) * VALUE + v, known & (v < VALUE), 0.0)
            scores = dot(q_nope, tl.trans(nope), dot(q_rope, tl.trans(rope), None)) * scale
            last_seen = tl.minimum(own_key + tl.arange(0, M), end - 1)
            scores = tl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
            largest, mass, total = _take_in(scores, value, largest, mass, total)
        total /= mass[:, None]
        if shift + length <= window:
            tl.store(out + row * VALUE + v, total, is_row & (v < VALUE))
        else:
            tl.store(carried + row * VALUE + v, total, is_row & (v < VALUE))
            tl.store(carried_log_mass + row, (largest + tl.log2(mass))[:, None], is_row)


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
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH2: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """A group's heads, for as many tokens as M rows hold. Grid: tokens, groups.

    The program of a tile's first token does all its work, so the grid needs no list of tiles.
    """
    first, group = tl.program_id(0), tl.program_id(1)
    sequence = tl.load(sequence_of + first).to(tl.int64)
    if (first - tl.load(query_starts + sequence)) % (M // MEMBERS) == 0:
        tokens = tl.minimum(M // MEMBERS, tl.load(query_starts + sequence + 1) - first)
        later, at = tl.arange(0, M)[:, None] // MEMBERS, tl.arange(0, WIDTH2)[None, :]
        head = group * MEMBERS + tl.arange(0, M)[:, None] % MEMBERS
        token, inside = (first + later).to(tl.int64), (later < tokens) & (at < WIDTH)
        queries = tl.load(q + token * q_stride + head * WIDTH + at, inside, 0.0)
        position = tl.load(positions + first)
        largest = tl.full((M,), -float("inf"), tl.float32)
        mass, total = tl.zeros((M,), tl.float32), tl.zeros((M, WIDTH2), tl.float32)
        for start in range(0, position + tokens, N):
            key = start + tl.arange(0, N)
            is_known = key < position + tokens
            block = tl.load(tables + sequence * table_stride + key // BLOCK, is_known, 0)
            entry = block.to(tl.int64) * block_stride + key % BLOCK * ENTRY + group * 2 * WIDTH
            own, known = cache + entry[:, None] + at, is_known[:, None] & (at < WIDTH)
            scores = dot(queries, tl.trans(tl.load(own, known, 0.0).to(queries.dtype)), None)
            scores = tl.where(key[None, :] <= position + later, scores * scale, -float("inf"))
            values = tl.load(own + WIDTH, known, 0.0).to(queries.dtype)
            largest, mass, total = _take_in(scores, values, largest, mass, total)
        row = token * tl.num_programs(1) * MEMBERS + head
        tl.store(out + row * WIDTH + at, total / mass[:, None], inside)
