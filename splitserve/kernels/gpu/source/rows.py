"""Kernels with one program for each token or block."""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import e4m3_bits, store_rounded


@triton.jit
def rms_norm(
    x, x_stride, addend, addend_stride, weight, out, eps, WIDTH: tl.constexpr, WIDTH2: tl.constexpr
):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH2)
    values = tl.load(x + row * x_stride + at, at < WIDTH, 0.0)
    if addend is not None:
        values += tl.load(addend + row * addend_stride + at, at < WIDTH, 0.0)
        tl.store(x + row * x_stride + at, values, at < WIDTH)
    wide = values.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps)
    tl.store(out + row * WIDTH + at, wide * tl.load(weight + at, at < WIDTH, 0.0), at < WIDTH)


@triton.jit
def rotated(values, cos, sin):
    even, odd = tl.split(tl.reshape(values.to(tl.float32), (values.shape[0], cos.shape[1], 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), values.shape)


@triton.jit
def rope_and_cache(
    q_rope,
    q_stride,
    q_head_stride,
    heads,
    kv,
    kv_stride,
    norm_weight,
    eps,
    cos_sin,
    slots,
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
    HEADS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    r = tl.arange(0, ROPE2)[None, :]
    turn = tl.load(cos_sin + token * ROPE + r, r < ROPE, 0.0)
    cos, sin = tl.split(tl.reshape(turn, (1, ROPE2 // 2, 2)))
    for first in range(0, heads, HEADS):
        head = first + tl.arange(0, HEADS)[:, None]
        q = q_rope + token * q_stride + head * q_head_stride + r
        inside = (head < heads) & (r < ROPE)
        tl.store(q, rotated(tl.load(q, inside, 0.0), cos, sin), inside)

    run = tl.arange(0, LATENT2 // RUN)
    at = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    latent = tl.load(kv + token * kv_stride + at, at < LATENT, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
    latent *= tl.load(norm_weight + at, at < LATENT, 0.0)
    key = rotated(tl.load(kv + token * kv_stride + LATENT + r, r < ROPE, 0.0), cos, sin)
    slot = tl.load(slots + token)
    entry = slot // BLOCK * block_stride + slot % BLOCK * ENTRY
    if scales is None:
        store_rounded(latents + entry + at, latent, at < LATENT)
        store_rounded(ropes + entry + r, key, r < ROPE)
    else:
        scale = tl.maximum(tl.max(tl.abs(latent), 1), 1e-30) / 448.0
        padded: tl.constexpr = (LATENT + 3) // 4 * 4
        tl.store(scales + entry // 4 + run, scale, run * RUN < LATENT)
        tl.store(latents + entry + at, e4m3_bits(latent / scale[:, None]), at < padded)
        store_rounded(ropes + entry // 2 + r, key, r < ROPE)


@triton.jit
def sinkhorn(squares, eps, SIDE: tl.constexpr, SIDE2: tl.constexpr, ITERATIONS: tl.constexpr):
    row, column = tl.arange(0, SIDE2)[:, None], tl.arange(0, SIDE2)[None, :]
    at = squares + (tl.program_id(0).to(tl.int64) * SIDE + row) * SIDE + column
    square = tl.load(at, (row < SIDE) & (column < SIDE), 0.0)
    square /= tl.sum(square, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        square /= tl.sum(square, 1)[:, None] + eps
        square /= tl.sum(square, 0)[None, :] + eps
    tl.store(at, square, (row < SIDE) & (column < SIDE))


@triton.jit
def checksums(pool, words, blocks, out, first_word, FACTOR: tl.constexpr, STEP: tl.constexpr):
    """Terms of the blocks' checksums. Grid: blocks, stretches of STEP words."""
    block = tl.load(blocks + tl.program_id(0))
    at = tl.program_id(1).to(tl.int64) * STEP + tl.arange(0, STEP)
    values = tl.load(pool + block * words + at, at < words, 0).to(tl.int64) & 0xFFFFFFFF
    factors = ((2 * (first_word + at) + 1) * FACTOR) & 0xFFFFFFFF
    place = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + place, tl.sum(values * factors, 0))
