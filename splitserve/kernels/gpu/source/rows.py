"""Kernels with one program for each token or block."""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.entries import fp8_parts
from splitserve.kernels.gpu.source.numbers import (
    FP8_BLOCK,
    FP8_MAX,
    e4m3_bits,
    store_quantised,
    store_rounded,
)


@triton.jit
def rms_norm(
    x,
    addend,
    weight,
    out,
    codes,
    code_scales,
    x_stride,
    addend_stride,
    eps,
    WIDTH: tl.constexpr,
    WIDTH2: tl.constexpr,
):
    """Adds any addend to a row in place, and stores the row normalised. Grid: rows.

    With `codes`, it stores the row in FP8 as well.
    """
    row = tl.program_id(0).to(tl.int64)
    span = tl.arange(0, WIDTH2 // FP8_BLOCK)
    column = span[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    inside = column < WIDTH
    values = tl.load(x + row * x_stride + column, inside, 0.0)
    if addend is not None:
        values += tl.load(addend + row * addend_stride + column, inside, 0.0)
        tl.store(x + row * x_stride + column, values, inside)
    wide = values.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    result = (wide * tl.load(weight + column, inside, 0.0)).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, result, inside)
    if codes is not None:
        spans = tl.cdiv(WIDTH, FP8_BLOCK)
        scale_pointers = code_scales + row * spans + span
        store_quantised(result, codes + row * WIDTH + column, inside, scale_pointers, span < spans)


@triton.jit
def rotated(values, cos, sin):
    """Applies RoPE to each pair of neighbours."""
    even, odd = tl.split(tl.reshape(values.to(tl.float32), (values.shape[0], cos.shape[1], 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), values.shape)


@triton.jit
def rope_and_cache(
    q,
    kv,
    norm_weight,
    cos_sin,
    cache,
    slots,
    q_stride,
    q_head_stride,
    heads,
    kv_stride,
    eps,
    block_stride,
    BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT2: tl.constexpr,
    ROPE2: tl.constexpr,
    RUN: tl.constexpr,
    NOPE: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
):
    """Rotates a token's queries in place, and stores its cache entry. Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    rope_column = tl.arange(0, ROPE2)[None, :]
    angles = tl.load(cos_sin + token * ROPE + rope_column, rope_column < ROPE, 0.0)
    cos, sin = tl.split(tl.reshape(angles, (1, ROPE2 // 2, 2)))
    for first in range(0, heads, HEADS_AT_ONCE):
        head = first + tl.arange(0, HEADS_AT_ONCE)[:, None]
        q_rope = q + token * q_stride + head * q_head_stride + NOPE + rope_column
        inside = (head < heads) & (rope_column < ROPE)
        tl.store(q_rope, rotated(tl.load(q_rope, inside, 0.0), cos, sin), inside)

    run = tl.arange(0, LATENT2 // RUN)
    column = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    latent = tl.load(kv + token * kv_stride + column, column < LATENT, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
    latent *= tl.load(norm_weight + column, column < LATENT, 0.0)
    key = rotated(
        tl.load(kv + token * kv_stride + LATENT + rope_column, rope_column < ROPE, 0.0), cos, sin
    )
    slot = tl.load(slots + token)
    entry = cache + slot // BLOCK * block_stride + slot % BLOCK * ENTRY
    if cache.dtype.element_ty != tl.uint8:
        store_rounded(entry + column, latent, column < LATENT)
        store_rounded(entry + LATENT + rope_column, key, rope_column < ROPE)
    else:
        scale = tl.maximum(tl.max(tl.abs(latent), 1), 1e-30) / FP8_MAX
        word_padded: tl.constexpr = (LATENT + 3) // 4 * 4
        scales, ropes, latents = fp8_parts(entry, LATENT, ROPE)
        tl.store(scales + run, scale, run * RUN < LATENT)
        tl.store(latents + column, e4m3_bits(latent / scale[:, None]), column < word_padded)
        store_rounded(ropes + rope_column, key, rope_column < ROPE)


@triton.jit
def sinkhorn(squares, eps, SIDE: tl.constexpr, SIDE2: tl.constexpr, ITERATIONS: tl.constexpr):
    """Normalises a square's columns, and then its rows and columns in turn. Grid: squares."""
    row = tl.arange(0, SIDE2)[:, None]
    column = tl.arange(0, SIDE2)[None, :]
    pointers = squares + (tl.program_id(0).to(tl.int64) * SIDE + row) * SIDE + column
    square = tl.load(pointers, (row < SIDE) & (column < SIDE), 0.0)
    square /= tl.sum(square, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        square /= tl.sum(square, 1)[:, None] + eps
        square /= tl.sum(square, 0)[None, :] + eps
    tl.store(pointers, square, (row < SIDE) & (column < SIDE))


@triton.jit
def checksums(pool, words, blocks, out, first_word, FACTOR: tl.constexpr, STEP: tl.constexpr):
    """Computes terms that add up to the blocks' checksums. Grid: blocks, runs of STEP words."""
    block = tl.load(blocks + tl.program_id(0))
    word = tl.program_id(1).to(tl.int64) * STEP + tl.arange(0, STEP)
    values = tl.load(pool + block * words + word, word < words, 0).to(tl.int64) & 0xFFFFFFFF
    factors = ((2 * (first_word + word) + 1) * FACTOR) & 0xFFFFFFFF
    term = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + term, tl.sum(values * factors, 0))
