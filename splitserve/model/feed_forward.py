"""The dense feed-forward layer and the mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.interface import Kernels
from splitserve.model.config import ModelConfig
from splitserve.model.weights import WeightReader


def _gate_and_up(read: WeightReader, prefix: str) -> Tensor:
    return torch.cat([read(f"{prefix}.gate_proj.weight"), read(f"{prefix}.up_proj.weight")])


class FeedForward:
    def __init__(self, kernels: Kernels[Any], read: WeightReader, prefix: str) -> None:
        self.kernels = kernels
        self.gate_up = kernels.pack([_gate_and_up(read, prefix)], gated=True)
        self.down = kernels.pack([read(f"{prefix}.down_proj.weight")])

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up), self.down)


class MixtureOfExperts:
    def __init__(
        self, config: ModelConfig, kernels: Kernels[Any], read: WeightReader, prefix: str
    ) -> None:
        self.kernels = kernels
        self.gate = config.gate
        self.gate_weight = kernels.pack([read(f"{prefix}.gate.weight")])
        self.gate_bias = torch.zeros(self.gate.experts)
        if config.topk_method == "noaux_tc":
            self.gate_bias = read.vector(f"{prefix}.gate.e_score_correction_bias")
        self.shared = None
        if config.n_shared_experts:
            self.shared = FeedForward(kernels, read, f"{prefix}.shared_experts")
        names = [f"{prefix}.experts.{expert}" for expert in range(self.gate.experts)]
        self.gate_up = kernels.pack((_gate_and_up(read, n) for n in names), len(names), gated=True)
        self.down = kernels.pack((read(f"{n}.down_proj.weight") for n in names), len(names))

    def __call__(self, x: Tensor) -> Tensor:
        chosen, weights = self.kernels.route(x, self.gate_weight, self.gate_bias, self.gate)
        out = self.shared(x) if self.shared else torch.zeros_like(x)
        self.kernels.add_experts(out, x, chosen, weights, self.gate_up, self.down)
        return out
