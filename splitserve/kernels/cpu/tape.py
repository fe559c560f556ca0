"""Records a step's kernel calls and torch operations, to repeat them with no Python between.

As with a GPU's graph, they run again on the same memory, so the step must not read its own data.
Tapes share that memory, so a step must also copy its results to tensors that were made before it.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from splitserve.kernels.cpu.library import Call

# These bring a tensor's data into Python, which a replay would not repeat.
_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__index__", "__float__"}


class Tape(TorchFunctionMode):
    """While it records, it also stands in for the C library."""

    def __init__(self, library: Any, buffers: list[Tensor]) -> None:
        """`buffers` are the bytes that tapes share. This one adds any that it lacks."""
        super().__init__()
        self._library = library
        self._buffers = buffers
        self._free_buffers = sorted(buffers, key=len)
        self._calls: list[Callable[[], object]] = []
        # These C calls have come since the last torch operation.
        self._native_calls: list[Call] = []
        # The C calls have only addresses, so the tape keeps every result and argument alive.
        self._results: list[Any] = []

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._join_native_calls()

    def replay(self) -> None:
        for call in self._calls:
            call()

    def __getattr__(self, name: str) -> Callable[..., object]:
        """Gives a C function of the library that also records its calls."""

        def record(*arguments: object) -> object:
            function = getattr(self._library, name)
            self._results.append(arguments)
            self._native_calls.append(Call.of(function, arguments))
            return function(*arguments)

        return record

    def _add(self, operation: Callable[[], object]) -> None:
        self._join_native_calls()
        self._calls.append(operation)

    def _join_native_calls(self) -> None:
        """As one call, they do not each wait for the GIL while the event loop has it."""
        if count := len(self._native_calls):
            self._calls.append(
                partial(self._library.replay, (Call * count)(*self._native_calls), count)
            )
            self._native_calls = []

    def _shared_like(self, tensor: Tensor) -> Tensor:
        """An uninitialised tensor, in the smallest free buffer that is large enough."""
        size = tensor.untyped_storage().nbytes()
        index = bisect_left(self._free_buffers, size, key=len)
        if index < len(self._free_buffers):
            buffer = self._free_buffers.pop(index)
        else:
            buffer = torch.empty(size, dtype=torch.uint8)
            self._buffers.append(buffer)
        return tensor.new_empty(0).set_(buffer.untyped_storage(), 0, tensor.shape, tensor.stride())

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = function.__name__
        assert name not in _READS
        call = partial(function, *arguments, **(keywords or {}))
        result = call()
        if _is_in_place(name):
            self._add(call)
        elif isinstance(result, Tensor) and not _is_view(result, arguments):
            shared = self._shared_like(result)
            # An uninitialised tensor computes nothing, so it needs no repeating.
            if "empty" not in name:
                shared.copy_(result)
                self._add(lambda: shared.copy_(call()))
            result = shared
        elif isinstance(result, tuple | list):
            # An operation that computes several tensors is not supported.
            tensors = [part for part in result if isinstance(part, Tensor)]
            assert all(_is_view(tensor, arguments) for tensor in tensors), name
        self._results.append(result)
        return result


def _is_in_place(name: str) -> bool:
    """torch ends the names of its in-place operations with an underscore."""
    if name.startswith("_"):
        return name in ("__setitem__", "__iadd__")
    return name.endswith("_")


def _is_view(result: Tensor, arguments: Any) -> bool:
    storage = result.untyped_storage()
    return any(isinstance(each, Tensor) and each.untyped_storage() is storage for each in arguments)
