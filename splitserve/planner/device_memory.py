"""A device's memory, given as a size or as the name of a GPU."""

import re

from splitserve.errors import UserError
from splitserve.kernels.sizes import GIB

# This is what the driver offers, rounded down, which is less than the figure in a card's name.
GPU_GIB = {
    "A100-40GB": 40,
    "A100": 80,
    "A800": 80,
    "L40S": 44,
    "H100": 79,
    "H800": 79,
    "H20": 95,
    "H200": 140,
    "B200": 179,
    "MI300X": 191,
    "MI325X": 255,
}

_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
# A smaller number with no unit was surely not meant as bytes.
_LEAST_BARE_BYTES = 1 << 20


def parse_memory(text: str) -> int:
    name = text.strip().upper()
    if name in GPU_GIB:
        return GPU_GIB[name] * GIB
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if match:
        number = float(match[1])
        unit = match[2]
        if unit in _UNITS and (unit or number >= _LEAST_BARE_BYTES):
            return int(number * _UNITS[unit])
    raise UserError(
        f"--device-memory {text!r} should be a size with its unit, such as 141GiB, or one of "
        f"{', '.join(GPU_GIB)}."
    )
