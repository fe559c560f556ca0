"""The operations that move tokens into and out of the expert exchange's buffers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from splitserve.kernels.expert_map import NO_SLOT

# A token has this position among the rows of a peer that it is not sent to.
NOT_SENT = -1


class TokenRows(NamedTuple):
    """Tokens with their `Choices`. The last three tensors have the same strides.

    A row whose slots are all `NO_SLOT` is empty, and its other fields may hold anything.
    """

    values: Tensor  # [T, width], which are FP8 codes if there are scales
    scales: Tensor | None  # [T, spans] float32
    groups: Tensor  # [T, top k] int32
    slots: Tensor  # [T, top k] int32
    weights: Tensor  # [T, top k] float32

    def map(self, change: Callable[[Tensor], Tensor]) -> "TokenRows":
        scales = None if self.scales is None else change(self.scales)
        choices = map(change, (self.groups, self.slots, self.weights))
        return TokenRows(change(self.values), scales, *choices)

    def part(self, start: int, stop: int) -> "TokenRows":
        return self.map(lambda field: field[start:stop])


class Placement(NamedTuple):
    """Where tokens lie among the rows that are sent: peer by peer, and in order."""

    # This is each token's position among each peer's rows, or `NOT_SENT`.
    positions: Tensor  # [T, peers] int32
    # These are the tokens that need each peer, and the row at which its rows start.
    counts: Tensor  # [peers] int32
    starts: Tensor  # [peers] int32
    # Empty rows make each peer's rows up to this many.
    padded_rows: int


class RowKernels(Protocol):
    """`serves` is [peers, groups] bool, and says which expert groups each peer leads to."""

    def place(
        self, rows: TokenRows, serves: Tensor, capacity: int, overflowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the positions and the counts of a `Placement`.

        Tokens beyond a peer's `capacity` are not sent, and set `overflowed`, [1] int32, to 1.
        """

    def pack(self, rows: TokenRows, serves: Tensor, placement: Placement, out: TokenRows) -> None:
        """Copies each token to its rows, with only the slots that the row's peer leads to."""

    def unpack(self, rows: TokenRows, results: Tensor) -> TokenRows:
        """Returns a contiguous copy of the rows, and zeroes the results of those not empty."""

    def sum(self, out: Tensor, returned: Tensor, placement: Placement, adds: bool) -> None:
        """Sums each token's rows of `returned`, and stores that in `out` or adds it there."""


class TorchRowKernels:
    """The reference, which CPUs also use. It reads values on the host."""

    def place(
        self, rows: TokenRows, serves: Tensor, capacity: int, overflowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_needed = _served_choices(rows, serves).any(2)
        positions = is_needed.cumsum(0, dtype=torch.int32) - 1
        counts = is_needed.sum(0, dtype=torch.int32)
        overflowed |= (counts > capacity).any()
        return positions.masked_fill(~is_needed | (positions >= capacity), NOT_SENT), counts

    def pack(self, rows: TokenRows, serves: Tensor, placement: Placement, out: TokenRows) -> None:
        tokens, peers, targets = _sent_rows(placement)
        is_served = _served_choices(rows, serves)[tokens, peers]
        out.slots.fill_(NO_SLOT)
        out.slots[targets] = rows.slots[tokens].masked_fill(~is_served, NO_SLOT)
        out.groups[targets] = rows.groups[tokens]
        out.weights[targets] = rows.weights[tokens]
        out.values[targets] = rows.values[tokens]
        if out.scales is not None and rows.scales is not None:
            out.scales[targets] = rows.scales[tokens]

    def unpack(self, rows: TokenRows, results: Tensor) -> TokenRows:
        results.zero_()
        # `contiguous` would leave a single row where it is, which may not be aligned.
        return rows.map(lambda field: field.new_empty(field.shape).copy_(field))

    def sum(self, out: Tensor, returned: Tensor, placement: Placement, adds: bool) -> None:
        tokens, _, sources = _sent_rows(placement)
        total = out.float() if adds else torch.zeros_like(out, dtype=torch.float32)
        out.copy_(total.index_add(0, tokens, returned[sources].float()))


def _served_choices(rows: TokenRows, serves: Tensor) -> Tensor:
    """Returns [T, peers, top k] bool."""
    is_choice = rows.slots != NO_SLOT
    return (serves[:, rows.groups.masked_fill(~is_choice, 0)] & is_choice).transpose(0, 1)


def _sent_rows(placement: Placement) -> tuple[Tensor, Tensor, Tensor]:
    """The token, the peer and the index of each row that is not empty."""
    tokens, peers = (placement.positions != NOT_SENT).nonzero().unbind(1)
    return tokens, peers, placement.starts[peers] + placement.positions[tokens, peers]
