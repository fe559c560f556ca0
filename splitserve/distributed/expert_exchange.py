"""The all-to-all of expert parallelism: dispatch sends tokens to the ranks that hold their experts,
and combine brings the results back.

It is needed only with DP attention, where each replica has tokens of its own.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from splitserve.distributed.collectives import Collectives
from splitserve.distributed.exchange_size import WORD_BYTES, ExchangeSize
from splitserve.distributed.step_shape import StepShape
from splitserve.kernels.sizes import ceil_div

# A choice with this slot is not served by this rank, and the kernels add nothing for it.
NO_SLOT = -1

# This adds the local experts' outputs. It takes `out`, `x`, and each choice's slot and weight.
AddExperts = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class ExpertExchange:
    """Each tensor-parallel rank dispatches its share of the replica's tokens.

    A token crosses once to a rank, however many of its experts are there, as one row of bytes:
    its slots on that rank, their weights, and its activations.
    """

    def __init__(self, collectives: Collectives, size: ExchangeSize) -> None:
        self._collectives = collectives
        self._size = size
        layout = collectives.coords.layout
        ranks = torch.arange(layout.stage_ranks, device=collectives.device)
        self._group_of_rank = ranks // layout.expert_slices
        # The buffers are zeroed so that their pages exist before the cache takes what is left.
        zeros = partial(torch.zeros, dtype=torch.uint8, device=collectives.device)
        self._outbox = zeros(size.sent_rows, size.row_bytes)
        self._inbox = zeros(size.received_rows, size.row_bytes)
        self._results = zeros(size.received_rows, size.activation_bytes)
        self.nbytes = self._outbox.nbytes + self._inbox.nbytes + self._results.nbytes

    def add_experts(
        self,
        out: Tensor,
        x: Tensor,
        groups: Tensor,
        slots: Tensor,
        weights: Tensor,
        step_shape: StepShape,
        compute: AddExperts,
    ) -> None:
        """Adds the routed experts' outputs to the rows of `out` that are this rank's share.

        `groups`, `slots` and `weights` are [T, top k]. For each choice they give the expert group
        that serves it, the slot in that group, and the gate's weight.
        """
        coords = self._collectives.coords
        share = coords.tensor_share(len(x))
        rows = slice(share.start, share.stop)
        is_served = groups[rows] == self._group_of_rank[:, None, None]  # [ranks, tokens, top k]
        slots_by_rank = slots[rows].expand_as(is_served).masked_fill(~is_served, NO_SLOT)
        if step_shape.has_prompts:
            self._exchange_exactly(out[rows], x[rows], slots_by_rank, weights[rows], compute)
        else:
            capacity = ceil_div(step_shape.tokens, coords.layout.tp)
            self._exchange_padded(
                out[rows], x[rows], slots_by_rank, weights[rows], compute, capacity=capacity
            )

    def _exchange_padded(
        self,
        out: Tensor,
        x: Tensor,
        slots: Tensor,
        weights: Tensor,
        compute: AddExperts,
        capacity: int,
    ) -> None:
        """Sends `capacity` rows to every rank, which suits decoding.

        No shape depends on the routing, so the host never waits for the device.
        """
        ranks = len(slots)
        tokens = len(x)
        sent = self._outbox[: ranks * capacity]
        sent_by_rank = sent.unflatten(0, (ranks, capacity))
        sent_x, sent_slots, sent_weights = self._fields(sent_by_rank, x.dtype)
        sent_slots.fill_(NO_SLOT)
        sent_x[:, :tokens] = x
        sent_slots[:, :tokens] = slots
        sent_weights[:, :tokens] = weights
        received = self._collectives.all_to_all(self._inbox[: len(sent)], sent)
        results = self._run_experts(received, x.dtype, compute)
        returned = self._combine(results, len(sent))
        out += returned.unflatten(0, (ranks, capacity))[:, :tokens].sum(0)

    def _exchange_exactly(
        self, out: Tensor, x: Tensor, slots: Tensor, weights: Tensor, compute: AddExperts
    ) -> None:
        """Exchanges the counts, and then only the rows that are needed, which suits prompts."""
        is_needed = (slots >= 0).any(-1)  # [ranks, tokens]
        ranks, tokens = is_needed.nonzero().unbind(1)
        counts = is_needed.sum(1)
        received_counts = self._collectives.all_to_all(torch.empty_like(counts), counts).tolist()
        sent = self._outbox[: len(tokens)]
        sent_counts = counts.tolist()
        values = (x[tokens], slots[ranks, tokens], weights[tokens])
        for field, value in zip(self._fields(sent, x.dtype), values, strict=True):
            field.copy_(value)
        received = self._inbox[: sum(received_counts)]
        self._collectives.all_to_all(received, sent, received_counts, sent_counts)
        results = self._run_experts(received, x.dtype, compute)
        returned = self._combine(results, len(sent), sent_counts, received_counts)
        out.index_add_(0, tokens, returned)

    def _run_experts(self, received: Tensor, dtype: torch.dtype, compute: AddExperts) -> Tensor:
        """Takes a step's worth of rows at a time, so that workspace does not grow with replicas."""
        results = self._results[: len(received)].view(dtype).zero_()
        for start in range(0, len(received), self._size.step_tokens):
            rows = slice(start, start + self._size.step_tokens)
            x, slots, weights = self._fields(received[rows], dtype)
            # `contiguous` would leave a single row where it is, which may not be aligned.
            x = x.new_empty(x.shape).copy_(x)
            slots = slots.new_empty(slots.shape).copy_(slots)
            weights = weights.new_empty(weights.shape).copy_(weights)
            compute(results[rows], x, slots, weights)
        return results

    def _combine(
        self,
        results: Tensor,
        rows: int,
        dispatched_counts: list[int] | None = None,
        computed_counts: list[int] | None = None,
    ) -> Tensor:
        """Sends results back, and returns those of the `rows` that this rank dispatched.

        They land in the outbox, which dispatch no longer needs.
        """
        width = results.shape[1]
        returned = self._outbox.view(-1).view(results.dtype)[: rows * width].view(rows, width)
        return self._collectives.all_to_all(returned, results, dispatched_counts, computed_counts)

    def _fields(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Views rows of bytes as their activations, their slots and their weights."""
        weights_start = WORD_BYTES * self._size.top_k
        x_start = 2 * weights_start
        return (
            rows[..., x_start:][..., : self._size.activation_bytes].view(dtype),
            rows[..., :weights_start].view(torch.int32),
            rows[..., weights_start:x_start].view(torch.float32),
        )
