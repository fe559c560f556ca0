"""Devices by size or by name."""

import re
from dataclasses import dataclass

from splitserve.errors import UserError

GIB = 1 << 30

# What the driver offers, rounded down, which is less than the figure in the name.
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
    prefix + ending: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for ending, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}


@dataclass(frozen=True)
class Device:
    """What one rank has to itself."""

    memory: int
    is_gpu: bool
    threads: int = 1
    native_kernels: bool = True  # on a CPU; otherwise plain torch


def parse_memory(text: str) -> int:
    if gib := GPU_GIB.get(text.strip().upper()):
        return gib * GIB
    size = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not size or size[2] not in _UNITS or (not size[2] and float(size[1]) < 1 << 20):
        raise UserError(
            f"--device-memory {text!r} should be a size with its unit, such as 141GiB, or one of "
            f"{', '.join(GPU_GIB)}."
        )
    return int(float(size[1]) * _UNITS[size[2]])


def readable(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if abs(size) >= GIB // 10 else f"{size / 2**20:.1f} MiB"
