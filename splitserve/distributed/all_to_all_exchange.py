"""The expert exchange on torch.distributed's all-to-all."""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.distributed.collectives import Collectives
from splitserve.distributed.exchange_route import Route, hit_chance
from splitserve.distributed.exchange_size import ExchangeSize
from splitserve.distributed.expert_exchange import LocalExperts
from splitserve.distributed.step_shape import StepShape
from splitserve.kernels.activations import Activations, Quantised
from splitserve.kernels.expert_map import Choices
from splitserve.kernels.memory import upload
from splitserve.kernels.token_rows import Placement, RowKernels, TokenRows

# This writes a result for each of the rows that have arrived.
Serve = Callable[[TokenRows, Tensor], None]


class _Hop(NamedTuple):
    """One all-to-all, among this rank's peers."""

    # This says which expert groups are reached through each peer.
    serves: Tensor  # [peers, groups] bool
    # Without a capacity, the ranks tell each other how many rows they have, and send only those.
    capacity: int | None = None
    # These are the rows for each of the stage's ranks, and where each peer's rows start.
    rank_rows: tuple[int, ...] = ()
    starts: Tensor | None = None  # [peers] int32


class AllToAllExchange:
    """A token crosses once to a rank, however many of its experts are there.

    All hops share three buffers, because each hop has read what it needs before the next writes.
    """

    def __init__(self, collectives: Collectives, kernels: RowKernels, size: ExchangeSize) -> None:
        self._collectives = collectives
        self._kernels = kernels
        self._size = size
        self._device = collectives.device
        # The buffers are zeroed so that their pages exist before the cache takes what is left.
        zeros = partial(torch.zeros, dtype=torch.uint8, device=self._device)
        self._outbox = zeros(size.sent_rows * size.row_bytes)
        self._inbox = zeros(size.received_rows * size.row_bytes)
        self._results = zeros(size.received_rows * size.result_bytes)
        self.nbytes = self._outbox.nbytes + self._inbox.nbytes + self._results.nbytes
        self._overflowed = zeros(1, dtype=torch.int32)

        layout = size.layout
        group_of_rank = torch.arange(layout.stage_ranks) // layout.expert_slices
        self._holds = group_of_rank[:, None] == torch.arange(layout.ep)
        self._counted_hop = _Hop(self._holds.to(self._device))
        # Graphs read these hops' tensors, so none may be forgotten.
        self._fixed_hops = cache(self._make_fixed_hops)
        self._choices_per_row = size.top_k / layout.ep / hit_chance(layout.ep, size.top_k)

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        choices: Choices,
        shape: StepShape,
        experts: LocalExperts,
        is_replayed: bool,
    ) -> None:
        assert choices.groups is not None
        values, scales = (x.codes, x.scales) if isinstance(x, Quantised) else (x, None)
        rows = TokenRows(values, scales, choices.groups, choices.slots, choices.weights)
        layout = self._size.layout
        if layout.tp > 1:
            share = self._collectives.coords.tensor_share(len(out))
            rows = rows.part(share.start, share.stop)
            out = out[share.start : share.stop]

        # Counting makes the host wait, so even an eager step avoids it where that costs little.
        if not is_replayed and (shape.has_prompts or self.can_overflow(shape.tokens)):
            serve = partial(self._run_experts, experts, None)
            self._exchange(self._counted_hop, serve, rows, out, adds=True)
            return
        expected_choices = layout.dp * shape.tokens * self._size.top_k // layout.ep
        serve = partial(self._run_experts, experts, max(1, expected_choices))
        first_hop, *further_hops = self._fixed_hops(self._size.route(shape.tokens))
        for hop in further_hops:
            serve = partial(self._exchange, hop, serve, adds=False)
        self._exchange(first_hop, serve, rows, out, adds=True)

    def can_overflow(self, tokens: int) -> bool:
        return self._size.route(tokens).can_overflow

    def has_overflowed(self) -> bool:
        has_overflowed = self._collectives.any_in_stage(self._overflowed)
        self._overflowed.zero_()
        return has_overflowed

    def _exchange(self, hop: _Hop, serve: Serve, rows: TokenRows, out: Tensor, adds: bool) -> None:
        """Sends the rows over a hop, and sums the results that come back into `out`."""
        capacity = len(out) if hop.capacity is None else hop.capacity
        positions, counts = self._kernels.place(rows, hop.serves, capacity, self._overflowed)
        if hop.starts is None:
            sent_rows, received_rows = self._collectives.exchange_counts(counts)
            starts = upload([0, *accumulate(sent_rows[:-1])], np.int32, self._device)
        else:
            sent_rows = received_rows = list(hop.rank_rows)
            starts = hop.starts
        placement = Placement(positions, counts, starts, padded_rows=hop.capacity or 0)

        row_bytes = self._size.row(in_fp8=rows.scales is not None).nbytes
        sent = _first_rows(self._outbox, sum(sent_rows), row_bytes)
        received = _first_rows(self._inbox, sum(received_rows), row_bytes)
        self._kernels.pack(rows, hop.serves, placement, self._fields(sent, like=rows))
        self._collectives.all_to_all(received, sent, received_rows, sent_rows)

        results = _first_rows(self._results.view(out.dtype), len(received), out.shape[1])
        serve(self._fields(received, like=rows), results)

        returned = _first_rows(self._outbox.view(out.dtype), len(sent), out.shape[1])
        self._collectives.all_to_all(returned, results, sent_rows, received_rows)
        self._kernels.sum(out, returned, placement, adds)

    def _run_experts(
        self, experts: LocalExperts, expected_choices: int | None, rows: TokenRows, results: Tensor
    ) -> None:
        """Only a step with long prompts, or very uneven routing, can need more than one pass."""
        pass_rows = self._size.pass_rows
        for start in range(0, len(results), pass_rows):
            out = results[start : start + pass_rows]
            taken = self._kernels.unpack(rows.part(start, start + pass_rows), out)
            x = taken.values if taken.scales is None else Quantised(taken.values, taken.scales)
            expected = expected_choices or round(len(out) * self._choices_per_row)
            experts(out, x, taken.slots, taken.weights, expected)

    def _make_fixed_hops(self, route: Route) -> list[_Hop]:
        """In a pool, a rank takes the tokens for all the ranks that have its place in theirs."""
        rank = self._collectives.coords.rank % route.ranks
        place = rank % route.pool
        counterparts = range(place, route.ranks, route.pool)
        to_experts = self._fixed_hop(counterparts, self._holds[place :: route.pool], route.capacity)
        if route.pool == 1:
            return [to_experts]
        neighbours = range(rank - place, rank - place + route.pool)
        forwards = self._holds.unflatten(0, (-1, route.pool)).any(0)
        return [self._fixed_hop(neighbours, forwards, route.tokens), to_experts]

    def _fixed_hop(self, peers: range, serves: Tensor, capacity: int) -> _Hop:
        ranks = range(self._size.layout.stage_ranks)
        return _Hop(
            serves.contiguous().to(self._device),
            capacity,
            rank_rows=tuple(capacity if rank in peers else 0 for rank in ranks),
            starts=capacity * torch.arange(len(peers), dtype=torch.int32, device=self._device),
        )

    def _fields(self, packed: Tensor, like: TokenRows) -> TokenRows:
        """Views rows of bytes as the fields of `RowLayout`."""
        row = self._size.row(in_fp8=like.scales is not None)
        words = packed.view(torch.int32)[:, row.first_word :]
        widths = [row.spans, row.top_k, row.top_k, row.top_k]
        scales, groups, slots, weights = words[:, : sum(widths)].split(widths, 1)
        return TokenRows(
            packed[:, : row.value_bytes].view(like.values.dtype),
            None if like.scales is None else scales.view(torch.float32),
            groups,
            slots,
            weights.view(torch.float32),
        )


def _first_rows(buffer: Tensor, rows: int, width: int) -> Tensor:
    return buffer[: rows * width].view(rows, width)
