"""What a rank exchanges with the others during a step, over torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from splitserve.layout import RankCoords, split

# A timeout cannot tell a slow load from a hang, or say whose it is. The watchdog does both.
COLLECTIVE_TIME = timedelta(days=7)


class PeerLostError(Exception):
    """A collective failed, most likely because another rank did."""


class Collectives:
    """A single rank needs no process group. Several must all create their `Collectives` at once."""

    def __init__(
        self, coords: RankCoords, device: torch.device, shares_logits: bool = False
    ) -> None:
        """With `shares_logits`, all tensor-parallel ranks get the logits, so each can sample."""
        self.coords = coords
        self.device = device
        self.shares_logits = shares_logits
        # The watchdog reads these two. The pulse is a count that rises while the rank makes
        # progress, and `waiting_in` names the collective that the rank is blocked in.
        self.pulse = 0
        self.waiting_in: str | None = None
        layout = coords.layout
        self._tensor_group = _consecutive_group(layout.tp)
        self._stage_group = _consecutive_group(layout.stage_ranks) if layout.dp > 1 else None
        self._pending_send: Any = None

    def sum(self, x: Tensor) -> Tensor:
        """All-reduces x, in place, over the tensor-parallel ranks."""
        if self._tensor_group and x.numel():
            with self._waiting("an all-reduce"):
                dist.all_reduce(x, group=self._tensor_group)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """Joins the tensor-parallel ranks' shares of `total` columns.

        The first of those ranks gets the result or, with `shares_logits`, all of them do.
        """
        coords = self.coords
        tp = coords.layout.tp
        if tp == 1:
            return x
        # A gather needs equal shapes, so every share is padded to the first, which is the widest.
        widths = [len(split(total, tp, index)) for index in range(tp)]
        padded = torch.nn.functional.pad(x, (0, widths[0] - x.shape[1]))
        is_receiver = self.shares_logits or coords.tp_index == 0
        shares = [torch.empty_like(padded) for _ in widths] if is_receiver else None
        with self._waiting("a gather"):
            if shares and self.shares_logits:
                dist.all_gather(shares, padded, self._tensor_group)
            else:
                first_rank = coords.rank - coords.tp_index
                dist.gather(padded, shares, first_rank, self._tensor_group)
        if shares is None:
            return None
        return torch.cat([share[:, :width] for share, width in zip(shares, widths, strict=True)], 1)

    def gather_rows(self, x: Tensor) -> Tensor:
        """Gives every tensor-parallel rank the rows of all, in order. Each must have as many."""
        gathered = x.new_empty(self.coords.layout.tp, *x.shape)
        with self._waiting("an all-gather"):
            dist.all_gather(list(gathered), x, self._tensor_group)
        return gathered.flatten(0, 1)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites x, on every tensor-parallel rank, with the first one's."""
        with self._waiting("a broadcast"):
            dist.broadcast(x, self.coords.rank - self.coords.tp_index, self._tensor_group)
        return x

    def all_to_all(
        self,
        received: Tensor,
        sent: Tensor,
        received_rows: list[int] | None = None,
        sent_rows: list[int] | None = None,
    ) -> Tensor:
        """Exchanges rows among a stage's ranks. Without counts, each gets an equal share."""
        with self._waiting("an all-to-all"):
            dist.all_to_all_single(received, sent, received_rows, sent_rows, self._stage_group)
        return received

    def exchange_counts(self, counts: Tensor) -> tuple[list[int], list[int]]:
        """Takes a count for each of a stage's ranks. Returns them, and theirs for this rank."""
        both = counts.repeat(2, 1)
        self.all_to_all(both[1], counts)
        with self._waiting("an all-to-all"):
            ours, theirs = both.tolist()
        return ours, theirs

    def any_in_stage(self, flag: Tensor) -> bool:
        """Whether the flag, a tensor of one integer, is set on any of a stage's ranks."""
        with self._waiting("an all-reduce"):
            dist.all_reduce(flag, dist.ReduceOp.MAX, self._stage_group)
            return bool(flag.item())

    def send_to_next_stage(self, x: Tensor) -> None:
        """Returns at once, so that this stage can start the next batch."""
        with self._waiting("a send to the next stage"):
            if self._pending_send:
                self._pending_send.wait()
            self._pending_send = dist.isend(x, self.coords.rank + self.coords.layout.stage_ranks)

    def receive_from_previous_stage(self, x: Tensor) -> Tensor:
        with self._waiting("a receive from the previous stage"):
            dist.recv(x, self.coords.rank - self.coords.layout.stage_ranks)
        return x

    def warm_up(self) -> None:
        """Makes every connection now, as collective libraries take memory at first use."""
        zeros = partial(torch.zeros, device=self.device)
        self.sum(zeros(1))
        if self._stage_group:
            ranks = self.coords.layout.stage_ranks
            self.all_to_all(zeros(ranks), zeros(ranks))
            self.any_in_stage(zeros(1, dtype=torch.int32))
        if not self.coords.is_first_stage:
            self.receive_from_previous_stage(zeros(1))
        if not self.coords.is_last_stage:
            self.send_to_next_stage(zeros(1))

    @contextmanager
    def _waiting(self, collective: str) -> Iterator[None]:
        self.waiting_in = collective
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(f"{collective} failed: {error}") from None
        finally:
            self.waiting_in = None
            self.pulse += 1


def _consecutive_group(size: int) -> Any:
    """Divides all ranks into groups of `size` consecutive ones, and returns this rank's group."""
    if size <= 1:
        return None
    group, _ = dist.new_subgroups(size, timeout=COLLECTIVE_TIME)
    return group
