"""Launches the matrix products, and the steps around the experts' ones."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gate import Gate
from splitserve.kernels.gpu.launch import KernelLauncher, Size, Stride
from splitserve.kernels.gpu.source import experts, matmul
from splitserve.kernels.gpu.targets import Target, Tile
from splitserve.kernels.gpu.weight import FNUZ_GAIN, GpuWeight
from splitserve.kernels.sizes import ceil_div

_FP8_TYPES = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
# The kernels that sort choices and combine results take this many numbers at a time.
_STEP = 1024
# One program rounds this many runs of a token's inputs to FP8.
_SPANS_PER_PROGRAM = 8
# A gate's inputs are divided into parts of a multiple of this length.
_GATE_PART_UNIT = 128


class _SortedChoices(NamedTuple):
    # These are the numbers of choices of each expert that the rank holds.
    counts: Tensor
    # These are the indices of the choices, expert by expert.
    order: Tensor


class Products:
    def __init__(self, launch: KernelLauncher, target: Target) -> None:
        self._launch = launch
        self._target = target

    def linear(self, x: Tensor, weight: GpuWeight) -> Tensor:
        if weight.scales is None and not weight.gated:
            # The vendor's library is better tuned for a plain product.
            return torch.nn.functional.linear(x, weight.values[0])
        quantised, scales = self._quantise(x, weight)
        return self._grouped(quantised[:, None], weight, x.dtype, scales)[:, 0]

    def linear_per_head(self, x: Tensor, weight: GpuWeight) -> Tensor:
        return self._grouped(x, weight, x.dtype)

    def route(
        self, x: Tensor, weight: GpuWeight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        logit_parts = self._gate_logit_parts(x, weight)
        chosen = torch.empty(len(x), gate.top_k, dtype=torch.int32, device=x.device)
        weights = torch.empty_like(chosen, dtype=torch.float32)
        group_size = gate.experts // gate.groups
        self._launch(
            experts.gate,
            grid=(len(x),),
            warps=1,
            logit_parts=logit_parts,
            bias=bias,
            chosen=chosen,
            weights=weights,
            scale=float(gate.scale),
            PARTS=logit_parts.shape[1],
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
        return chosen, weights

    def add_experts(
        self,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: GpuWeight,
        down: GpuWeight,
    ) -> None:
        if not len(x):
            return
        top_k = chosen.shape[1]
        width = out.shape[1]
        chosen = chosen.flatten()
        choices = self._sort_choices(chosen, held_experts=len(down.values))
        inner = self._multiply_by_expert(x, gate_up, choices, choices_per_row=top_k)
        results = self._multiply_by_expert(inner, down, choices, choices_per_row=1)
        self._launch(
            experts.combine,
            grid=(len(x), ceil_div(width, _STEP)),
            out=out,
            out_stride=Stride(out.stride(0)),
            results=results,
            chosen=chosen,
            weights=weights.flatten(),
            width=Size(width),
            TOP_K=top_k,
            N=_STEP,
        )

    def _grouped(
        self, x: Tensor, weight: GpuWeight, dtype: torch.dtype, x_scales: Tensor | None = None
    ) -> Tensor:
        """Takes [T, groups, inputs] to [T, groups, outputs]. With `x_scales`, x is in FP8."""
        rows, groups, _ = x.shape
        tile = self._tile(rows)
        out = torch.empty(rows, groups, weight.outputs, dtype=dtype, device=x.device)
        self._launch(
            matmul.matmul,
            grid=(ceil_div(rows, tile.m), ceil_div(weight.rows, tile.n), groups),
            x=x,
            x_stride=Stride(x.stride(0)),
            # A single group's stride is arbitrary, and must not make a variant of its own.
            x_group_stride=Stride(x.stride(1) if groups > 1 else 0),
            x_scales=x_scales,
            out=out,
            out_stride=Stride(out.stride(0)),
            rows=rows,
            **weight.arguments(None if x_scales is None else x.dtype),
            **self._tile_arguments(weight, tile),
        )
        return out

    def _gate_logit_parts(self, x: Tensor, weight: GpuWeight) -> Tensor:
        """Returns partial sums of a gate's logits, [T, parts, E] float32.

        A gate has few rows, so its inputs are divided too, to give the device enough programs.
        """
        inputs = x.shape[1]
        parts = next((count for count in (8, 4, 2) if inputs % (_GATE_PART_UNIT * count) == 0), 1)
        values = weight.values[0].unflatten(1, (parts, -1)).transpose(0, 1)
        x_parts = x.unflatten(1, (parts, inputs // parts))
        return self._grouped(x_parts, replace(weight, values=values), torch.float32)

    def _sort_choices(self, chosen: Tensor, held_experts: int) -> _SortedChoices:
        counts = chosen.new_empty(held_experts)
        order = chosen.new_empty(len(chosen))
        self._launch(
            experts.count_choices,
            grid=(held_experts,),
            chosen=chosen,
            counts=counts,
            choices=len(chosen),
            STEP=_STEP,
        )
        self._launch(
            experts.sort_choices,
            grid=(held_experts,),
            chosen=chosen,
            counts=counts,
            order=order,
            choices=len(chosen),
            EXPERTS2=next_power_of_2(held_experts),
            STEP=_STEP,
        )
        return _SortedChoices(counts, order)

    def _multiply_by_expert(
        self, x: Tensor, weight: GpuWeight, choices: _SortedChoices, choices_per_row: int
    ) -> Tensor:
        """Returns a row for each choice: its row of x times its expert's matrix."""
        held_experts = len(choices.counts)
        choice_count = len(choices.order)
        tile = self._tile(choice_count // held_experts)
        # Whatever the routing, each expert has at most one tile that is not full.
        row_tiles = min(choice_count, choice_count // tile.m + held_experts)
        out = x.new_empty(choice_count, weight.outputs)
        x, x_scales = self._quantise(x, weight)
        self._launch(
            matmul.expert_matmul,
            grid=(ceil_div(weight.rows, tile.n), row_tiles),
            x=x,
            x_stride=Stride(x.stride(0)),
            x_scales=x_scales,
            out=out,
            order=choices.order,
            counts=choices.counts,
            experts=held_experts,
            choices_per_row=choices_per_row,
            EXPERTS2=next_power_of_2(held_experts),
            **weight.arguments(None if x_scales is None else x.dtype),
            **self._tile_arguments(weight, tile),
        )
        return out

    def _quantise(self, x: Tensor, weight: GpuWeight) -> tuple[Tensor, Tensor | None]:
        """Returns x in FP8 with its scales, or x itself if the product is not in FP8.

        The scales follow the runs of the weight's first group, which its other groups must share.
        """
        if not weight.is_fp8 or self._target.fp8 is None:
            return x, None
        codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
        scales = torch.empty(len(x) * weight.spans, dtype=torch.float32, device=x.device)
        self._launch(
            matmul.quantise,
            grid=(len(x), ceil_div(weight.spans, _SPANS_PER_PROGRAM)),
            x=x,
            x_stride=Stride(x.stride(0)),
            out=codes,
            scales=scales,
            phases=weight.phases,
            inputs=Size(x.shape[1]),
            spans=weight.spans,
            PHASE_UNIT=weight.phase_unit,
            GAIN=FNUZ_GAIN if self._target.fp8 == "e4m3fnuz" else 1.0,
            SPANS=_SPANS_PER_PROGRAM,
        )
        return codes.view(_FP8_TYPES[self._target.fp8]), scales

    def _tile(self, rows: int) -> Tile:
        tiles = self._target.tiles.products
        return next((tile for tile in tiles if rows <= tile.m), tiles[-1])

    def _tile_arguments(self, weight: GpuWeight, tile: Tile) -> dict[str, Any]:
        # A card without FP8 widens such weights by moving their bits.
        fp8_format = self._target.fp8 or "bits"
        return {
            "warps": tile.warps,
            "stages": tile.stages,
            "FORMAT": "e2m1" if weight.is_fp4 else fp8_format,
            "M": tile.m,
            "N": tile.n,
            "K": FP8_BLOCK if weight.is_fp8 else tile.k,
        }
