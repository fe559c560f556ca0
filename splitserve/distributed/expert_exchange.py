"""Sends tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from splitserve.distributed.collectives import Collectives
from splitserve.distributed.exchange_size import ExchangeSize
from splitserve.distributed.step_shape import StepShape
from splitserve.kernels.sizes import ceil_div

# (out, x, this rank's slot for each choice or -1, the choices' weights)
AddExperts = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class ExpertExchange:
    """Each tensor-parallel rank dispatches its share of the replica's tokens.

    A token crosses once to a rank, however many of its experts are there, as one row of bytes:
    its activations, its slots on that rank and their weights.
    """

    def __init__(self, collectives: Collectives, size: ExchangeSize) -> None:
        self._collectives = collectives
        self._size = size
        layout, device = collectives.coords.layout, collectives.device
        self._group_of_rank = (
            torch.arange(layout.stage_ranks, device=device) // layout.expert_slices
        )
        # Zeroed so that the pages are really there before the cache takes what is left.
        zeros = partial(torch.zeros, dtype=torch.uint8, device=device)
        self._outbox = zeros(size.sent_rows, size.row_bytes)
        self._inbox = zeros(size.received_rows, size.row_bytes)
        self._results = zeros(size.received_rows, size.activation_bytes)
        self.nbytes = self._outbox.nbytes + self._inbox.nbytes + self._results.nbytes

    def add_experts(
        self,
        out: Tensor,
        x: Tensor,
        groups: Tensor,  # [T, top k]: the expert group that serves each choice
        slots: Tensor,  # [T, top k]: the slot in that group
        weights: Tensor,
        step_shape: StepShape,
        compute: AddExperts,
    ) -> None:
        share = self._collectives.coords.tensor_share(len(x))
        mine = slice(share.start, share.stop)
        is_there = groups[mine] == self._group_of_rank[:, None, None]  # [ranks, tokens, top k]
        slots_there = slots[mine].expand_as(is_there).masked_fill(~is_there, -1)
        if step_shape.has_prompts:
            self._exchange_exactly(out[mine], x[mine], slots_there, weights[mine], compute)
        else:
            capacity = ceil_div(step_shape.tokens, self._collectives.coords.layout.tp)
            self._exchange_padded(out[mine], x[mine], slots_there, weights[mine], capacity, compute)

    def _exchange_padded(
        self,
        out: Tensor,
        x: Tensor,
        slots: Tensor,
        weights: Tensor,
        capacity: int,
        compute: AddExperts,
    ) -> None:
        """For decoding: no shape depends on the routing, so the host never waits for the device."""
        ranks, tokens = len(slots), len(x)
        sent = self._outbox[: ranks * capacity]
        sent_x, sent_slots, sent_weights = self._fields(sent.unflatten(0, (ranks, capacity)), x)
        sent_slots.fill_(-1)
        sent_x[:, :tokens], sent_slots[:, :tokens], sent_weights[:, :tokens] = x, slots, weights
        received = self._collectives.all_to_all(self._inbox[: len(sent)], sent)
        returned = self._return(self._compute(received, x, compute), len(sent))
        out += returned.unflatten(0, (ranks, capacity))[:, :tokens].sum(0)

    def _exchange_exactly(
        self, out: Tensor, x: Tensor, slots: Tensor, weights: Tensor, compute: AddExperts
    ) -> None:
        """For prompts: only the rows that are needed cross, after an exchange of their counts."""
        is_needed = (slots >= 0).any(-1)  # [ranks, tokens]
        ranks, tokens = is_needed.nonzero().unbind(1)
        counts = is_needed.sum(1)
        received_rows = self._collectives.all_to_all(torch.empty_like(counts), counts).tolist()
        sent, sent_rows = self._outbox[: len(tokens)], counts.tolist()
        values = x[tokens], slots[ranks, tokens], weights[tokens]
        for field, value in zip(self._fields(sent, x), values, strict=True):
            field.copy_(value)
        received = self._inbox[: sum(received_rows)]
        self._collectives.all_to_all(received, sent, received_rows, sent_rows)
        results = self._compute(received, x, compute)
        out.index_add_(0, tokens, self._return(results, len(sent), sent_rows, received_rows))

    def _compute(self, received: Tensor, like: Tensor, compute: AddExperts) -> Tensor:
        """A step's worth of rows at a time, so that workspace does not grow with the replicas."""
        results = self._results[: len(received)].view(like.dtype).zero_()
        for start in range(0, len(received), self._size.step_tokens):
            rows = slice(start, start + self._size.step_tokens)
            # `contiguous` would leave a single row where it is, which may not be aligned.
            x, slots, weights = (
                f.new_empty(f.shape).copy_(f) for f in self._fields(received[rows], like)
            )
            compute(results[rows], x, slots, weights)
        return results

    def _return(self, results: Tensor, rows: int, *counts: list[int]) -> Tensor:
        width = results.shape[1]
        returned = self._outbox.view(-1).view(results.dtype)[: rows * width].view(rows, width)
        return self._collectives.all_to_all(returned, results, *counts)

    def _fields(self, rows: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        choices = 4 * self._size.top_k
        return (
            rows[..., 2 * choices :][..., : self._size.activation_bytes].view(like.dtype),
            rows[..., :choices].view(torch.int32),
            rows[..., choices : 2 * choices].view(torch.float32),
        )
