"""Conversions that give the same bits on every card and in the interpreter."""

import triton
import triton.language as tl


@triton.jit
def e4m3_bits(x):
    """The nearest e4m3 value to float32 x, as a byte. It never gives -0, which is AMD's NaN."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Floats near 2^14 are 2^-9 apart, as e4m3's subnormals are, so the addition rounds.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(size < 0.015625, subnormal, normal)
    return tl.where((x < 0) & (code != 0), code | 0x80, code).to(tl.uint8)


@triton.jit
def widen(codes, FORMAT: tl.constexpr):
    """Bytes to float16, which holds every FP8 value. Only `e4m3` needs the card to know FP8."""
    if FORMAT == "e4m3":
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        moved = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16)
        unit: tl.constexpr = 128.0 if FORMAT == "e4m3fnuz" else 256.0
        values = (moved.to(tl.float16, bitcast=True) * unit).to(tl.float16)
    return values


@triton.jit
def widen_fp4(codes, exponents):
    """The e2m1 values in the low four bits, times their powers of two, in float32."""
    size = codes & 7
    bits = tl.where(size > 0, (tl.where(size > 1, size, 0) << 22) + (126 << 23), 0)
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return (bits | ((codes & 8) << 28)).to(tl.float32, bitcast=True) * scales


@triton.jit
def store_rounded(pointers, x, mask):
    """The interpreter's own cast to bfloat16 does not round to nearest."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    tl.store(pointers, x, mask)


@triton.jit
def dot(a, b, total):
    """Float32 stays float32, where Triton would choose TF32."""
    if a.dtype == tl.float32:
        result = tl.dot(a, b, total, input_precision="ieee")
    else:
        result = tl.dot(a, b, total)
    return result
