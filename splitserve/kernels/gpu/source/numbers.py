"""Conversions that give the same bits on every card and in the interpreter."""

import triton
import triton.language as tl

# A kernel can read only globals that are marked as constants. These repeat those of `formats`.
FP8_MAX = tl.constexpr(448.0)
FP8_BLOCK = tl.constexpr(128)
FP4_BLOCK = tl.constexpr(32)
INT_GROUP = tl.constexpr(32)


@triton.jit
def e4m3_bits(x):
    """The nearest e4m3 value to float32 x, as a byte. It never gives -0, which is AMD's NaN."""
    magnitude = tl.minimum(tl.abs(x), FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # This rounds 23 bits of mantissa to 3, with ties to even, and takes the bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Floats near 2^14 are 2^-9 apart, as e4m3's subnormals are, so the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(magnitude < 2.0**-6, subnormal, normal)
    return tl.where((x < 0) & (code != 0), code | 0x80, code).to(tl.uint8)


@triton.jit
def store_quantised(runs, code_pointers, is_code, scale_pointers, is_scale):
    """Stores each row of `runs` as FP8 codes and a scale, for the type that the pointers have."""
    runs = runs.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(runs), 1), 1e-30) / FP8_MAX
    fp8_type: tl.constexpr = code_pointers.dtype.element_ty
    tl.store(code_pointers, e4m3_bits(runs / scales[:, None]).to(fp8_type, bitcast=True), is_code)
    # The same bits mean half as much in AMD's type.
    tl.store(scale_pointers, scales * (2.0 if fp8_type == tl.float8e4b8 else 1.0), is_scale)


@triton.jit
def widen(codes, FORMAT: tl.constexpr):
    """Turns FP8 bytes into float16, which is exact. Only `e4m3` needs a card that knows FP8."""
    if FORMAT == "e4m3":
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Once its bits are in float16's places, a value is off only by the exponent's bias.
        wide = codes.to(tl.uint16)
        moved = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16)
        unit: tl.constexpr = 128.0 if FORMAT == "e4m3fnuz" else 256.0
        values = (moved.to(tl.float16, bitcast=True) * unit).to(tl.float16)
    return values


@triton.jit
def widen_fp4(codes, exponents):
    """The e2m1 values in the low four bits, times their powers of two, in float32."""
    magnitude = codes & 7
    # Codes 0 and 1 mean 0 and a half. The others have the form of a float32's leading bits.
    bits = tl.where(magnitude > 0, (tl.where(magnitude > 1, magnitude, 0) << 22) + (126 << 23), 0)
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return (bits | ((codes & 8) << 28)).to(tl.float32, bitcast=True) * scales


@triton.jit
def store_rounded(pointers, x, mask):
    """Stores x rounded to nearest, which the interpreter's own cast to bfloat16 does not do."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        # Only NaN differs from itself, and rounding its bits could make it a number.
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    tl.store(pointers, x, mask)


@triton.jit
def dot(a, b, total):
    """Returns a @ b + total. Float32 stays float32, where Triton would choose TF32."""
    if a.dtype == tl.float32:
        result = tl.dot(a, b, total, input_precision="ieee")
    else:
        result = tl.dot(a, b, total)
    return result
