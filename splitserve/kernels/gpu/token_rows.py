"""Launches the kernels that move tokens into and out of the expert exchange's buffers."""

from functools import cache

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.gpu.launch import (
    CallSite,
    KernelLauncher,
    Size,
    Stride,
    TensorForm,
    form_of,
)
from splitserve.kernels.gpu.source import token_rows
from splitserve.kernels.sizes import ceil_div
from splitserve.kernels.token_rows import Placement, TokenRows

# One program takes this many tokens, peers, bytes or numbers at a time.
_TOKENS = 256
_PEERS = 32
_BYTES = 4096
_NUMBERS = 2048


class TritonRowKernels:
    """Each operation is one launch. No variant depends on the number of tokens or of peers."""

    def __init__(self, launch: KernelLauncher) -> None:
        self._launch = launch
        self._place_site = cache(self._bind_place)
        self._pack_site = cache(self._bind_pack)
        self._unpack_site = cache(self._bind_unpack)
        self._sum_site = cache(self._bind_sum)

    def place(
        self, rows: TokenRows, serves: Tensor, capacity: int, overflowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, top_k = rows.slots.shape
        peers, group_count = serves.shape
        positions = rows.slots.new_empty(tokens, peers)
        counts = rows.slots.new_empty(peers)
        self._place_site(top_k)(
            (peers, 1, 1),
            rows.groups,
            rows.slots,
            serves,
            positions,
            counts,
            overflowed,
            tokens,
            capacity,
            group_count,
            rows.slots.stride(0),
        )
        return positions, counts

    def pack(self, rows: TokenRows, serves: Tensor, placement: Placement, out: TokenRows) -> None:
        rows = _untyped(rows)
        out = _untyped(out)
        tokens, width = rows.values.shape
        site = self._pack_site(form_of(rows.values), form_of(out.values), *_widths(rows))
        site(
            (max(tokens, placement.padded_rows), ceil_div(width, _BYTES), 1),
            *rows,
            *out,
            serves,
            placement.positions,
            placement.counts,
            placement.starts,
            tokens,
            placement.padded_rows,
            *serves.shape,
            0 if rows.scales is None else rows.scales.stride(0),
            rows.slots.stride(0),
        )

    def unpack(self, rows: TokenRows, results: Tensor) -> TokenRows:
        out = rows.map(lambda field: field.new_empty(field.shape))
        rows = _untyped(rows)
        results = results.view(torch.uint8)
        count, result_width = results.shape
        site = self._unpack_site(form_of(rows.values), form_of(results), *_widths(rows))
        site((count, ceil_div(result_width, _BYTES), 1), *rows, *_untyped(out), results)
        return out

    def sum(self, out: Tensor, returned: Tensor, placement: Placement, adds: bool) -> None:
        tokens, width = out.shape
        self._sum_site(form_of(out), width)(
            (tokens, ceil_div(width, _NUMBERS), 1),
            out,
            returned,
            placement.positions,
            placement.starts,
            len(placement.starts),
            int(adds),
        )

    def _bind_place(self, top_k: int) -> CallSite:
        return self._launch.bind(
            token_rows.place_rows, TOP_K=top_k, TOP_K2=next_power_of_2(top_k), STEP=_TOKENS
        )

    def _bind_pack(
        self, values: TensorForm, out: TensorForm, width: int, spans: int, top_k: int
    ) -> CallSite:
        return self._launch.bind(
            token_rows.pack_rows,
            value_stride=Stride(values.strides[0]),
            out_stride=Stride(out.strides[0]),
            PEERS=_PEERS,
            **_row_arguments(width, spans, top_k),
        )

    def _bind_unpack(
        self, values: TensorForm, results: TensorForm, width: int, spans: int, top_k: int
    ) -> CallSite:
        return self._launch.bind(
            token_rows.unpack_rows,
            stride=Stride(values.strides[0]),
            result_width=Size(results.strides[0]),
            **_row_arguments(width, spans, top_k),
        )

    def _bind_sum(self, out: TensorForm, width: int) -> CallSite:
        return self._launch.bind(
            token_rows.sum_rows, out_stride=Stride(out.strides[0]), width=Size(width), N=_NUMBERS
        )


def _untyped(rows: TokenRows) -> TokenRows:
    """As bytes and words, rows from the model and rows that are forwarded share a variant."""
    return TokenRows(
        rows.values.view(torch.uint8),
        None if rows.scales is None else rows.scales.view(torch.int32),
        rows.groups,
        rows.slots,
        rows.weights.view(torch.int32),
    )


def _widths(rows: TokenRows) -> tuple[int, int, int]:
    spans = 0 if rows.scales is None else rows.scales.shape[1]
    return rows.values.shape[1], spans, rows.slots.shape[1]


def _row_arguments(width: int, spans: int, top_k: int) -> dict[str, int]:
    return {
        "width": Size(width),
        "spans": spans,
        "TOP_K": top_k,
        "TOP_K2": next_power_of_2(top_k),
        "SPANS2": next_power_of_2(max(1, spans)),
        "N": _BYTES,
    }
