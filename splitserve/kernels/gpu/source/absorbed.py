"""MLA on the cache entries themselves, with the keys dealt evenly among the programs.

The queries' contexts are laid end to end, and cut into one share for each program. A program may
so have many short contexts, or a split of a long one. The grid does not depend on the lengths, so
a graph can replay it.

A plan has a row for each program, and one more. A row's first two numbers are a cut: the query and
the key at which that program starts. The other three describe one context that was split, if there
are so many: its query, its first program and its number of splits.

A program writes at most two splits, each to its own place in `parts`. The first of its places is
for a context that an earlier program began, and the second for one that it begins itself.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.attention import update_softmax
from splitserve.kernels.gpu.source.entries import load_entries, tile_slots
from splitserve.kernels.gpu.source.numbers import dot

PLAN_COLUMNS = tl.constexpr(5)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def plan_splits(
    lengths,
    tokens,
    ends,
    plan,
    programs,
    EXTRA_KEYS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    QUERY_TILES: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Writes a plan of fewer than STEP programs. Grid: one program.

    A query has `lengths` + EXTRA_KEYS keys. Work is counted in tiles of keys, and each context is
    followed by a gap of QUERY_TILES, for reading its query and writing its result. `ends` is
    scratch, for where each gap ends.
    """
    lane = tl.arange(0, STEP)
    total = 0
    for first in range(0, tokens, STEP):
        is_token = first + lane < tokens
        keys = tl.load(lengths + first + lane, is_token, 0) + EXTRA_KEYS
        work = tl.where(is_token, tl.cdiv(keys, TILE_KEYS) + QUERY_TILES, 0)
        tl.store(ends + first + lane, total + tl.cumsum(work, 0), is_token)
        total += tl.sum(work, 0)
    is_row = lane <= programs
    row = plan + lane * PLAN_COLUMNS
    tl.store(row + 4, 0, is_row)
    # Other threads read those ends, and overwrite some of those zeros.
    tl.debug_barrier()

    share = tl.maximum(tl.cdiv(total, programs), LEAST_SHARE)
    cut = tl.minimum(lane, programs) * share
    # This bisects for the first context that has keys after each cut.
    token = tl.zeros_like(lane)
    candidates = tokens
    while candidates > 0:
        probe = token + (candidates + 1) // 2
        probed_end = tl.load(ends + probe - 1, probe <= tokens, 0) - QUERY_TILES
        # A context with no keys belongs to the program in whose share it starts.
        probed_start = tl.load(ends + probe - 2, (probe <= tokens) & (probe > 1), 0)
        is_before = (probe <= tokens) & (probed_end <= cut) & (probed_start < cut)
        token = tl.where(is_before, probe, token)
        candidates //= 2
    start = tl.load(ends + token - 1, token > 0, 0)
    is_inside = is_row & (token < tokens) & (start < cut)
    tl.store(row, token, is_row)
    tl.store(row + 1, tl.where(is_inside, (cut - start) * TILE_KEYS, 0), is_row)

    is_first_cut = is_inside & (cut - share <= start)
    last_program = (tl.load(ends + token, is_first_cut, 0) - QUERY_TILES - 1) // share
    row = plan + (tl.cumsum(is_first_cut.to(tl.int32), 0) - 1) * PLAN_COLUMNS
    tl.store(row + 2, token, is_first_cut)
    tl.store(row + 3, lane - 1, is_first_cut)
    tl.store(row + 4, last_program - lane + 2, is_first_cut)


@triton.jit
def absorbed_attention(
    q_latent,
    q_rope,
    cache,
    tables,
    table_stride,
    sequence_of,
    lengths,
    plan,
    parts,
    part_lse,
    out,
    out_lse,
    q_stride,
    rope_stride,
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
    EXTRA_KEYS: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    ROPE_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Attends with M heads over one share of the keys. Grid: head tiles, the plan's programs.

    Without `sequence_of`, each query has a table of its own, of slots.
    """
    program = tl.program_id(1)
    cut = plan + program * PLAN_COLUMNS
    first_token = tl.load(cut)
    first_key = tl.load(cut + 1)
    end_token = tl.load(cut + PLAN_COLUMNS)
    end_key = tl.load(cut + PLAN_COLUMNS + 1)
    for token in tl.range(first_token, end_token + (end_key > 0).to(tl.int32), disable_licm=True):
        first = tl.where(token == first_token, first_key, 0)
        end = tl.where(token == end_token, end_key, tl.load(lengths + token) + EXTRA_KEYS)
        wide_token = tl.cast(token, tl.int64)
        head = tl.program_id(0) * M + tl.arange(0, M)
        head_row = head[:, None]
        latent_column = tl.arange(0, LATENT2)[None, :]
        rope_column = tl.arange(0, ROPE2)[None, :]
        is_head = (head_row < HEADS) | (HEADS % M == 0)
        inside = is_head & (latent_column < LATENT)
        latent_rows = q_latent + wide_token * q_stride + head_row * Q_HEAD_STRIDE
        q = tl.load(latent_rows + latent_column, inside, 0.0)
        rope_rows = q_rope + wide_token * rope_stride + head_row * ROPE_HEAD_STRIDE
        q_rotated = tl.load(rope_rows + rope_column, is_head & (rope_column < ROPE), 0.0)
        if sequence_of is None:
            table = tables + wide_token * table_stride
        else:
            table = tables + tl.load(sequence_of + token).to(tl.int64) * table_stride
        max_score = tl.full((M,), -float("inf"), tl.float32)
        exp_sum = tl.zeros((M,), tl.float32)
        total = tl.zeros((M, LATENT2), tl.float32)
        is_listed: tl.constexpr = sequence_of is None
        # The table is read a tile ahead. Triton would otherwise spend half of its stages on it.
        next_block, next_offset = tile_slots(table, first // N, end, is_listed, BLOCK, N)
        for tile in range(first // N, tl.cdiv(end, N)):
            block = next_block
            offset = next_offset
            next_block, next_offset = tile_slots(table, tile + 1, end, is_listed, BLOCK, N)
            is_key = tile * N + tl.arange(0, N) < end
            latent, rope = load_entries(
                block=block,
                offset=offset,
                is_valid=is_key,
                cache=cache,
                block_stride=block_stride,
                dtype=q.dtype,
                ENTRY=ENTRY,
                LATENT=LATENT,
                ROPE=ROPE,
                LATENT2=LATENT2,
                ROPE2=ROPE2,
                RUN=RUN,
                FORMAT=FORMAT,
            )
            # Triton gives a product that feeds another to whole rows of warps, so with 64 heads
            # both warp groups would compute all of it. Scaling the two products apart, and masking
            # in a branch, hides that chain, and each group takes half of the keys.
            scores = dot(q, tl.trans(latent), None) * scale
            scores += dot(q_rotated, tl.trans(rope), None) * scale
            if (tile + 1) * N > end:
                scores = tl.where(is_key[None, :], scores, -float("inf"))
            max_score, exp_sum, total = update_softmax(
                scores, 1.0, latent, max_score, exp_sum, total
            )
        # A query with no keys gets zeros.
        total *= tl.where(exp_sum == 0, 0.0, 1 / exp_sum)[:, None]
        lse = max_score + tl.log2(exp_sum)
        if (first == 0) & (token != end_token):
            out_row = wide_token * HEADS + head
            tl.store(out + out_row[:, None] * LATENT + latent_column, total, inside)
            if out_lse is not None:
                tl.store(out_lse + out_row, lse * _LN_2, head < HEADS)
        else:
            row = (2 * program + (first == 0).to(tl.int32)) * HEADS + head
            tl.store(parts + row[:, None] * LATENT + latent_column, total, inside)
            tl.store(part_lse + row, lse, head < HEADS)


@triton.jit
def merge_splits(
    plan,
    parts,
    part_lse,
    out,
    out_lse,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT2: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Joins a context's splits, SPLITS at a time. Grid: heads, the plan's rows."""
    head = tl.program_id(0)
    described = plan + tl.program_id(1) * PLAN_COLUMNS
    token = tl.load(described + 2)
    first_program = tl.load(described + 3)
    splits = tl.load(described + 4)
    if splits > 0:
        column = tl.arange(0, LATENT2)
        # Each lane keeps a softmax of its own, so that no load waits for a reduction.
        max_lse = tl.full((SPLITS, 1), -1e30, tl.float32)
        exp_sum = tl.zeros((SPLITS, 1), tl.float32)
        total = tl.zeros((SPLITS, LATENT2), tl.float32)
        for first in range(0, splits, SPLITS):
            split = first + tl.arange(0, SPLITS)[:, None]
            row = (2 * (first_program + split) + (split == 0).to(tl.int32)) * HEADS + head
            lse = tl.load(part_lse + row, split < splits, -float("inf"))
            inside = (split < splits) & (column < LATENT)[None, :]
            values = tl.load(parts + row * LATENT + column[None, :], inside, 0.0)
            new_max = tl.maximum(max_lse, lse)
            weight = tl.exp2(lse - new_max)
            rescale = tl.exp2(max_lse - new_max)
            total = total * rescale + values * weight
            exp_sum = exp_sum * rescale + weight
            max_lse = new_max
        largest = tl.max(max_lse)
        lane_weight = tl.exp2(max_lse - largest)
        whole_sum = tl.sum(exp_sum * lane_weight)
        out_row = token.to(tl.int64) * HEADS + head
        merged = tl.sum(total * lane_weight, 0) / whole_sum
        tl.store(out + out_row * LATENT + column, merged, column < LATENT)
        if out_lse is not None:
            tl.store(out_lse + out_row, (largest + tl.log2(whole_sum)) * _LN_2)
