"""Arithmetic on sizes, and their names in messages."""

GIB = 1 << 30


def ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


def readable(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if abs(size) >= GIB // 10 else f"{size / 2**20:.1f} MiB"
