"""The expert exchange's Triton kernels against plain torch. They need only one device."""

import torch
from torch.testing import assert_close

from splitserve.kernels.expert_map import NO_SLOT
from splitserve.kernels.formats.fp8_matrix import FP8
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels
from splitserve.kernels.token_rows import Placement, TokenRows, TorchRowKernels
from tests.support.kernels import first_by_default

DEVICE = "cpu" if IS_INTERPRETED else "cuda"
NARROW = torch.float16 if IS_INTERPRETED else torch.bfloat16
GROUPS = 5
TOP_K = 3
SPANS = 3


def random_rows(tokens, width, dtype):
    slots = torch.randint(NO_SLOT, 3, (tokens, TOP_K), dtype=torch.int32)
    slots[1::5] = NO_SLOT
    # An unused choice may name any group, even one that does not exist.
    groups = torch.randint_like(slots, GROUPS).masked_fill(slots == NO_SLOT, 1 << 30)
    scales = torch.rand(tokens, SPANS) if dtype == FP8 else None
    values = torch.randn(tokens, width).to(dtype)
    return TokenRows(values, scales, groups, slots, torch.rand(tokens, TOP_K))


def buffer_like(rows, count):
    """Rows whose fields lie side by side, as they travel. Each slot starts out looking used."""
    value_bytes = rows.values.shape[1] * rows.values.itemsize
    packed = torch.ones(count, value_bytes // 16 * 16 + 80, dtype=torch.uint8)
    packed = packed.to(rows.values.device)
    words = packed.view(torch.int32)[:, -12:]
    scales, groups, slots, weights = words.split([SPANS, TOP_K, TOP_K, TOP_K], 1)
    return TokenRows(
        packed[:, :value_bytes].view(rows.values.dtype),
        None if rows.scales is None else scales.view(torch.float32),
        groups,
        slots,
        weights.view(torch.float32),
    )


def round_trip(kernels, rows, serves, capacity, returned, out):
    """Returns everything that the four operations define, on the host."""
    overflowed = rows.slots.new_zeros(1)
    positions, counts = kernels.place(rows, serves, capacity, overflowed)
    starts = capacity * torch.arange(len(serves)).to(counts)
    placement = Placement(positions, counts, starts, padded_rows=capacity)
    sent = buffer_like(rows, len(returned))
    kernels.pack(rows, serves, placement, sent)
    results = torch.ones_like(returned)
    taken = kernels.unpack(sent, results)
    assert all(field.is_contiguous() for field in taken if field is not None)

    added = out.clone()
    kernels.sum(added, returned, placement, adds=True)
    stored = torch.full_like(out, torch.nan)
    kernels.sum(stored, returned, placement, adds=False)

    is_choice = taken.slots != NO_SLOT
    is_row = is_choice.any(1)
    defined = {
        "overflowed": overflowed,
        "positions": positions,
        "counts": counts,
        "slots": taken.slots,
        "groups": taken.groups[is_choice],
        "weights": taken.weights[is_choice],
        "values": taken.values.view(torch.uint8)[is_row],
        "scales": is_row if taken.scales is None else taken.scales[is_row],
        "results": results[is_row],
        "added": added,
        "stored": stored,
    }
    return {name: tensor.cpu() for name, tensor in defined.items()}


@first_by_default(
    ("tokens", "peers", "capacity", "width", "dtype", "overflows"),
    [
        (9, 3, 4, 37, FP8, True),
        (5, 3, 7, 2100, NARROW, False),
        (0, 2, 2, 16, torch.float32, False),
        (3, 35, 3, 16, FP8, False),
        (260, 1, 9, 4, torch.float32, True),
    ],
)
def test_rows_are_placed_packed_unpacked_and_summed(
    tokens, peers, capacity, width, dtype, overflows
):
    rows = random_rows(tokens, width, dtype)
    serves = torch.rand(peers, GROUPS) < 0.4
    serves[0] = True
    result_type = NARROW if dtype == FP8 else dtype
    returned = torch.randn(peers * capacity, width).to(result_type)
    out = torch.randn(tokens, width).to(result_type)

    expected = round_trip(TorchRowKernels(), rows, serves, capacity, returned, out)
    assert expected["overflowed"] == overflows
    actual = round_trip(
        local_kernels(result_type).token_rows,
        rows.map(lambda field: field.to(DEVICE)),
        serves.to(DEVICE),
        capacity,
        returned.to(DEVICE),
        out.to(DEVICE),
    )
    assert_close(actual, expected)
