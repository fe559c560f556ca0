"""The interface's fused operations, for a backend that does them as separate calls."""

from abc import ABC, abstractmethod
from typing import Generic

from torch import Tensor

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.expert_map import Choices, ExpertMap
from splitserve.kernels.gate import Gate
from splitserve.kernels.interface import Weight
from splitserve.kernels.token_rows import TorchRowKernels


class UnfusedKernels(ABC, Generic[Weight]):
    """Such a backend has no products in FP8, so it never makes `Quantised` activations."""

    token_rows = TorchRowKernels()

    @abstractmethod
    def linear(self, x: Activations, weight: Weight) -> Tensor: ...

    @abstractmethod
    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor: ...

    @abstractmethod
    def choose_experts(
        self, x: Tensor, weight: Weight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's experts (int32) and their weights (float32), both [T, top k]."""

    def quantise(self, x: Activations, weight: Weight) -> Activations:
        return x

    def rms_norm_for_fp8(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Activations:
        return self.rms_norm(x, weight, eps, addend)

    def mlp(self, x: Activations, gate_up: Weight, down: Weight) -> Tensor:
        return self.linear(self.linear(x, gate_up), down)

    def route(
        self,
        x: Activations,
        weight: Weight,
        bias: Tensor,
        gate: Gate,
        expert_map: ExpertMap,
        is_padding: Tensor | None,
    ) -> Choices:
        experts, weights = self.choose_experts(unquantised(x), weight, bias, gate)
        return expert_map.assign(experts, weights, is_padding)
