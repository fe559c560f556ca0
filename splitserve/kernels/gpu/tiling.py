"""Divides a matrix product among programs, so that there are enough to fill the card."""

from typing import NamedTuple

from splitserve.kernels.gpu.targets import ProductTile, Target
from splitserve.kernels.sizes import ceil_div

# A product fills the card if it has programs for this share of the processors.
_FILLED_SHARE = 0.75
# Splitting aims at this many programs for each processor, and never gives twice as many.
_SPLIT_PROGRAMS_PER_PROCESSOR = 1
# An expert's tile has room for this many times its expected rows, as experts are unevenly chosen.
_EXPERT_HEADROOM = 1.5
# A counter serves 16 rows by 128 outputs or more, so these are enough for a billion outputs.
SPAN_COUNTERS = 1 << 19
# A partial sum is a float32, and a counter an int32.
_WORD_BYTES = 4


class Tiling(NamedTuple):
    tile: ProductTile
    grid: tuple[int, int, int]
    # Each tile's inputs are divided among this many programs.
    splits: int = 1


class ProductShape(NamedTuple):
    groups: int
    # A gated matrix has two rows for each output.
    weight_rows: int
    inputs: int


def dense_tiling(target: Target, shape: ProductShape, rows: int, step_inputs: int | None) -> Tiling:
    """Takes the tile that suits the rows, or a smaller one if that would leave the card idle.

    `step_inputs` is the number of inputs in a step, if the weight's format fixes it.
    """

    def tile_count(tile: ProductTile) -> int:
        return ceil_div(rows, tile.m) * ceil_div(shape.weight_rows, tile.n) * shape.groups

    def steps(tile: ProductTile) -> int:
        return ceil_div(shape.inputs, step_inputs or tile.k)

    def most_programs(tile: ProductTile) -> int:
        return tile_count(tile) * (steps(tile) if tile.splits_inputs else 1)

    tiles = target.tiles.products
    wanted = _FILLED_SHARE * target.processors
    candidates = tiles[: tiles.index(tile_for(tiles, rows)) + 1]
    tile = next((each for each in reversed(candidates) if most_programs(each) >= wanted), tiles[0])
    splits = 1
    if tile.splits_inputs and 0 < tile_count(tile) < wanted:
        programs = _SPLIT_PROGRAMS_PER_PROCESSOR * target.processors
        splits = min(steps(tile), ceil_div(programs, tile_count(tile)))
    grid = (ceil_div(rows, tile.m), ceil_div(shape.weight_rows, tile.n), shape.groups * splits)
    return Tiling(tile, grid, splits)


def expert_tiling(target: Target, shape: ProductShape, choices: int, expected: int) -> Tiling:
    """`expected` of the `choices` should fall on this rank. Any number that does is computed."""
    tile = tile_for(target.tiles.experts, _EXPERT_HEADROOM * expected / shape.groups)
    # Each expert has at most one tile that is not full.
    row_tiles = min(choices, expected // tile.m + shape.groups)
    return Tiling(tile, (ceil_div(shape.weight_rows, tile.n), row_tiles, 1))


def partial_sums_shape(target: Target) -> tuple[int, int]:
    """The most programs of a split product, and the numbers in the largest tile that is split."""
    sizes = [tile.m * tile.n for tile in target.tiles.products if tile.splits_inputs]
    return 2 * _SPLIT_PROGRAMS_PER_PROCESSOR * target.processors, max(sizes, default=0)


def scratch_bytes(target: Target) -> int:
    """What the products keep between steps: partial sums, and the counters where programs meet."""
    programs, largest = partial_sums_shape(target)
    return _WORD_BYTES * (programs * (largest + 1) + SPAN_COUNTERS)


def tile_for(tiles: tuple[ProductTile, ...], rows: float) -> ProductTile:
    """The first tile that has room for the rows, or else the last."""
    return next((tile for tile in tiles if rows <= tile.m), tiles[-1])
