"""Launches the matrix products, and the steps around the experts' ones."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gate import Gate
from splitserve.kernels.gpu.launch import KernelLauncher, Size, Stride
from splitserve.kernels.gpu.source import experts, matmul
from splitserve.kernels.gpu.targets import Target, Tile
from splitserve.kernels.gpu.weight import GpuWeight
from splitserve.kernels.sizes import ceil_div

_FP8_TYPES = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
_STEP = 1024


class Products:
    def __init__(self, launch: KernelLauncher, target: Target) -> None:
        self._launch = launch
        self._target = target

    def linear(self, x: Tensor, weight: GpuWeight) -> Tensor:
        if weight.scales is None and not weight.gated:
            return torch.nn.functional.linear(x, weight.values[0])  # the vendor's is better tuned
        quantised, scales = self._quantise(x, weight)
        return self.grouped(quantised[:, None], weight, x.dtype, scales)[:, 0]

    def grouped(
        self, x: Tensor, weight: GpuWeight, dtype: torch.dtype, x_scales: Tensor | None = None
    ) -> Tensor:
        """[T, groups, inputs] to [T, groups, outputs]."""
        (rows, groups, _), tile = x.shape, self._tile(len(x))
        out = torch.empty(rows, groups, weight.outputs, dtype=dtype, device=x.device)
        self._launch(
            matmul.matmul,
            (ceil_div(rows, tile.m), ceil_div(weight.values.shape[1], tile.n), groups),
            x,
            Stride(x.stride(0)),
            Stride(x.stride(1) * (groups > 1)),
            x_scales,
            out,
            Stride(out.stride(0)),
            rows,
            *weight.arguments(None if x_scales is None else x.dtype),
            **self._constants(weight, tile),
        )
        return out

    def route(
        self, x: Tensor, weight: GpuWeight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        # A gate has few rows, so its inputs are divided too, to give the device enough programs.
        parts = next(n for n in (8, 4, 2, 1) if n == 1 or x.shape[1] % (128 * n) == 0)
        divided = replace(weight, values=weight.values[0].unflatten(1, (parts, -1)).transpose(0, 1))
        logits = self.grouped(x.unflatten(1, (parts, x.shape[1] // parts)), divided, torch.float32)
        chosen = torch.empty(len(x), gate.top_k, dtype=torch.int32, device=x.device)
        shares, size = torch.empty_like(chosen, dtype=torch.float32), gate.experts // gate.groups
        self._launch(
            experts.gate,
            (len(x),),
            logits,
            bias,
            chosen,
            shares,
            float(gate.scale),
            warps=1,
            PARTS=parts,
            GROUPS=gate.groups,
            SIZE=size,
            TOP_K=gate.top_k,
            TOP_GROUPS=gate.top_groups,
            TERMS=gate.group_score_terms,
            SCORING=gate.scoring,
            NORMALISE=gate.normalize,
            GROUPS2=next_power_of_2(gate.groups),
            SIZE2=next_power_of_2(size),
            TOP_K2=next_power_of_2(gate.top_k),
        )
        return chosen, shares

    def add_experts(
        self,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        gate_up: GpuWeight,
        down: GpuWeight,
    ) -> None:
        if not len(x):
            return
        slots, choices, top_k = len(down.values), chosen.numel(), chosen.shape[1]
        chosen, shares = chosen.flatten(), shares.flatten()
        counts, order = chosen.new_empty(slots), chosen.new_empty(choices)
        slots2 = next_power_of_2(slots)
        self._launch(experts.count_choices, (slots,), chosen, counts, choices, STEP=_STEP)
        self._launch(
            experts.sort_choices,
            (slots,),
            chosen,
            counts,
            order,
            choices,
            EXPERTS2=slots2,
            STEP=_STEP,
        )
        tile = self._tile(choices // slots)
        row_tiles = min(choices, choices // tile.m + slots)

        def multiply(rows: Tensor, weight: GpuWeight, choices_per_row: int) -> Tensor:
            result = x.new_empty(choices, weight.outputs)
            rows, scales = self._quantise(rows, weight)
            self._launch(
                matmul.expert_matmul,
                (ceil_div(weight.values.shape[1], tile.n), row_tiles),
                rows,
                Stride(rows.stride(0)),
                scales,
                result,
                order,
                counts,
                slots,
                choices_per_row,
                *weight.arguments(None if scales is None else rows.dtype),
                EXPERTS2=slots2,
                **self._constants(weight, tile),
            )
            return result

        results, width = multiply(multiply(x, gate_up, top_k), down, 1), out.shape[1]
        self._launch(
            experts.combine,
            (len(x), ceil_div(width, _STEP)),
            out,
            Stride(out.stride(0)),
            results,
            chosen,
            shares,
            Size(width),
            TOP_K=top_k,
            N=_STEP,
        )

    def _quantise(self, x: Tensor, weight: GpuWeight) -> tuple[Tensor, Tensor | None]:
        """In the runs of the weight's first group, which its other groups must share."""
        if not weight.is_fp8 or self._target.fp8 is None:
            return x, None
        codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
        scales = torch.empty(len(x) * weight.spans, dtype=torch.float32, device=x.device)
        self._launch(
            matmul.quantise,
            (len(x), ceil_div(weight.spans, 8)),
            x,
            Stride(x.stride(0)),
            codes,
            scales,
            weight.phases,
            Size(x.shape[1]),
            weight.spans,
            PHASE_UNIT=weight.phase_unit,
            GAIN=2.0 if self._target.fp8 == "e4m3fnuz" else 1.0,
            SPANS=8,
        )
        return codes.view(_FP8_TYPES[self._target.fp8]), scales

    def _tile(self, rows: int) -> Tile:
        tiles = self._target.tiles.products
        return next((tile for tile in tiles if rows <= tile.m), tiles[-1])

    def _constants(self, weight: GpuWeight, tile: Tile) -> dict[str, Any]:
        return {
            "warps": tile.warps,
            "stages": tile.stages,
            "GATED": weight.gated,
            "LIMIT": weight.limit if weight.limit < math.inf else None,
            "FORMAT": "e2m1" if weight.is_fp4 else self._target.fp8 or "bits",
            "PHASE_UNIT": weight.phase_unit,
            "ROW_RUN": weight.row_run,
            "M": tile.m,
            "N": tile.n,
            "K": FP8_BLOCK if weight.is_fp8 else tile.k,
        }
