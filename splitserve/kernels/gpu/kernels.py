"""The kernel interface on Triton. No call waits for the device."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gpu.attention import Attention
from splitserve.kernels.gpu.launch import KernelLauncher, Offset, Size, Stride
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.runtime import CudaRuntime, TritonRuntime
from splitserve.kernels.gpu.source import rows, sampling
from splitserve.kernels.gpu.sparse import Sparse
from splitserve.kernels.gpu.targets import FLOAT32_TILES, Target
from splitserve.kernels.gpu.weight import GpuWeight, pack
from splitserve.kernels.interface import CHECKSUM_FACTOR
from splitserve.kernels.sizes import ceil_div

_CHECKSUM_WORDS = 4096


class TritonKernels:
    def __init__(
        self, target: Target, dtype: torch.dtype, device: torch.device, launch: KernelLauncher
    ) -> None:
        if dtype == torch.float32:
            target = replace(target, tiles=FLOAT32_TILES)
        self.name = f"triton {'interpreted' if device.type == 'cpu' else target.name}"
        self.activation_dtype, self.device, self.target, self.launch = dtype, device, target, launch
        runtime_type = CudaRuntime if device.type == "cuda" else TritonRuntime
        self.runtime = runtime_type(device, launch, self.sample)
        self._products = Products(launch, target)
        self.attention = Attention(launch, target, self._products)
        self.linear = self._products.linear
        self.route = self._products.route
        self.add_experts = self._products.add_experts
        self.rope_and_cache = self.attention.rope_and_cache
        self.absorbed_attention = self.attention.absorbed
        self.expanded_attention = self.attention.expanded
        self.listed_attention = self.attention.listed
        self.grouped_attention = self.attention.grouped
        sparse = Sparse(launch)
        self.select_entries, self.compress = sparse.select_entries, sparse.compress

    def pack(
        self,
        matrices: Iterable[Matrix],
        groups: int = 1,
        gated: bool = False,
        limit: float = math.inf,
    ) -> GpuWeight:
        is_fnuz = self.target.fp8 == "e4m3fnuz"
        weight = pack(matrices, groups, gated, self.activation_dtype, self.device, is_fnuz)
        return replace(weight, limit=limit)

    def stored_type(self, matrix: Matrix) -> torch.dtype:
        return self.activation_dtype

    def weight_bytes(self, weight: GpuWeight) -> int:
        return weight.nbytes

    def linear_per_head(self, x: Tensor, weight: GpuWeight) -> Tensor:
        return self._products.grouped(x, weight, x.dtype)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        out, width2 = x.new_empty(x.shape), next_power_of_2(x.shape[1])
        self.launch(
            rows.rms_norm,
            (len(x),),
            x,
            Stride(x.stride(0)),
            addend,
            Stride(0 if addend is None else addend.stride(0)),
            weight[None],
            out,
            eps,
            warps=4 if width2 <= 2048 else 8,
            WIDTH=x.shape[1],
            WIDTH2=width2,
        )
        return out

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        side = squares.shape[1]
        self.launch(
            rows.sinkhorn,
            (len(squares),),
            squares.view(-1),
            eps,
            warps=1,
            SIDE=side,
            SIDE2=next_power_of_2(side),
            ITERATIONS=iterations,
        )

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        words = pool.view(torch.int32)
        terms = blocks.new_empty(len(blocks), ceil_div(words.shape[1], _CHECKSUM_WORDS))
        self.launch(
            rows.checksums,
            tuple(terms.shape),
            words,
            Offset(words.shape[1]),
            blocks,
            terms,
            Offset(first_word),
            warps=8,
            FACTOR=CHECKSUM_FACTOR,
            STEP=_CHECKSUM_WORDS,
        )
        return terms.sum(1)

    def sample(self, scores: Tensor, settings: Tensor, seeds: Tensor) -> Tensor:
        """Scores [rows, vocabulary] float32; settings [rows, 4]; seed and position [rows, 2]."""
        out, vocabulary = seeds.new_empty(len(scores)), scores.shape[1]
        self.launch(
            sampling.sample,
            (len(scores),),
            scores,
            Size(vocabulary),
            settings.flatten(),
            seeds,
            out,
            warps=16,
            STEP=min(4096, next_power_of_2(vocabulary)),
        )
        return out
