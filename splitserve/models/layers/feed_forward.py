"""The dense feed-forward layer (MLP) and the mixture of experts (MoE).

Each returns this rank's term of a sum over the tensor-parallel ranks.
"""

from typing import Any

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import NO_SLOT, ExpertExchange
from splitserve.errors import UserError
from splitserve.kernels.formats.matrix import join_rows
from splitserve.kernels.torch_ops import gate_scores
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.shard import ExpertSlots

# This keeps the normalising of gate scores from dividing by zero.
_GATE_EPS = 1e-20


class FeedForward:
    """A SwiGLU MLP, whose intermediate values are divided among the tensor-parallel ranks."""

    def __init__(self, build: BuildContext, prefix: str, intermediate_size: int) -> None:
        self.kernels = build.kernels
        share = build.shard.coords.tensor_share(intermediate_size)
        self.gate_up, self.down = _pack_mlps(build, [prefix], share)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up), self.down)


class MixtureOfExperts:
    """The gate, any shared experts, and the routed experts of this rank's expert group."""

    def __init__(
        self, build: BuildContext, prefix: str, layer: int, exchange: ExpertExchange | None
    ) -> None:
        config = build.config
        self.coords = build.shard.coords
        self.kernels = build.kernels
        self.exchange = exchange
        self.gate = config.gate
        self.gate_weight = build.pack([build.read.matrix(f"{prefix}.gate.weight")])
        self.hash_table = None
        if layer < config.num_hash_layers:
            self.hash_table = build.keep(_read_hash_table(build, f"{prefix}.gate.tid2eid"))
        elif config.topk_method == "noaux_tc":
            self.gate_bias = build.vector(f"{prefix}.gate.e_score_correction_bias")
        else:
            self.gate_bias = build.keep(torch.zeros(self.gate.experts))

        self.shared_experts = None
        if config.n_shared_experts:
            self.shared_experts = FeedForward(build, f"{prefix}.shared_experts", config.shared_size)

        placement = build.shard.experts[layer]
        prefixes = [f"{prefix}.experts.{expert}" for expert in placement[self.coords.expert_group]]
        share = self.coords.expert_share(config.moe_intermediate_size)
        self.gate_up, self.down = _pack_mlps(build, prefixes, share)

        # If one group has every expert in order, an expert's number is its slot.
        device = self.kernels.device
        needs_map = placement != [list(range(self.gate.experts))]
        self.expert_map = ExpertMap(placement, device) if needs_map else None
        self.token_counts = torch.zeros(self.gate.experts, dtype=torch.int64, device=device)
        self._one = self.token_counts.new_ones(1)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        experts, weights = self._route(x, batch)
        out = self.shared_experts(x, batch) if self.shared_experts else torch.zeros_like(x)
        groups = None
        slots = experts
        if self.expert_map:
            groups, slots = self.expert_map.locate(experts)

        increments = self._one.expand(experts.numel())
        # Padding rows go to no expert, so they cause no reading of weights and are not counted.
        if batch.is_padding is not None:
            slots = slots.masked_fill(batch.is_padding[:, None], NO_SLOT)
            increments = (slots >= 0).flatten().long()
        self.token_counts.index_add_(0, experts.view(-1), increments)

        if self.exchange:
            self.exchange.add_experts(
                out,
                x,
                groups=torch.zeros_like(slots) if groups is None else groups,
                slots=slots,
                weights=weights,
                step_shape=batch.step_shape,
                compute=self._add_local_experts,
            )
            return out
        # With one replica every rank already has every token, so nothing needs dispatching.
        if groups is not None:
            slots = slots.masked_fill(groups != self.coords.expert_group, NO_SLOT)
        self._add_local_experts(out, x, slots, weights)
        return out

    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [T, top k]."""
        if self.hash_table is None:
            return self.kernels.route(x, self.gate_weight, self.gate_bias, self.gate)
        # With hash routing, the token's id chooses the experts and the gate only weighs them.
        experts = self.hash_table[batch.tokens]
        logits = self.kernels.linear(x, self.gate_weight)
        scores = gate_scores(logits.float(), self.gate).gather(1, experts.long())
        return experts, scores / (scores.sum(1, keepdim=True) + _GATE_EPS) * self.gate.scale

    def _add_local_experts(self, out: Tensor, x: Tensor, slots: Tensor, weights: Tensor) -> None:
        self.kernels.add_experts(out, x, slots, weights, self.gate_up, self.down)


class ExpertMap:
    """Finds the expert group and the slot that hold an expert.

    With redundant experts (EPLB), a busy expert has several copies, and tokens go to them in turn.
    """

    def __init__(self, placement: ExpertSlots, device: torch.device | None = None) -> None:
        # Sorting by expert makes each expert's copies consecutive.
        copies = sorted(
            (expert, group, slot)
            for group, experts_of_group in enumerate(placement)
            for slot, expert in enumerate(experts_of_group)
        )
        experts, groups, slots = torch.tensor(copies, dtype=torch.int32).T.contiguous()
        self._group_of_copy = groups.to(device)
        self._slot_of_copy = slots.to(device)
        copy_counts = experts.bincount()
        self._has_redundant_experts = len(copies) > len(copy_counts)
        self._copy_counts = copy_counts.to(device)
        self._first_copies = (copy_counts.cumsum(0) - copy_counts).to(device)
        # The turn is the same on all of a replica's ranks. It is a tensor so graphs advance it too.
        self._turn = self._copy_counts.new_zeros(1)

    def locate(self, experts: Tensor) -> tuple[Tensor, Tensor]:
        """The group and the slot that serve each of the chosen experts, all [T, top k]."""
        copies = experts
        if self._has_redundant_experts:
            tokens = len(experts)
            turns = (self._turn + torch.arange(tokens, device=experts.device))[:, None]
            # The advance is odd, or a sequence in a batch of even size would keep to one copy.
            self._turn += tokens if tokens % 2 else tokens + 1
            copies = self._first_copies[experts] + turns % self._copy_counts[experts]
        return self._group_of_copy[copies], self._slot_of_copy[copies]


def _pack_mlps(build: BuildContext, prefixes: list[str], share: range) -> tuple[Any, Any]:
    """Packs `share` of the intermediate values of each named MLP, as (gate and up, down)."""
    read = build.read.matrix
    # These are generators, so that the matrices need not all be in memory at once.
    gate_up = (
        join_rows(
            read(f"{prefix}.gate_proj.weight", rows=share),
            read(f"{prefix}.up_proj.weight", rows=share),
        )
        for prefix in prefixes
    )
    down = (read(f"{prefix}.down_proj.weight", columns=share) for prefix in prefixes)
    return build.pack(gate_up, len(prefixes), gated=True), build.pack(down, len(prefixes))


def _read_hash_table(build: BuildContext, name: str) -> Tensor:
    table = build.read.vector(name).int()
    # A meta tensor has no values to check.
    if not table.is_meta and not 0 <= table.min() <= table.max() < build.config.n_routed_experts:
        raise UserError(f"{name} names experts that do not exist, so the checkpoint is damaged.")
    return table
