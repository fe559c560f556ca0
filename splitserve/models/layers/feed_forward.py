"""The dense feed-forward layer and the mixture of experts.

Each returns this rank's term of a sum over the tensor-parallel ranks.
"""

from typing import Any

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.errors import UserError
from splitserve.kernels.formats.matrix import join_rows
from splitserve.kernels.plain import gate_scores
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.shard import ExpertSlots


def _pack_slices(build: BuildContext, prefixes: list[str], inner: range) -> tuple[Any, Any]:
    read = build.read.matrix
    gate_up = (
        join_rows(read(f"{p}.gate_proj.weight", inner), read(f"{p}.up_proj.weight", inner))
        for p in prefixes
    )
    down = (read(f"{p}.down_proj.weight", columns=inner) for p in prefixes)
    return build.pack(gate_up, len(prefixes), gated=True), build.pack(down, len(prefixes))


def _read_table(build: BuildContext, name: str) -> Tensor:
    table = build.read.vector(name).int()
    if not table.is_meta and not 0 <= table.min() <= table.max() < build.config.n_routed_experts:
        raise UserError(f"{name} names experts that do not exist, so the checkpoint is damaged.")
    return table


class FeedForward:
    def __init__(self, build: BuildContext, prefix: str, inner: int) -> None:
        self.kernels = build.kernels
        self.gate_up, self.down = _pack_slices(
            build, [prefix], build.shard.coords.tensor_share(inner)
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up), self.down)


class MixtureOfExperts:
    def __init__(
        self, build: BuildContext, prefix: str, layer: int, exchange: ExpertExchange | None
    ) -> None:
        config, self.coords = build.config, build.shard.coords
        slots, self.table = build.shard.experts[layer], None
        self.kernels, self.gate, self.exchange = build.kernels, config.gate, exchange
        self.gate_weight = build.pack([build.read.matrix(f"{prefix}.gate.weight")])
        if layer < config.num_hash_layers:
            self.table = build.keep(_read_table(build, f"{prefix}.gate.tid2eid"))
        elif config.topk_method == "noaux_tc":
            self.gate_bias = build.vector(f"{prefix}.gate.e_score_correction_bias")
        else:
            self.gate_bias = build.keep(torch.zeros(self.gate.experts))
        self.shared = None
        if config.n_shared_experts:
            self.shared = FeedForward(build, f"{prefix}.shared_experts", config.shared_size)
        names = [f"{prefix}.experts.{expert}" for expert in slots[self.coords.expert_group]]
        inner = self.coords.expert_share(config.moe_intermediate_size)
        self.gate_up, self.down = _pack_slices(build, names, inner)
        is_whole, device = slots == [list(range(self.gate.experts))], self.kernels.device
        self.copies = None if is_whole else Copies(slots, device)
        self.token_counts = torch.zeros(self.gate.experts, dtype=torch.int64, device=device)
        self._one = self.token_counts.new_ones(1)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        chosen, weights = self._route(x, batch)
        out = self.shared(x, batch) if self.shared else torch.zeros_like(x)
        groups, slots = self.copies.locate(chosen) if self.copies else (None, chosen)
        counted = self._one.expand(chosen.numel())
        if batch.is_padding is not None:  # which should wake no expert
            slots = slots.masked_fill(batch.is_padding[:, None], -1)
            counted = (slots >= 0).flatten().long()
        self.token_counts.index_add_(0, chosen.view(-1), counted)
        if self.exchange:
            groups = torch.zeros_like(slots) if groups is None else groups
            self.exchange.add_experts(
                out, x, groups, slots, weights, batch.step_shape, self._add_experts
            )
            return out
        # With one replica every rank already has every token, so nothing needs dispatching.
        if groups is not None:
            slots = slots.masked_fill(groups != self.coords.expert_group, -1)
        self._add_experts(out, x, slots, weights)
        return out

    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.table is None:
            return self.kernels.route(x, self.gate_weight, self.gate_bias, self.gate)
        chosen, logits = self.table[batch.tokens], self.kernels.linear(x, self.gate_weight)
        scores = gate_scores(logits.float(), self.gate).gather(1, chosen.long())
        return chosen, scores / (scores.sum(1, keepdim=True) + 1e-20) * self.gate.scale

    def _add_experts(self, out: Tensor, x: Tensor, slots: Tensor, weights: Tensor) -> None:
        self.kernels.add_experts(out, x, slots, weights, self.gate_up, self.down)


class Copies:
    """Where each expert's copies are. Tokens take turns among them."""

    def __init__(self, slots: ExpertSlots, device: torch.device | None = None) -> None:
        held = sorted((e, g, s) for g, group in enumerate(slots) for s, e in enumerate(group))
        experts, groups, places = torch.tensor(held, dtype=torch.int32).T.contiguous()
        counts = experts.bincount()
        self._has_spares = len(held) > len(counts)
        self._groups, self._slots = groups.to(device), places.to(device)
        self._counts, self._firsts = counts.to(device), (counts.cumsum(0) - counts).to(device)
        # The same on all of a replica's ranks. It is a tensor so that graphs advance it too.
        self._turn = self._counts.new_zeros(1)

    def locate(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        copy = chosen
        if self._has_spares:
            turns = (self._turn + torch.arange(len(chosen), device=chosen.device))[:, None]
            self._turn += len(chosen) | 1  # odd, or a stream in an even batch would keep one copy
            copy = self._firsts[chosen] + turns % self._counts[chosen]
        return self._groups[copy], self._slots[copy]
