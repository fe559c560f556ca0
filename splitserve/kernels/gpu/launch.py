"""Turns calls into variants, and runs or lists them.

Triton's own launcher compiles again for counts that are 1 or a multiple of 16, which is how
kernels come to compile while serving. Here a variant depends only on the model and the tile.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

Grid = tuple[int, ...]
Run = Callable[[Grid, list[Any]], None]

_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.int32: "i32",
    torch.int64: "i64",
}


_INTERPRETING = threading.Lock()  # the interpreter keeps its state in globals


class Size(int):
    """A width that the model fixes. The compiler may know whether 16 divides it."""


class Offset(int):
    """A 64-bit number about which nothing is known."""


class Stride(int):
    """A 64-bit stride that the model fixes. The compiler may know whether 16 divides it."""


class Variant(NamedTuple):
    kernel: Any
    types: tuple[str | None, ...]  # of the run-time arguments; a final + means a multiple of 16
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int

    @property
    def name(self) -> str:
        pointed = dict.fromkeys(kind.strip("*+") for kind in self.types if kind and kind[0] == "*")
        floats = "/".join(kind for kind in pointed if kind[0] != "i")
        tile = "x".join(str(size) for name, size in self.constants if name in ("M", "N", "K"))
        gated = "gated" if dict(self.constants).get("GATED") else ""
        return " ".join(filter(None, [self.kernel.__name__, floats, tile, gated]))


def _type_of(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, Tensor):
        return f"*{_TYPES[value.dtype]}{'+' * _is_aligned(value)}"
    if isinstance(value, Size | Stride):
        return ("i32" if isinstance(value, Size) else "i64") + "+" * (value % 16 == 0)
    return "i64" if isinstance(value, Offset) else "i32" if isinstance(value, int) else "fp32"


def _is_aligned(tensor: Tensor) -> bool:
    """Only if every row is, so that the answer is the same for any slice of the rows."""
    if tensor.ndim < 2 or tensor.dtype in (torch.int32, torch.int64):
        return False
    offsets = tensor.storage_offset(), *tensor.stride()[:-1]
    return all(offset * tensor.itemsize % 16 == 0 for offset in offsets)


class KernelLauncher:
    """`prepare` makes a variant runnable. Without it, calls are only listed."""

    def __init__(self, prepare: Callable[[Variant], Run] | None = None) -> None:
        self.variants: dict[Variant, Run] = {}
        self.is_sealed = False
        self.late_compiles = 0
        self._prepare = prepare or (lambda variant: lambda grid, arguments: None)

    def add(self, variants: Iterable[Variant]) -> None:
        for variant in variants:
            if variant not in self.variants:
                if self.is_sealed:
                    self.late_compiles += 1
                    log.warning("The kernel %s was not listed, and is compiled late.", variant.name)
                self.variants[variant] = self._prepare(variant)

    def __call__(
        self,
        kernel: Any,
        grid: Grid,
        *arguments: Any,
        warps: int = 4,
        stages: int = 1,
        **constants: Any,
    ) -> None:
        if not all(grid):
            return
        types = tuple(map(_type_of, arguments))
        variant = Variant(kernel, types, tuple(constants.items()), warps, stages)
        if variant not in self.variants:
            self.add([variant])
        plain = [int(value) if isinstance(value, int) else value for value in arguments]
        self.variants[variant]((*grid, 1, 1)[:3], plain)


def interpret(variant: Variant) -> Run:
    """Runs on the CPU. TRITON_INTERPRET must have been set before Triton was imported."""

    def run(grid: Grid, arguments: list[Any]) -> None:
        with _INTERPRETING, np.errstate(all="ignore"):  # masked lanes may hold anything
            variant.kernel[grid](*arguments, **dict(variant.constants))

    return run
