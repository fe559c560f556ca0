"""The kernel interface on Triton. No call waits for the device."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.activations import Activations, Quantised
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gpu.absorbed import AbsorbedAttention
from splitserve.kernels.gpu.attention import Attention
from splitserve.kernels.gpu.experts import Experts
from splitserve.kernels.gpu.launch import (
    CallSite,
    KernelLauncher,
    Offset,
    Size,
    Stride,
    TensorForm,
    form_of,
)
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.runtime import CudaRuntime, TritonRuntime
from splitserve.kernels.gpu.source import rows, sampling
from splitserve.kernels.gpu.sparse import SparseAttention
from splitserve.kernels.gpu.targets import FLOAT32_TILES, Target
from splitserve.kernels.gpu.token_rows import TritonRowKernels
from splitserve.kernels.gpu.weight import GpuWeight, WeightPacker
from splitserve.kernels.interface import CHECKSUM_FACTOR
from splitserve.kernels.sizes import ceil_div

_CHECKSUM_WORDS_PER_PROGRAM = 4096
# With more than four lanes for each thread, the sampling kernel spills registers.
_MOST_SAMPLING_STEP = 2048
_SAMPLING_WARPS = 16
# A norm takes twice the warps for rows wider than this.
_NARROW_NORM_WIDTH = 2048


class TritonKernels:
    def __init__(
        self, target: Target, dtype: torch.dtype, device: torch.device, launch: KernelLauncher
    ) -> None:
        if dtype == torch.float32:
            target = replace(target, tiles=FLOAT32_TILES)
        self.name = "triton interpreted" if device.type == "cpu" else f"triton {target.name}"
        self.activation_dtype = dtype
        self.device = device
        self.target = target
        self.launch = launch
        runtime_type = CudaRuntime if device.type == "cuda" else TritonRuntime
        self.runtime = runtime_type(device, launch, self.sample)

        products = Products(launch, target, dtype, device)
        experts = Experts(launch, products, device)
        self._products = products
        self._norm_site = cache(self._bind_norm)
        sparse = SparseAttention(launch)
        self.attention = Attention(launch, target, products)
        self.token_rows = TritonRowKernels(launch)
        absorbed = AbsorbedAttention(launch, target, device)
        # The operations are bound one by one, so that a vendor's kernel can replace any of them.
        self.pack = WeightPacker(target, dtype, device).pack
        self.linear = products.linear
        self.linear_per_head = products.linear_per_head
        self.mlp = products.mlp
        self.quantise = products.quantise
        self.route = experts.route
        self.add_experts = experts.add_experts
        self.rope_and_cache = self.attention.rope_and_cache
        self.absorbed_attention = absorbed.paged
        self.expanded_attention = self.attention.expanded
        self.listed_attention = absorbed.listed
        self.grouped_attention = self.attention.grouped
        self.select_entries = sparse.select_entries
        self.compress = sparse.compress

    def weight_bytes(self, weight: GpuWeight) -> int:
        return weight.nbytes

    def look_up(self, weight: GpuWeight, rows: Tensor) -> Tensor:
        matrix = weight.first_matrix if weight.scales is None else weight.int_matrix
        return matrix[rows].to(self.activation_dtype)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(*x.shape)
        self._normalise(x, weight, eps, addend, out, in_fp8=None)
        return out

    def rms_norm_for_fp8(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Activations:
        out = x.new_empty(*x.shape)
        in_fp8 = self._products.fp8_beside(out)
        self._normalise(x, weight, eps, addend, out, in_fp8)
        return in_fp8 or out

    def _normalise(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        addend: Tensor | None,
        out: Tensor,
        in_fp8: Quantised | None,
    ) -> None:
        tokens, width = x.shape
        addend_form = None if addend is None else form_of(addend)
        self._norm_site(form_of(x), addend_form, width, eps, in_fp8 is None)(
            (tokens, 1, 1),
            x,
            addend,
            # The launcher tells the compiler of alignment only for tensors that have rows.
            weight[None],
            out,
            in_fp8.codes if in_fp8 else None,
            in_fp8.scales if in_fp8 else None,
        )

    def _bind_norm(
        self, x: TensorForm, addend: TensorForm | None, width: int, eps: float, _is_plain: bool
    ) -> CallSite:
        padded_width = max(FP8_BLOCK, next_power_of_2(width))
        return self.launch.bind(
            rows.rms_norm,
            warps=4 if padded_width <= _NARROW_NORM_WIDTH else 8,
            x_stride=Stride(x.strides[0]),
            addend_stride=Stride(addend.strides[0] if addend else 0),
            eps=eps,
            WIDTH=width,
            WIDTH2=padded_width,
        )

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        side = squares.shape[1]
        self.launch(
            rows.sinkhorn,
            grid=(len(squares),),
            warps=1,
            squares=squares.view(-1),
            eps=eps,
            SIDE=side,
            SIDE2=next_power_of_2(side),
            ITERATIONS=iterations,
        )

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        words = pool.view(torch.int32)
        block_words = words.shape[1]
        terms = blocks.new_empty(len(blocks), ceil_div(block_words, _CHECKSUM_WORDS_PER_PROGRAM))
        self.launch(
            rows.checksums,
            grid=tuple(terms.shape),
            warps=8,
            pool=words,
            words=Offset(block_words),
            blocks=blocks,
            out=terms,
            first_word=Offset(first_word),
            FACTOR=CHECKSUM_FACTOR,
            STEP=_CHECKSUM_WORDS_PER_PROGRAM,
        )
        return terms.sum(1)

    def sample(self, scores: Tensor, settings: Tensor, seeds: Tensor) -> Tensor:
        """This is the runtime's `SamplingKernel`."""
        vocabulary = scores.shape[1]
        tokens = seeds.new_empty(len(scores))
        step = min(_MOST_SAMPLING_STEP, next_power_of_2(vocabulary))
        lists = seeds.new_empty(len(scores), ceil_div(vocabulary, step) * step, dtype=torch.int32)
        self.launch(
            sampling.sample,
            grid=(len(scores),),
            warps=_SAMPLING_WARPS,
            scores=scores,
            vocabulary=Size(vocabulary),
            settings=settings.flatten(),
            seeds=seeds,
            lists=lists,
            out=tokens,
            STEP=step,
        )
        return tokens
