"""Launches a mixture of experts: the gate, the sorting of choices, the products and their sum."""

from functools import cache

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.expert_map import Choices, ExpertMap
from splitserve.kernels.gate import Gate
from splitserve.kernels.gpu.launch import (
    CallSite,
    KernelLauncher,
    Size,
    Stride,
    TensorForm,
    form_of,
)
from splitserve.kernels.gpu.products import Products, SortedChoices
from splitserve.kernels.gpu.source import experts
from splitserve.kernels.gpu.weight import GpuWeight
from splitserve.kernels.sizes import ceil_div

# The kernels that sort choices and combine results take this many numbers at a time.
_STEP = 1024
# The gate is told this in place of a local group, when it is to keep every group's choices.
_EVERY_GROUP = -1


class Experts:
    def __init__(self, launch: KernelLauncher, products: Products, device: torch.device) -> None:
        self._launch = launch
        self._products = products
        # Steps with and without padding share a variant of the gate, so it always needs an address.
        self._no_padding = torch.empty(1, dtype=torch.bool, device=device)
        self._gate_site = cache(self._bind_gate)
        self._sort_site = launch.bind(experts.sort_choices, STEP=_STEP)
        self._combine_site = cache(self._bind_combine)

    def route(
        self,
        x: Activations,
        weight: GpuWeight,
        bias: Tensor,
        gate: Gate,
        expert_map: ExpertMap,
        is_padding: Tensor | None,
    ) -> Choices:
        logits = self._products.float32_linear(unquantised(x), weight)
        tokens = logits.shape[0]
        weights = logits.new_empty(tokens, gate.top_k)
        slots = expert_map.slot_of_copy.new_empty(tokens, gate.top_k)
        groups = torch.empty_like(slots) if expert_map.local_group is None else None
        self._gate_site(gate, expert_map.local_group)(
            (tokens, 1, 1),
            logits,
            bias,
            self._no_padding if is_padding is None else is_padding,
            0 if is_padding is None else tokens,
            expert_map.first_copies,
            expert_map.copy_counts,
            expert_map.group_of_copy,
            expert_map.slot_of_copy,
            expert_map.turn,
            expert_map.token_counts,
            groups,
            slots,
            weights,
        )
        expert_map.advance_turn(tokens)
        return Choices(groups, slots, weights)

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate_up: GpuWeight,
        down: GpuWeight,
        expected_choices: int | None = None,
    ) -> None:
        tokens, top_k = chosen.shape
        if not tokens:
            return
        assert chosen.is_contiguous() and weights.is_contiguous()
        held_experts = down.form.shape.groups
        choice_count = tokens * top_k
        counts = chosen.new_empty(held_experts)
        order = chosen.new_empty(choice_count)
        self._sort_site((held_experts, 1, 1), chosen, counts, order, choice_count)

        expected = choice_count if expected_choices is None else expected_choices
        choices = SortedChoices(counts, order, expected)
        results = self._products.expert_mlp(x, gate_up, down, choices, top_k)

        width = down.form.outputs
        site = self._combine_site(form_of(out), form_of(weights), width, top_k)
        site((tokens, ceil_div(width, _STEP), 1), out, results, chosen, weights)

    def _bind_gate(self, gate: Gate, local_group: int | None) -> CallSite:
        group_size = gate.experts // gate.groups
        return self._launch.bind(
            experts.gate,
            warps=1,
            local_group=_EVERY_GROUP if local_group is None else local_group,
            scale=float(gate.scale),
            GROUPS=gate.groups,
            GROUP_SIZE=group_size,
            TOP_K=gate.top_k,
            TOP_GROUPS=gate.top_groups,
            GROUP_SCORE_TERMS=gate.group_score_terms,
            SCORING=gate.scoring,
            NORMALISE=gate.normalize,
            GROUPS2=next_power_of_2(gate.groups),
            GROUP_SIZE2=next_power_of_2(group_size),
            TOP_K2=next_power_of_2(gate.top_k),
        )

    def _bind_combine(
        self, out: TensorForm, _weights: TensorForm, width: int, top_k: int
    ) -> CallSite:
        return self._launch.bind(
            experts.combine,
            out_stride=Stride(out.strides[0]),
            width=Size(width),
            TOP_K=top_k,
            N=_STEP,
        )
