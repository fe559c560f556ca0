"""Launches the matrix products, and rounds their inputs to FP8."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.activations import Activations, Quantised, unquantised
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gpu.launch import (
    CallSite,
    KernelLauncher,
    Size,
    Stride,
    TensorForm,
    form_of,
)
from splitserve.kernels.gpu.source import matmul
from splitserve.kernels.gpu.targets import ProductTile, Target
from splitserve.kernels.gpu.tiling import (
    SPAN_COUNTERS,
    Tiling,
    dense_tiling,
    expert_tiling,
    partial_sums_shape,
)
from splitserve.kernels.gpu.weight import FP8_TYPES, GpuWeight, WeightForm
from splitserve.kernels.sizes import ceil_div

# One program rounds this many runs of a token's inputs to FP8.
_SPANS_PER_PROGRAM = 8
_REMEMBERED_PLANS = 4096


class SortedChoices(NamedTuple):
    # These are the numbers of choices of each expert that the rank holds.
    counts: Tensor
    # These are the indices of the choices, expert by expert.
    order: Tensor
    # About this many of the choices fall on this rank.
    expected: int


class _Plan(NamedTuple):
    """How a product with some number of rows is launched."""

    rows: int
    tiling: Tiling
    is_in_fp8: bool
    # The result is also rounded to FP8, because the product that follows is in FP8.
    rounds_result: bool


class Products:
    """Its calls must all go to one stream at a time, because they share scratch."""

    def __init__(
        self, launch: KernelLauncher, target: Target, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._launch = launch
        self._target = target
        # Results take their type and device from this.
        self._no_activations = torch.empty(0, dtype=dtype, device=device)
        self._fp8_type = FP8_TYPES[target.fp8] if target.fp8 else None

        split_programs, largest = partial_sums_shape(target)
        self._partial_sums = torch.empty(split_programs, largest, device=device)
        self._split_counters = torch.zeros(split_programs, dtype=torch.int32, device=device)
        self._span_counters = self._split_counters.new_zeros(SPAN_COUNTERS)

        self._dense_plan = lru_cache(_REMEMBERED_PLANS)(self._plan_dense)
        self._expert_plan = lru_cache(_REMEMBERED_PLANS)(self._plan_experts)
        self._dense_site = cache(self._bind_dense)
        self._expert_site = cache(self._bind_experts)
        self._quantise_site = cache(self._bind_quantise)

    def linear(self, x: Activations, weight: GpuWeight) -> Tensor:
        if weight.scales is None and not weight.gated:
            # The vendor's library is better tuned for a plain product.
            return torch.nn.functional.linear(unquantised(x), weight.first_matrix)
        return unquantised(self._linear(x, weight, following=None))

    def mlp(self, x: Activations, gate_up: GpuWeight, down: GpuWeight) -> Tensor:
        return self.linear(self._linear(x, gate_up, following=down.form), down)

    def linear_per_head(self, x: Tensor, weight: GpuWeight) -> Tensor:
        rows, groups, _ = x.shape
        out = x.new_empty(rows, groups, weight.form.outputs)
        self._multiply(self._dense_plan(weight.form, rows), x, None, weight, out)
        return out

    def float32_linear(self, x: Tensor, weight: GpuWeight) -> Tensor:
        """A product whose result is not rounded, as a gate's logits must not be."""
        rows = x.shape[0]
        out = x.new_empty(rows, weight.form.outputs, dtype=torch.float32)
        self._multiply(self._dense_plan(weight.form, rows), x, None, weight, out)
        return out

    def expert_mlp(
        self,
        x: Activations,
        gate_up: GpuWeight,
        down: GpuWeight,
        choices: SortedChoices,
        top_k: int,
    ) -> Tensor:
        """Returns a row for each choice: its token's row of x, through its expert."""
        tokens = choices.order.shape[0] // top_k
        plan = self._expert_plan(gate_up.form, tokens, top_k, choices.expected, down.form)
        inner = self._multiply_by_expert(plan, x, gate_up, choices, choices_per_row=top_k)
        plan = self._expert_plan(down.form, tokens, top_k, choices.expected, None)
        return unquantised(self._multiply_by_expert(plan, inner, down, choices, choices_per_row=1))

    def quantise(self, x: Activations, weight: GpuWeight) -> Activations:
        """The scales follow the runs of the weight's first group, which the others must share."""
        form = weight.form
        if not form.is_fp8 or self._fp8_type is None:
            return unquantised(x)
        if isinstance(x, Quantised) and not form.has_phases:
            return x
        values = unquantised(x)
        rows, inputs = values.shape
        out = self._new_quantised(values, rows, inputs, form.spans)
        grid = (rows, ceil_div(form.spans, _SPANS_PER_PROGRAM), 1)
        site = self._quantise_site(form_of(values), form)
        site(grid, values, out.codes, out.scales, weight.phases)
        return out

    def fp8_beside(self, values: Tensor) -> Quantised | None:
        """Room for these rows in FP8, unless a product with so few would only widen them again."""
        rows, width = values.shape
        if self._fp8_type is None or rows <= self._target.most_widened_rows:
            return None
        return self._new_quantised(values, rows, width, ceil_div(width, FP8_BLOCK))

    def _new_quantised(self, values: Tensor, rows: int, width: int, spans: int) -> Quantised:
        # torch takes separate sizes in half the time that it takes a `torch.Size`.
        codes = values.new_empty(rows, width, dtype=self._fp8_type)
        return Quantised(codes, self._partial_sums.new_empty(rows, spans), values)

    def _operands(
        self, plan: _Plan, x: Activations, weight: GpuWeight
    ) -> tuple[Tensor, Tensor | None]:
        """x as the tile takes it, with its scales if that is in FP8."""
        is_only_in_fp8 = isinstance(x, Quantised) and x.values is None
        if plan.is_in_fp8 or is_only_in_fp8:
            quantised = self.quantise(x, weight)
            assert isinstance(quantised, Quantised)
            return quantised.codes, quantised.scales
        return unquantised(x), None

    def _new_result(self, plan: _Plan, rows: int, outputs: int) -> Activations:
        out = self._no_activations.new_empty(rows, outputs)
        if plan.rounds_result:
            return self._new_quantised(out, rows, outputs, ceil_div(outputs, FP8_BLOCK))
        return out

    def _linear(
        self, x: Activations, weight: GpuWeight, following: WeightForm | None
    ) -> Activations:
        rows = unquantised(x).shape[0]
        plan = self._dense_plan(weight.form, rows, following)
        out = self._new_result(plan, rows, weight.form.outputs)
        operand, scales = self._operands(plan, x, weight)
        self._multiply(plan, operand, scales, weight, out)
        return out

    def _multiply(
        self, plan: _Plan, x: Tensor, x_scales: Tensor | None, weight: GpuWeight, out: Activations
    ) -> None:
        tile, grid, splits = plan.tiling
        values, codes, code_scales = _parts(out)
        self._dense_site(form_of(x), weight.form, tile, values.dtype, plan.rounds_result)(
            grid,
            x,
            x_scales,
            values,
            codes,
            code_scales,
            *weight.tensors(None if x_scales is None else self._fp8_type),
            self._partial_sums if tile.splits_inputs else None,
            self._split_counters,
            self._span_counters,
            plan.rows,
            splits,
        )

    def _multiply_by_expert(
        self,
        plan: _Plan,
        x: Activations,
        weight: GpuWeight,
        choices: SortedChoices,
        choices_per_row: int,
    ) -> Activations:
        form = weight.form
        tile, grid, _ = plan.tiling
        out = self._new_result(plan, plan.rows, form.outputs)
        operand, scales = self._operands(plan, x, weight)
        self._expert_site(form_of(operand), form, tile, plan.rounds_result)(
            grid,
            operand,
            scales,
            *_parts(out),
            *weight.tensors(None if scales is None else self._fp8_type),
            choices.order,
            choices.counts,
            self._span_counters,
            choices_per_row,
        )
        return out

    def _plan_dense(
        self, form: WeightForm, rows: int, following: WeightForm | None = None
    ) -> _Plan:
        tiling = dense_tiling(self._target, form.shape, rows, FP8_BLOCK if form.is_fp8 else None)
        _check_span_counters(form, row_tiles=tiling.grid[0])
        return _Plan(rows, tiling, self._is_in_fp8(form, rows), self._rounds_for(following, rows))

    def _plan_experts(
        self, form: WeightForm, tokens: int, top_k: int, expected: int, following: WeightForm | None
    ) -> _Plan:
        rows = tokens * top_k
        tiling = expert_tiling(self._target, form.shape, rows, expected)
        _check_span_counters(form, row_tiles=rows // tiling.tile.m + form.shape.groups)
        is_in_fp8 = self._is_in_fp8(form, tokens)
        return _Plan(rows, tiling, is_in_fp8, self._rounds_for(following, tokens))

    def _is_in_fp8(self, form: WeightForm, tokens: int) -> bool:
        gains = tokens > self._target.most_widened_rows
        return gains and form.is_fp8 and self._fp8_type is not None

    def _rounds_for(self, following: WeightForm | None, tokens: int) -> bool:
        """A kernel that rounds its own result starts a run at the first output."""
        if following is None or following.has_phases:
            return False
        return self._is_in_fp8(following, tokens)

    def _bind_dense(
        self, x: TensorForm, form: WeightForm, tile: ProductTile, *_result: object
    ) -> CallSite:
        """`_result` tells apart the sites whose results have other types."""
        return self._launch.bind(
            matmul.matmul,
            x_stride=Stride(x.strides[0]),
            # A single group's stride is arbitrary, and must not make a variant of its own.
            x_group_stride=Stride(x.strides[1] if form.shape.groups > 1 else 0),
            **self._tile_arguments(form, tile),
        )

    def _bind_experts(
        self, x: TensorForm, form: WeightForm, tile: ProductTile, *_result: object
    ) -> CallSite:
        return self._launch.bind(
            matmul.expert_matmul,
            x_stride=Stride(x.strides[0]),
            experts=form.shape.groups,
            EXPERTS2=next_power_of_2(form.shape.groups),
            **self._tile_arguments(form, tile),
        )

    def _bind_quantise(self, x: TensorForm, form: WeightForm) -> CallSite:
        return self._launch.bind(
            matmul.quantise,
            x_stride=Stride(x.strides[0]),
            inputs=Size(form.shape.inputs),
            spans=form.spans,
            PHASE_UNIT=form.phase_unit,
            SPANS=_SPANS_PER_PROGRAM,
        )

    def _tile_arguments(self, form: WeightForm, tile: ProductTile) -> dict[str, Any]:
        # A card without FP8 widens such weights by moving their bits.
        fp8_format = self._target.fp8 or "bits"
        step_inputs = FP8_BLOCK if form.is_fp8 else tile.k
        return form.arguments() | {
            "warps": tile.warps,
            "stages": tile.stages,
            "FORMAT": form.row_format or fp8_format,
            "RAGGED": form.has_phases or form.shape.inputs % step_inputs != 0,
            "M": tile.m,
            "N": tile.n,
            "K": step_inputs,
        }


def _parts(out: Activations) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A result's values, and its FP8 codes and their scales if it has those."""
    if isinstance(out, Quantised):
        return unquantised(out), out.codes, out.scales
    return out, None, None


def _check_span_counters(form: WeightForm, row_tiles: int) -> None:
    assert not form.gated or row_tiles * ceil_div(form.outputs, FP8_BLOCK) <= SPAN_COUNTERS
