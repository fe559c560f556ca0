"""Attention over the paged cache. Scores are in base 2, so `scale` includes log2(e).

Every kernel keeps an online softmax, as FlashAttention does: for each query, the largest score so
far (`max_score`), the sum of exponentials (`exp_sum`), and the weighted sum of values (`total`).
`lse` is the log-sum-exp of a query's scores, by which partial results are merged.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.entries import load_entries
from splitserve.kernels.gpu.source.numbers import dot


@triton.jit
def update_softmax(scores, scale, values, max_score, exp_sum, total):
    """Adds one tile of keys to an online softmax. Scaling here makes it part of a multiply-add."""
    new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    total = dot(weights.to(values.dtype), values, total * rescale[:, None])
    return new_max, exp_sum * rescale + tl.sum(weights, 1), total


@triton.jit
def gather_entries(
    cache,
    tables,
    table_stride,
    out_latents,
    out_ropes,
    key_starts,
    first_sequence,
    skipped_keys,
    segment_keys,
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
    """Copies a segment of the contexts, which are laid end to end. Grid: key tiles, sequences.

    The segment starts after `skipped_keys` of its first sequence.
    """
    segment_start = tl.load(key_starts + first_sequence) + skipped_keys
    sequence = (first_sequence + tl.program_id(1)).to(tl.int64)
    context_start = tl.load(key_starts + sequence)
    first = tl.maximum(context_start, segment_start) + tl.program_id(0) * N
    end = tl.minimum(tl.load(key_starts + sequence + 1), segment_start + segment_keys)
    if first < end:
        key = first + tl.arange(0, N)
        position = key - context_start
        latent, rope = load_entries(
            block=tl.load(tables + sequence * table_stride + position // BLOCK, key < end, 0),
            offset=position % BLOCK,
            is_valid=key < end,
            cache=cache,
            block_stride=block_stride,
            dtype=out_latents.dtype.element_ty,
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
    keys,
    ropes,
    values,
    out,
    carried,
    carried_lse,
    query_starts,
    key_starts,
    first_sequence,
    skipped_keys,
    segment_keys,
    q_stride,
    q_head_stride,
    scale,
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
        segment_start = tl.load(key_starts + first_sequence) + skipped_keys
        first_key = (context_start - segment_start).to(tl.int32)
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
        begin = tl.maximum(first_key, 0)
        # Every query sees the whole tiles before the diagonal, so those need no mask.
        diagonal = begin + tl.maximum(tl.minimum(diagonal_key + 1, end) - begin, 0) // N * N
        last_visible = tl.minimum(diagonal_key + tl.arange(0, M), end - 1)
        for is_masked in tl.static_range(2):
            for start in range(diagonal if is_masked else begin, end if is_masked else diagonal, N):
                key = start + tl.arange(0, N)
                key_row = key.to(tl.int64)[:, None]
                is_key = (key < end)[:, None] if is_masked else True
                nope_rows = keys + (key_row * HEADS + head) * NOPE
                nope = tl.load(nope_rows + nope_column, (nope_column < NOPE) & is_key, 0.0)
                rope_rows = ropes + key_row * ROPE
                rope = tl.load(rope_rows + rope_column, (rope_column < ROPE) & is_key, 0.0)
                value_rows = values + (key_row * HEADS + head) * VALUE
                value = tl.load(value_rows + value_column, (value_column < VALUE) & is_key, 0.0)
                scores = dot(q_nope, tl.trans(nope), dot(q_rope, tl.trans(rope), None))
                if is_masked:
                    scores = tl.where(key[None, :] <= last_visible[:, None], scores, -float("inf"))
                max_score, exp_sum, total = update_softmax(
                    scores, scale, value, max_score, exp_sum, total
                )
        total /= exp_sum[:, None]
        if first_key + length <= segment_keys:
            tl.store(out + row * VALUE + value_column, total, is_row & (value_column < VALUE))
        else:
            tl.store(carried + row * VALUE + value_column, total, is_row & (value_column < VALUE))
            tl.store(carried_lse + row, (max_score + tl.log2(exp_sum))[:, None], is_row)


@triton.jit
def grouped_attention(
    q,
    cache,
    tables,
    table_stride,
    sequence_of,
    positions,
    query_starts,
    out,
    q_stride,
    scale,
    block_stride,
    BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT2: tl.constexpr,
    ROPE2: tl.constexpr,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Attends with a group's heads, for as many tokens as M rows hold. Grid: tokens, groups.

    The program of a tile's first token does all its work, so the grid needs no list of tiles.
    A key and a value are each read as a latent with no RoPE key.
    """
    first = tl.program_id(0)
    group = tl.program_id(1)
    sequence = tl.load(sequence_of + first).to(tl.int64)
    if (first - tl.load(query_starts + sequence)) % (M // GROUP_HEADS) == 0:
        tokens = tl.minimum(M // GROUP_HEADS, tl.load(query_starts + sequence + 1) - first)
        token_offset = tl.arange(0, M)[:, None] // GROUP_HEADS
        column = tl.arange(0, LATENT2)[None, :]
        head = group * GROUP_HEADS + tl.arange(0, M)[:, None] % GROUP_HEADS
        token = (first + token_offset).to(tl.int64)
        inside = (token_offset < tokens) & (column < LATENT)
        queries = tl.load(q + token * q_stride + head * LATENT + column, inside, 0.0)
        position = tl.load(positions + first)
        max_score = tl.full((M,), -float("inf"), tl.float32)
        exp_sum = tl.zeros((M,), tl.float32)
        total = tl.zeros((M, LATENT2), tl.float32)
        for start in range(0, position + tokens, N):
            key = start + tl.arange(0, N)
            is_valid = key < position + tokens
            block = tl.load(tables + sequence * table_stride + key // BLOCK, is_valid, 0)
            keys, _ = load_entries(
                block=block,
                offset=key % BLOCK,
                is_valid=is_valid,
                cache=cache + group * GROUP_STRIDE,
                block_stride=block_stride,
                dtype=queries.dtype,
                ENTRY=ENTRY,
                LATENT=LATENT,
                ROPE=ROPE,
                LATENT2=LATENT2,
                ROPE2=ROPE2,
                RUN=RUN,
                FORMAT=FORMAT,
            )
            scores = dot(queries, tl.trans(keys), None)
            is_visible = key[None, :] <= position + token_offset
            scores = tl.where(is_visible, scores, -float("inf"))
            values, _ = load_entries(
                block=block,
                offset=key % BLOCK,
                is_valid=is_valid,
                cache=cache + group * GROUP_STRIDE + VALUE_OFFSET,
                block_stride=block_stride,
                dtype=queries.dtype,
                ENTRY=ENTRY,
                LATENT=LATENT,
                ROPE=ROPE,
                LATENT2=LATENT2,
                ROPE2=ROPE2,
                RUN=RUN,
                FORMAT=FORMAT,
            )
            max_score, exp_sum, total = update_softmax(
                scores, scale, values, max_score, exp_sum, total
            )
        row = token * tl.num_programs(1) * GROUP_HEADS + head
        tl.store(out + row * LATENT + column, total / exp_sum[:, None], inside)
