"""What the compiler makes of MLA decode for sm_90, at R1's sizes."""

import math
import re
from pathlib import Path

import pytest

from splitserve.kernels.gpu.shares import shares_of
from splitserve.kernels.gpu.targets import TARGETS
from tests.kernels.test_compile import compile_for

pytestmark = pytest.mark.full

LATENT = 512
ROPE = 64
# A multiprocessor has these, and keeps some of its shared memory back for each program.
REGISTERS = 1 << 16
SHARED_BYTES = 228 << 10
RESERVED_SHARED_BYTES = 1 << 10


def multiplications(ptx, warps):
    """The multiply-adds of a program's matrix instructions. Four warps share each `wgmma`."""
    total = 0
    for is_group, *sides in re.findall(r"(wgmma\.)?mma\w*\.sync\.aligned\.m(\d+)n(\d+)k(\d+)", ptx):
        total += math.prod(map(int, sides)) * (warps // 4 if is_group else warps)
    return total


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize(("layout", "heads"), [("dp=32", 128), ("tp=8", 16)])
def test_mla_decode_computes_each_product_once_and_its_programs_all_fit(
    tmp_path, layout, heads, cache
):
    flags = [f"--layout={layout}", f"--kv-cache-dtype={cache}", "--only=absorbed_attention"]
    kernels = compile_for(tmp_path, "r1", "sm_90", *flags)
    tile = shares_of(TARGETS["sm_90"], heads, is_fp8=cache == "fp8").tile
    assert tile.m == min(heads, 64)
    assert kernels
    for kernel in kernels:
        scores_and_values = tile.m * tile.n * (LATENT + ROPE + LATENT)
        ptx = Path(kernel["assembly"]).read_text()
        assert multiplications(ptx, tile.warps) == scores_and_values
        assert tile.resident * (kernel["shared_bytes"] + RESERVED_SHARED_BYTES) <= SHARED_BYTES
        assert tile.resident * kernel["registers"] * 32 * tile.warps <= REGISTERS
