"""Finds the parts of an MLA cache's entries. `block_stride` and ENTRY count the cache's elements.

An entry is the latent and then the RoPE key. An FP8 cache is made of bytes, and its entry has
float32 scales, then the RoPE key in bfloat16, and then the latent.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.source.numbers import FP8_BLOCK, widen


@triton.jit
def fp8_parts(entry, LATENT: tl.constexpr, ROPE: tl.constexpr):
    """The addresses of an FP8 entry's scales, RoPE key and latent."""
    rope = entry + 4 * ((LATENT + FP8_BLOCK - 1) // FP8_BLOCK)
    scales = entry.to(tl.pointer_type(tl.float32), bitcast=True)
    return scales, rope.to(tl.pointer_type(tl.bfloat16), bitcast=True), rope + 2 * ROPE


@triton.jit
def tile_slots(table, tile, end, LISTED: tl.constexpr, BLOCK: tl.constexpr, N: tl.constexpr):
    """The block and offset of each key in tile number `tile`. Keys from `end` on get any.

    With LISTED, `table` has slots, and not blocks.
    """
    row = tl.arange(0, N)
    key = tile * N + row
    # Unsigned numbers divide in fewer instructions.
    if LISTED:
        slot = tl.load(table + key, key < end, 0).to(tl.uint32)
        block = (slot // BLOCK).to(tl.int32)
        offset = slot % BLOCK
    else:
        offset = key.to(tl.uint32) % BLOCK
        if BLOCK % N == 0 or (N % BLOCK == 0 and N // BLOCK <= 4):
            # Reading each block's number once saves most of the arithmetic on addresses.
            block = tl.zeros((N,), tl.int32)
            for first in tl.static_range(0, N, BLOCK):
                first_key = tile * N + first
                number = tl.load(table + tl.cast(first_key, tl.uint32) // BLOCK, first_key < end, 0)
                block = tl.where(row >= first, number, block)
        else:
            block = tl.load(table + key // BLOCK, key < end, 0)
    return block, offset.to(tl.int32)


@triton.jit
def load_entries(
    block,
    offset,
    is_valid,
    cache,
    block_stride,
    dtype: tl.constexpr,
    ENTRY: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT2: tl.constexpr,
    ROPE2: tl.constexpr,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Returns the latents and RoPE keys in some slots, and zeros where those are not valid.

    Other slots are never read, as they may hold NaN.
    """
    entry = cache + (block.to(tl.int64) * block_stride + offset * ENTRY)[:, None]
    is_row = is_valid[:, None]
    latent_column = tl.arange(0, LATENT2)[None, :]
    rope_column = tl.arange(0, ROPE2)[None, :]
    if cache.dtype.element_ty == tl.uint8:
        scales, ropes, latents = fp8_parts(entry, LATENT, ROPE)
        codes = tl.load(latents + latent_column, is_row & (latent_column < LATENT), 0)
        run = tl.arange(0, LATENT2 // RUN)[None, :]
        scale = tl.load(scales + run, is_row & (run * RUN < LATENT), 0.0)
        runs = tl.reshape(widen(codes, FORMAT), (block.shape[0], LATENT2 // RUN, RUN))
        latent = tl.reshape(runs.to(tl.float32) * scale[:, :, None], codes.shape)
    else:
        ropes = entry + LATENT
        latent = tl.load(entry + latent_column, is_row & (latent_column < LATENT), 0.0)
    rope = tl.load(ropes + rope_column, is_row & (rope_column < ROPE), 0.0)
    return latent.to(dtype), rope.to(dtype)
