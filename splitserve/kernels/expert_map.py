"""Where an MoE layer's experts are held, and how many tokens each has been sent."""

from typing import NamedTuple

import torch
from torch import Tensor

# A choice with this slot is not served by this rank, and the kernels add nothing for it.
NO_SLOT = -1


class Choices(NamedTuple):
    """What each token chose. Every tensor is [T, top k]."""

    # The expert group that serves the choice, if tokens travel between ranks.
    groups: Tensor | None  # int32
    # The expert's place in that group.
    slots: Tensor  # int32
    weights: Tensor  # float32


class ExpertMap:
    """Finds the expert group and the slot that hold an expert.

    With redundant experts (EPLB), a busy expert has several copies, and tokens go to them in turn.
    """

    def __init__(
        self,
        placement: list[list[int]],
        local_group: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`placement` has each group's experts. With `local_group`, no other group is served."""
        self.local_group = local_group
        # Sorting by expert makes each expert's copies consecutive.
        copies = sorted(
            (expert, group, slot)
            for group, experts_of_group in enumerate(placement)
            for slot, expert in enumerate(experts_of_group)
        )
        experts, groups, slots = torch.tensor(copies, dtype=torch.int32).T.contiguous()
        self.group_of_copy = groups.to(device)
        self.slot_of_copy = slots.to(device)
        copy_counts = experts.bincount()
        self.copy_counts = copy_counts.to(device)
        self.first_copies = (copy_counts.cumsum(0) - copy_counts).to(device)
        self.token_counts = torch.zeros_like(self.copy_counts)
        # The turn is the same on all of a replica's ranks. It is a tensor so graphs advance it too.
        self.turn = self.copy_counts.new_zeros(1)
        self._one = self.copy_counts.new_ones(1)
        self._has_redundant_experts = len(copies) > len(copy_counts)
        self.is_all_local = local_group == 0 and placement == [list(range(len(copy_counts)))]

    def assign(self, experts: Tensor, weights: Tensor, is_padding: Tensor | None) -> Choices:
        """Places and counts the chosen experts. A backend may do the same inside its gate."""
        groups = None
        slots = experts
        if not self.is_all_local:
            groups, slots = self.locate(experts)

        increments = self._one.expand(experts.numel())
        # Padding rows go to no expert, so they cause no reading of weights and are not counted.
        if is_padding is not None:
            slots = slots.masked_fill(is_padding[:, None], NO_SLOT)
            increments = (slots >= 0).flatten().long()
        self.token_counts.index_add_(0, experts.view(-1), increments)

        if groups is None or self.local_group is None:
            return Choices(groups, slots, weights)
        return Choices(None, slots.masked_fill(groups != self.local_group, NO_SLOT), weights)

    def locate(self, experts: Tensor) -> tuple[Tensor, Tensor]:
        """The group and the slot that serve each of the chosen experts, all [T, top k]."""
        copies = experts
        if self._has_redundant_experts:
            turns = (self.turn + torch.arange(len(experts), device=experts.device))[:, None]
            copies = self.first_copies[experts] + turns % self.copy_counts[experts]
            self.advance_turn(len(experts))
        return self.group_of_copy[copies], self.slot_of_copy[copies]

    def advance_turn(self, tokens: int) -> None:
        if self._has_redundant_experts:
            # The advance is odd, or a sequence in a batch of even size would keep to one copy.
            self.turn += tokens if tokens % 2 else tokens + 1
