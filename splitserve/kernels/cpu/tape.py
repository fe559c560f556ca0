"""Records a step's kernel calls and torch operations, to repeat them with no Python between.

As with a GPU's graph, they run again on the same memory, so the step must not read its own data.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__index__", "__float__"}


class Tape(TorchFunctionMode):
    """While it records, it also stands in for the C library."""

    def __init__(self, library: Any) -> None:
        super().__init__()
        self._library = library
        self._calls: list[Callable[[], object]] = []
        self._tensors: list[Any] = []  # the calls have only their addresses

    def replay(self) -> None:
        for call in self._calls:
            call()

    def __getattr__(self, name: str) -> Callable[..., object]:
        def record(*arguments: object) -> object:
            self._calls.append(partial(getattr(self._library, name), *arguments))
            return self._calls[-1]()

        return record

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, call = function.__name__, partial(function, *arguments, **keywords or {})
        assert name not in _READS
        result = call()
        self._tensors.append(result)
        if name in ("__setitem__", "__iadd__") or (name.endswith("_") and name[0] != "_"):
            self._calls.append(call)
        elif isinstance(result, Tensor) and "empty" not in name and not _is_view(result, arguments):
            self._calls.append(lambda: result.copy_(call()))
        else:
            several = result if isinstance(result, tuple | list) else ()
            assert all(_is_view(x, arguments) for x in several if isinstance(x, Tensor)), name
        return result


def _is_view(result: Tensor, arguments: Any) -> bool:
    own = result.untyped_storage()
    return any(isinstance(x, Tensor) and x.untyped_storage() is own for x in arguments)
