"""Divides a read among tensor-parallel ranks, which all hold the same bytes of a block.

Each rank reads only its share of the blocks from the lender. The ranks then give each other their
shares, in rounds of one all-gather each.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splitserve.distributed.collectives import Collectives
from splitserve.kernels.memory import upload
from splitserve.kernels.sizes import ceil_div
from splitserve.kvcache.blocks import gathered_blocks


@dataclass(frozen=True)
class _Round:
    """Some positions in a list of blocks, of which each rank in turn has `width`, or the rest."""

    positions: range
    width: int

    def share(self, tp_index: int) -> range:
        return self.positions[tp_index * self.width : (tp_index + 1) * self.width]


def own_share(count: int, block_bytes: int, tp: int, tp_index: int) -> list[int]:
    """The positions, in a list of `count` blocks, of those that one rank reads."""
    rounds = _rounds(count, block_bytes, tp)
    return [position for each in rounds for position in each.share(tp_index)]


def exchange_shares(pool: Tensor, blocks: list[int], collectives: Collectives) -> None:
    """Completes the blocks on every rank, once each has read its own share. All must call it."""
    coords = collectives.coords
    indices = upload(blocks, np.int64, pool.device)
    # Indexing copies an element at a time, so words go faster than bytes.
    words = pool.view(torch.int32)
    for each in _rounds(len(blocks), pool.shape[1], coords.layout.tp):
        own = each.share(coords.tp_index)
        sent = words.new_empty(each.width, words.shape[1])
        torch.index_select(words, 0, indices[own.start : own.stop], out=sent[: len(own)])
        gathered = collectives.gather_rows(sent)
        targets = indices[each.positions.start : each.positions.stop]
        words.index_copy_(0, targets, gathered[: len(targets)])


def spread_from_first(pool: Tensor, blocks: list[int], collectives: Collectives) -> None:
    """Gives every rank the blocks that the first has loaded from a tier. All must call it."""
    indices = upload(blocks, np.int64, pool.device)
    words = pool.view(torch.int32)
    for part in indices.split(gathered_blocks(pool.shape[1], collectives.coords.layout.tp)):
        words.index_copy_(0, part, collectives.broadcast(words.index_select(0, part)))


def _rounds(count: int, block_bytes: int, tp: int) -> list[_Round]:
    longest = gathered_blocks(block_bytes, tp)
    parts = [range(count)[first : first + longest] for first in range(0, count, longest)]
    return [_Round(positions, width=ceil_div(len(positions), tp)) for positions in parts]
