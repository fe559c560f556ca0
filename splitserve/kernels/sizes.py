"""Arithmetic on sizes, and their names in messages."""

import re

GIB = 1 << 30

_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
# A smaller number with no unit was surely not meant as bytes.
_LEAST_BARE_BYTES = 1 << 20


def parse_bytes(text: str) -> int | None:
    """Reads a size as people type it, such as 80GiB or 1.5 TB. It is None if it is no size."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match:
        return None
    number = float(match[1])
    unit = match[2]
    if unit not in _UNITS or (not unit and number < _LEAST_BARE_BYTES):
        return None
    return int(number * _UNITS[unit])


def ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


def readable(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if abs(size) >= GIB // 10 else f"{size / 2**20:.1f} MiB"
