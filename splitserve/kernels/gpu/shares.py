"""How absorbed attention divides a card among heads and keys. The planner counts it too."""

from typing import NamedTuple

from splitserve.kernels.gpu.targets import Target, Tile
from splitserve.kernels.sizes import ceil_div

# No card gets more programs than this, so that one planning kernel serves cards of every size.
MOST_PROGRAMS = 511
# A program's first and last contexts may be splits, whose results wait in scratch to be merged.
_SPLITS_PER_PROGRAM = 2


class Shares(NamedTuple):
    tile: Tile
    head_tiles: int
    # The keys are cut into this many shares, and each has a program for every tile of heads.
    key_shares: int
    # The scratch has this many rows, each for one head of one split.
    split_rows: int


def shares_of(target: Target, heads: int, is_fp8: bool) -> Shares:
    tiles = target.tiles.absorbed_fp8 if is_fp8 else target.tiles.absorbed
    tile = next((tile for tile in reversed(tiles) if heads >= tile.m), tiles[0])
    head_tiles = ceil_div(heads, tile.m)
    # All of the programs run at once, so none is left to run alone at the end.
    programs = min(target.processors * tile.resident, MOST_PROGRAMS)
    key_shares = max(1, programs // head_tiles)
    return Shares(tile, head_tiles, key_shares, _SPLITS_PER_PROGRAM * key_shares * heads)
