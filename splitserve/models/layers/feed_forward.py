"""The dense feed-forward layer (MLP) and the mixture of experts (MoE).

Each returns this rank's term of a sum over the tensor-parallel ranks.
"""

from typing import Any

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.errors import UserError
from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.expert_map import Choices, ExpertMap
from splitserve.kernels.formats.matrix import join_rows
from splitserve.kernels.torch_ops import gate_scores
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.precision import Precision

# This keeps the normalising of gate scores from dividing by zero.
_GATE_EPS = 1e-20


class FeedForward:
    """A SwiGLU MLP, whose intermediate values are divided among the tensor-parallel ranks."""

    def __init__(self, build: BuildContext, prefix: str, intermediate_size: int) -> None:
        self.kernels = build.kernels
        share = build.shard.coords.tensor_share(intermediate_size)
        self.gate_up, self.down = _pack_mlps(build, [prefix], share)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.kernels.mlp(x, self.gate_up, self.down)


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
        self.gate_weight = build.pack(
            [build.read.matrix(f"{prefix}.gate.weight")], precision=Precision.WIDE
        )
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

        # With one replica every rank already has every token, so nothing needs dispatching.
        local_group = None if exchange else self.coords.expert_group
        self.expert_map = ExpertMap(placement, local_group, self.kernels.device)
        self.expert_groups = len(placement)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        choices = self._route(x, batch)
        if self.shared_experts:
            out = self.shared_experts(x, batch)
        else:
            out = torch.zeros_like(unquantised(x))

        if self.exchange:
            # Experts that take FP8 would round the rows anyway, so they travel at half the size.
            sent = self.kernels.quantise(x, self.gate_up)
            self.exchange.add_experts(
                out, sent, choices, batch.step_shape, self._add_local_experts, batch.is_replayed
            )
        else:
            expected_choices = choices.slots.numel() // self.expert_groups
            self._add_local_experts(out, x, choices.slots, choices.weights, expected_choices)
        return out

    def _route(self, x: Activations, batch: Batch) -> Choices:
        if self.hash_table is None:
            return self.kernels.route(
                x, self.gate_weight, self.gate_bias, self.gate, self.expert_map, batch.is_padding
            )
        # With hash routing, the token's id chooses the experts and the gate only weighs them.
        experts = self.hash_table[batch.tokens]
        logits = self.kernels.linear(x, self.gate_weight)
        scores = gate_scores(logits.float(), self.gate).gather(1, experts.long())
        weights = scores / (scores.sum(1, keepdim=True) + _GATE_EPS) * self.gate.scale
        return self.expert_map.assign(experts, weights, batch.is_padding)

    def _add_local_experts(
        self,
        out: Tensor,
        x: Activations,
        slots: Tensor,
        weights: Tensor,
        expected_choices: int,
    ) -> None:
        self.kernels.add_experts(out, x, slots, weights, self.gate_up, self.down, expected_choices)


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
