"""The dense feed-forward layer and the mixture of experts.

Each returns this rank's term of a sum over the tensor-parallel ranks.
"""

from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.fp8 import join_rows
from splitserve.model.batch import Round
from splitserve.model.expert_exchange import ExpertExchange
from splitserve.model.parts import Parts
from splitserve.model.share import ExpertSlots


def _pack_slices(parts: Parts, prefixes: list[str], inner: range) -> tuple[Any, Any]:
    read = parts.read.matrix
    gate_up = (
        join_rows(read(f"{p}.gate_proj.weight", inner), read(f"{p}.up_proj.weight", inner))
        for p in prefixes
    )
    down = (read(f"{p}.down_proj.weight", columns=inner) for p in prefixes)
    return parts.pack(gate_up, len(prefixes), gated=True), parts.pack(down, len(prefixes))


class FeedForward:
    def __init__(self, parts: Parts, prefix: str, inner: int) -> None:
        self.kernels = parts.kernels
        self.gate_up, self.down = _pack_slices(
            parts, [prefix], parts.share.place.tensor_share(inner)
        )

    def __call__(self, x: Tensor, round: Round) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up), self.down)


class MixtureOfExperts:
    def __init__(
        self, parts: Parts, prefix: str, slots: ExpertSlots, exchange: ExpertExchange | None
    ) -> None:
        config, self.place = parts.config, parts.share.place
        self.kernels, self.gate, self.exchange = parts.kernels, config.gate, exchange
        self.gate_weight = parts.pack([parts.read.matrix(f"{prefix}.gate.weight")])
        if config.topk_method == "noaux_tc":
            self.gate_bias = parts.vector(f"{prefix}.gate.e_score_correction_bias")
        else:
            self.gate_bias = parts.keep(torch.zeros(self.gate.experts))
        self.shared = None
        if config.n_shared_experts:
            self.shared = FeedForward(parts, f"{prefix}.shared_experts", config.shared_size)
        names = [f"{prefix}.experts.{expert}" for expert in slots[self.place.expert_group]]
        inner = self.place.expert_share(config.moe_intermediate_size)
        self.gate_up, self.down = _pack_slices(parts, names, inner)
        self.copies = None if slots == [list(range(self.gate.experts))] else Copies(slots)
        self.token_counts = torch.zeros(self.gate.experts, dtype=torch.int64)

    def __call__(self, x: Tensor, round: Round) -> Tensor:
        chosen, weights = self.kernels.route(x, self.gate_weight, self.gate_bias, self.gate)
        self.token_counts.index_add_(0, chosen.view(-1), _ONE.expand(chosen.numel()))
        out = self.shared(x, round) if self.shared else torch.zeros_like(x)
        if self.copies is None:
            groups, slots = None, chosen
        else:
            groups, slots = self.copies.locate(chosen)
        if self.exchange:
            groups = torch.zeros_like(slots) if groups is None else groups
            self.exchange.add_experts(out, x, groups, slots, weights, round, self._add_experts)
            return out
        # With one replica every rank already has every token, so nothing needs dispatching.
        if groups is not None:
            slots = torch.where(groups == self.place.expert_group, slots, -1)
        self._add_experts(out, x, slots, weights)
        return out

    def _add_experts(self, out: Tensor, x: Tensor, slots: Tensor, weights: Tensor) -> None:
        self.kernels.add_experts(out, x, slots, weights, self.gate_up, self.down)


_ONE = torch.ones(1, dtype=torch.int64)


class Copies:
    """Where each expert's copies are. Tokens take turns among them."""

    def __init__(self, slots: ExpertSlots) -> None:
        held = sorted((e, g, s) for g, group in enumerate(slots) for s, e in enumerate(group))
        experts, self._groups, self._slots = torch.tensor(held, dtype=torch.int32).unbind(1)
        self._counts = experts.bincount()
        self._firsts = self._counts.cumsum(0) - self._counts
        self._turn = 0  # the same on all of a replica's ranks, as they see the same tokens

    def locate(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        turns = torch.arange(self._turn, self._turn + len(chosen))[:, None]
        self._turn += len(chosen) | 1  # odd, or a stream in an even batch would keep to one copy
        copy = self._firsts[chosen] + turns % self._counts[chosen]
        return self._groups[copy], self._slots[copy]
