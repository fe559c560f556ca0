"""The architectures that kernels are compiled for, with their tile sizes.

The tiles were chosen from the compiler's reports: they fit shared memory, and do not spill on
sm_90. Nothing is tuned while serving.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from splitserve.errors import UserError


class Tile(NamedTuple):
    m: int  # rows, heads or queries
    n: int  # weight rows or keys
    warps: int
    stages: int
    k: int = 64  # inputs, in a product of unquantised weights; FP8 takes a whole run of 128


@dataclass(frozen=True)
class Tiles:
    products: tuple[Tile, ...]  # the first that has room for the rows is used, or else the last
    absorbed: tuple[Tile, ...]  # the last that the heads fill is used, or else the first
    absorbed_fp8: tuple[Tile, ...]
    expanded: Tile


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int  # the most for one program
    processors: int  # on a typical card; a worker puts in its own
    fp8: Literal["e4m3", "e4m3fnuz", None]  # what it multiplies in
    tiles: Tiles

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


_HOPPER = Tiles(
    products=(Tile(16, 32, 4, 5, 128), Tile(64, 64, 4, 4), Tile(128, 128, 8, 3)),
    absorbed=(Tile(16, 32, 4, 5), Tile(64, 32, 8, 5)),
    absorbed_fp8=(Tile(16, 32, 8, 5), Tile(64, 32, 8, 2)),
    expanded=Tile(128, 64, 8, 3),
)
_AMPERE = replace(
    _HOPPER,
    absorbed=(Tile(16, 32, 4, 3), Tile(32, 32, 8, 2)),
    absorbed_fp8=(Tile(16, 32, 8, 2),),
    expanded=Tile(128, 32, 8, 3),
)
_SMALL = Tiles(
    products=(Tile(16, 32, 4, 4, 128), Tile(64, 64, 4, 3), Tile(128, 128, 8, 2)),
    absorbed=(Tile(16, 32, 4, 2),),
    absorbed_fp8=(Tile(16, 32, 8, 2),),
    expanded=Tile(64, 32, 4, 2),
)
_AMD = Tiles(
    products=(Tile(16, 32, 2, 2, 128), Tile(64, 64, 4, 2), Tile(128, 128, 8, 2)),
    absorbed=(Tile(16, 32, 4, 1),),
    absorbed_fp8=(Tile(16, 16, 4, 1),),
    expanded=Tile(128, 32, 4, 1),
)
# Float32 has no tensor cores and twice the bytes. It is for checking, on any card.
FLOAT32_TILES = Tiles(
    products=(Tile(16, 32, 4, 2, 32), Tile(32, 64, 4, 2, 32)),
    absorbed=(Tile(16, 16, 8, 1),),
    absorbed_fp8=(Tile(16, 16, 8, 1),),
    expanded=Tile(32, 16, 4, 1),
)

_KIB = 1024
TARGETS = {
    target.name: target
    for target in [
        Target("sm_80", 163 * _KIB, 108, None, _AMPERE),
        Target("sm_86", 99 * _KIB, 84, None, _SMALL),
        Target("sm_89", 99 * _KIB, 142, "e4m3", _SMALL),
        Target("sm_90", 227 * _KIB, 132, "e4m3", _HOPPER),
        Target("sm_100", 227 * _KIB, 148, "e4m3", _HOPPER),
        Target("sm_120", 99 * _KIB, 170, "e4m3", _SMALL),
        Target("gfx942", 64 * _KIB, 304, "e4m3fnuz", _AMD),
    ]
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise UserError(
            f"There are no kernels for {name!r}. The targets are {', '.join(TARGETS)}; "
            "--devices cpu serves without a GPU."
        )
    return TARGETS[name]
