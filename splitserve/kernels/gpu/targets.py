"""The architectures that kernels are compiled for, with their tile sizes.

The tiles were chosen from the compiler's reports: they fit shared memory, and do not spill on
sm_90. Nothing is tuned while serving.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from splitserve.errors import UserError


class Tile(NamedTuple):
    """How much of a kernel's work one program does."""

    # A tile has this many heads or queries.
    m: int
    # It has this many keys.
    n: int
    warps: int
    stages: int
    # A multiprocessor has the registers and shared memory to run this many programs at once.
    resident: int = 1


class ProductTile(NamedTuple):
    # A tile has this many token rows.
    m: int
    # It has this many weight rows.
    n: int
    warps: int
    stages: int
    # A product takes this many inputs at a time. With FP8 weights it takes a whole run of 128.
    k: int = 64

    @property
    def splits_inputs(self) -> bool:
        """Whether programs may share a tile. Larger ones have no registers to spare for that."""
        return self.m * self.n <= 64 * 64


@dataclass(frozen=True)
class Tiles:
    # These are in order of size. `tiling` chooses among them.
    products: tuple[ProductTile, ...]
    experts: tuple[ProductTile, ...]
    # Absorbed attention uses the last tile that its heads fill, or else the first.
    absorbed: tuple[Tile, ...]
    absorbed_fp8: tuple[Tile, ...]
    expanded: Tile


@dataclass(frozen=True)
class Target:
    name: str
    # One program may use this much shared memory.
    shared_bytes: int
    # A typical card has this many multiprocessors. A worker puts in its own card's number.
    processors: int
    # The card multiplies in this form of FP8, if in any.
    fp8: Literal["e4m3", "e4m3fnuz", None]
    tiles: Tiles
    # With this many tokens or fewer, rounding inputs to FP8 does not pay, so weights are widened.
    most_widened_rows: int = 16

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


_HOPPER = Tiles(
    products=(
        ProductTile(m=16, n=64, k=128, warps=4, stages=4),
        ProductTile(m=64, n=64, warps=4, stages=4),
        ProductTile(m=128, n=128, warps=8, stages=3),
    ),
    experts=(
        ProductTile(m=16, n=64, k=128, warps=4, stages=4),
        ProductTile(m=64, n=64, warps=4, stages=4),
        ProductTile(m=128, n=128, warps=8, stages=3),
    ),
    absorbed=(Tile(m=16, n=32, warps=4, stages=3, resident=2), Tile(m=64, n=32, warps=8, stages=3)),
    absorbed_fp8=(
        Tile(m=16, n=32, warps=4, stages=3, resident=2),
        Tile(m=64, n=32, warps=8, stages=3),
    ),
    expanded=Tile(m=128, n=64, warps=8, stages=3),
)
_AMPERE = replace(
    _HOPPER,
    absorbed=(Tile(m=16, n=32, warps=4, stages=4), Tile(m=32, n=32, warps=8, stages=3)),
    absorbed_fp8=(Tile(m=16, n=32, warps=8, stages=2),),
    expanded=Tile(m=128, n=32, warps=8, stages=3),
)
_SMALL = Tiles(
    products=(
        ProductTile(m=16, n=32, k=128, warps=4, stages=4),
        ProductTile(m=64, n=64, warps=4, stages=3),
        ProductTile(m=128, n=128, warps=8, stages=2),
    ),
    experts=(
        ProductTile(m=16, n=32, k=128, warps=4, stages=4),
        ProductTile(m=64, n=64, warps=4, stages=3),
        ProductTile(m=128, n=128, warps=8, stages=2),
    ),
    absorbed=(Tile(m=16, n=32, warps=4, stages=3),),
    absorbed_fp8=(Tile(m=16, n=32, warps=8, stages=2),),
    expanded=Tile(m=64, n=32, warps=4, stages=2),
)
_AMD = Tiles(
    products=(
        ProductTile(m=16, n=32, k=128, warps=2, stages=2),
        ProductTile(m=64, n=64, warps=4, stages=2),
        ProductTile(m=128, n=128, warps=8, stages=2),
    ),
    experts=(
        ProductTile(m=16, n=32, k=128, warps=2, stages=2),
        ProductTile(m=64, n=64, warps=4, stages=2),
        ProductTile(m=128, n=128, warps=8, stages=2),
    ),
    absorbed=(Tile(m=16, n=32, warps=4, stages=1),),
    absorbed_fp8=(Tile(m=16, n=16, warps=4, stages=1),),
    expanded=Tile(m=128, n=32, warps=4, stages=1),
)
# Float32 has no tensor cores and twice the bytes. It is for checking, on any card.
FLOAT32_TILES = Tiles(
    products=(
        ProductTile(m=16, n=32, k=32, warps=4, stages=2),
        ProductTile(m=32, n=64, k=32, warps=4, stages=2),
    ),
    experts=(
        ProductTile(m=16, n=32, k=32, warps=4, stages=2),
        ProductTile(m=32, n=64, k=32, warps=4, stages=2),
    ),
    absorbed=(Tile(m=16, n=16, warps=8, stages=1),),
    absorbed_fp8=(Tile(m=16, n=16, warps=8, stages=1),),
    expanded=Tile(m=32, n=16, warps=4, stages=1),
)

_KIB = 1024
TARGETS = {
    target.name: target
    for target in [
        Target("sm_80", shared_bytes=163 * _KIB, processors=108, fp8=None, tiles=_AMPERE),
        Target("sm_86", shared_bytes=99 * _KIB, processors=84, fp8=None, tiles=_SMALL),
        Target("sm_89", shared_bytes=99 * _KIB, processors=142, fp8="e4m3", tiles=_SMALL),
        Target("sm_90", shared_bytes=227 * _KIB, processors=132, fp8="e4m3", tiles=_HOPPER),
        Target("sm_100", shared_bytes=227 * _KIB, processors=148, fp8="e4m3", tiles=_HOPPER),
        Target("sm_120", shared_bytes=99 * _KIB, processors=170, fp8="e4m3", tiles=_SMALL),
        Target("gfx942", shared_bytes=64 * _KIB, processors=304, fp8="e4m3fnuz", tiles=_AMD),
    ]
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise UserError(
            f"There are no kernels for {name!r}. The targets are {', '.join(TARGETS)}; "
            "--devices cpu serves without a GPU."
        )
    return TARGETS[name]
