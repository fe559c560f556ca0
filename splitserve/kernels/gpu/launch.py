"""Turns calls into variants, and runs or lists them.

Triton's own launcher compiles again for counts that are 1 or a multiple of 16, which is how
kernels come to compile while serving. Here a variant depends only on the model and the tile.

Finding a call's variant takes several times as long as launching it. So each operation of a decode
step binds a `CallSite` once for each form of its tensors, and then only passes what changes.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

Grid = tuple[int, ...]
Run = Callable[[Grid, Sequence[Any]], None]

_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.int32: "i32",
    torch.int64: "i64",
}

# These types hold indices and counts. The others hold the numbers that a kernel computes on.
_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)
_TILE_SIDES = ("M", "N", "K")

# The interpreter keeps its state in globals, so only one thread may be in it.
_INTERPRETER_LOCK = threading.Lock()


class Size(int):
    """A width that the model fixes. The compiler may know whether 16 divides it."""


class Offset(int):
    """A 64-bit number about which nothing is known."""


class Stride(int):
    """A 64-bit stride that the model fixes. The compiler may know whether 16 divides it."""


class ArgumentType(NamedTuple):
    # This is Triton's name for the type, such as "i32", or "*bf16" for a pointer.
    name: str
    # The compiler may assume that 16 divides the number or address, which allows wide loads.
    is_multiple_of_16: bool = False


_INT32 = ArgumentType("i32")
_INT64 = ArgumentType("i64")
_FLOAT32 = ArgumentType("fp32")
_ALIGNED_INT32 = ArgumentType("i32", is_multiple_of_16=True)
_ALIGNED_INT64 = ArgumentType("i64", is_multiple_of_16=True)
_POINTERS = {
    (dtype, is_aligned): ArgumentType(f"*{name}", is_aligned)
    for dtype, name in _ELEMENT_TYPES.items()
    for is_aligned in (False, True)
}
_DATA_POINTERS = {f"*{name}" for dtype, name in _ELEMENT_TYPES.items() if dtype not in _INDEX_TYPES}


class Variant(NamedTuple):
    """One compiled form of a kernel."""

    kernel: Any
    # These are the types of the run-time arguments. One that is passed as None has no type.
    types: tuple[ArgumentType | None, ...]
    # These are the names and values of the compile-time arguments, in the kernel's order.
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int

    @property
    def name(self) -> str:
        """A short description, such as "matmul bf16 16x32x128 gated". It need not be unique."""
        pointers = [each.name for each in self.types if each and each.name in _DATA_POINTERS]
        data_types = "/".join(pointer.removeprefix("*") for pointer in dict.fromkeys(pointers))
        tile = "x".join(str(size) for name, size in self.constants if name in _TILE_SIDES)
        gated = "gated" if dict(self.constants).get("GATED") else ""
        return " ".join(part for part in [self.kernel.__name__, data_types, tile, gated] if part)


class TensorForm(NamedTuple):
    """All that a variant and its strides may take from a tensor that a caller passed in."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int


def form_of(tensor: Tensor) -> TensorForm:
    # This skips the constructor's Python, which would double the cost.
    fields = (tensor.dtype, tensor.stride(), tensor.storage_offset() % 16)
    return tuple.__new__(TensorForm, fields)


def _type_of(value: Any) -> ArgumentType | None:
    if value is None:
        return None
    if isinstance(value, Tensor):
        return _POINTERS[value.dtype, _is_aligned(value)]
    if isinstance(value, Stride):
        return _ALIGNED_INT64 if value % 16 == 0 else _INT64
    if isinstance(value, Size):
        return _ALIGNED_INT32 if value % 16 == 0 else _INT32
    if isinstance(value, Offset):
        return _INT64
    return _INT32 if isinstance(value, int) else _FLOAT32


def _is_aligned(tensor: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes, as it then does in any slice of rows."""
    if tensor.ndim < 2 or tensor.dtype in _INDEX_TYPES:
        return False
    offsets = (tensor.storage_offset(), *tensor.stride()[:-1])
    return all(offset * tensor.itemsize % 16 == 0 for offset in offsets)


@cache
def _parameters(kernel: Any) -> tuple[list[str], list[str]]:
    """The names of a kernel's run-time arguments, and of its constants, which are in upper case."""
    run_time = [name for name in kernel.arg_names if not name.isupper()]
    constants = [name for name in kernel.arg_names if name.isupper()]
    assert run_time + constants == list(kernel.arg_names)
    return run_time, constants


def _only_list(variant: Variant) -> Run:
    return lambda grid, arguments: None


class KernelLauncher:
    """Runs kernels, and keeps each variant that it has met."""

    def __init__(self, prepare: Callable[[Variant], Run] = _only_list) -> None:
        """`prepare` makes a variant runnable. By default, calls are only listed."""
        self.variants: dict[Variant, Run] = {}
        # Once the launcher is sealed, a new variant counts as a late compile.
        self.is_sealed = False
        self.late_compiles = 0
        self._prepare = prepare

    def add(self, variants: Iterable[Variant], threads: Executor | None = None) -> None:
        """Prepares the variants that are new. With `threads`, it does several at a time."""
        new = [variant for variant in variants if variant not in self.variants]
        if self.is_sealed:
            self.late_compiles += len(new)
            for variant in new:
                log.warning("The kernel %s was not listed, and is compiled late.", variant.name)
        runs = threads.map(self._prepare, new) if threads else map(self._prepare, new)
        self.variants.update(zip(new, runs, strict=True))

    def bind(self, kernel: Any, /, warps: int = 4, stages: int = 1, **fixed: Any) -> "CallSite":
        """`fixed` names the kernel's last arguments, which are the same in every call."""
        return CallSite(self, kernel, warps, stages, fixed)

    def __call__(
        self, kernel: Any, /, grid: Grid, warps: int = 4, stages: int = 1, **arguments: Any
    ) -> None:
        """Launches a kernel, all of whose arguments are given by name. An empty grid is skipped."""
        self.bind(kernel, warps, stages, **arguments)((*grid, 1, 1)[:3])

    def runner(self, variant: Variant) -> Run:
        if variant not in self.variants:
            self.add([variant])
        return self.variants[variant]


class CallSite:
    """Its first call finds the variant. Later calls must pass tensors of the same forms."""

    def __init__(
        self, launcher: KernelLauncher, kernel: Any, warps: int, stages: int, fixed: dict[str, Any]
    ) -> None:
        run_time_names, constant_names = _parameters(kernel)
        changing_count = len(run_time_names) + len(constant_names) - len(fixed)
        values = [fixed[name] for name in run_time_names[changing_count:]]
        constants = tuple([(name, fixed[name]) for name in constant_names])
        self._launcher = launcher
        # This lacks the types of the arguments that change.
        self._variant = Variant(kernel, tuple(map(_type_of, values)), constants, warps, stages)
        # Triton takes plain integers in place of Size, Offset or Stride.
        self._fixed = tuple([int(value) if isinstance(value, int) else value for value in values])
        self._run: Run | None = None

    def __call__(self, grid: Grid, *changing: Any) -> None:
        """`grid` has three sides, and `changing` are the kernel's first arguments."""
        if 0 in grid:
            return
        if self._run is None:
            types = (*map(_type_of, changing), *self._variant.types)
            assert len(types) == len(_parameters(self._variant.kernel)[0])
            self._run = self._launcher.runner(self._variant._replace(types=types))
        self._run(grid, changing + self._fixed)


def interpret(variant: Variant) -> Run:
    """Runs a variant on the CPU. TRITON_INTERPRET must have been set before Triton was imported."""

    def run(grid: Grid, arguments: Sequence[Any]) -> None:
        # Masked lanes may hold anything, so NumPy must not warn about them.
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):
            variant.kernel[grid](*arguments, **dict(variant.constants))

    return run
