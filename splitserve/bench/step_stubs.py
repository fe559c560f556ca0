"""Stand-ins for a GPU and for the other ranks, which note what a step asks of them."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from splitserve.executor.rehearsal import AbsentCollectives
from splitserve.kernels.gpu.launch import Grid, Run, Variant
from splitserve.layout import RankCoords

META = torch.device("meta")


class TritonLaunch(NamedTuple):
    kernel: Any
    programs: int
    arguments: list[Any]


class TorchCall(NamedTuple):
    operator: Any
    result: Any

    @property
    def is_launch(self) -> bool:
        """Allocating memory starts no kernel."""
        return "empty" not in self.operator.name()


@dataclass
class Trace:
    triton: list[TritonLaunch] = field(default_factory=list)
    # Views are left out, because they only describe memory.
    torch: list[TorchCall] = field(default_factory=list)
    collectives: int = 0
    # These are the bytes that each all-to-all sent.
    exchanged: list[int] = field(default_factory=list)


class Tracer(TorchDispatchMode):
    """The stub driver. Outside `tracing`, it drops every launch."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace: Trace | None = None

    def prepare(self, variant: Variant) -> Run:
        def run(grid: Grid, arguments: Sequence[Any]) -> None:
            if self.trace:
                launch = TritonLaunch(variant.kernel, math.prod(grid), list(arguments))
                self.trace.triton.append(launch)

        return run

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        self.trace = Trace()
        try:
            # In inference mode, torch would show composite operators and not their parts.
            with torch.no_grad(), self:
                yield self.trace
        finally:
            self.trace = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.trace and not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.trace.torch.append(TorchCall(func, result))
        return result


class StubCollectives(AbsentCollectives):
    """Notes each collective in the trace."""

    def __init__(self, coords: RankCoords, tracer: Tracer) -> None:
        super().__init__(coords)
        self._tracer = tracer

    def sum(self, x: Tensor) -> Tensor:
        self._note_tensor_parallel()
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        self._note_tensor_parallel()
        return super().gather_columns(x, total)

    def all_to_all(
        self,
        received: Tensor,
        sent: Tensor,
        received_rows: list[int] | None = None,
        sent_rows: list[int] | None = None,
    ) -> Tensor:
        trace = self._tracer.trace
        if trace:
            trace.collectives += 1
            trace.exchanged.append(sent.nbytes)
        return received

    def _note_tensor_parallel(self) -> None:
        if self._tracer.trace and self.coords.layout.tp > 1:
            self._tracer.trace.collectives += 1


@contextmanager
def replaying(calls: list[TorchCall]) -> Iterator[None]:
    """Makes torch answer a repeated step with the results that it gave the first time.

    torch works out the shape of a result with no data in Python, which takes many times longer than
    launching a GPU's kernel does. That time would hide the step's own.
    """
    results = defaultdict(list)
    for call in calls:
        results[call.operator].append(call.result)
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):
            for operator, in_order in results.items():
                kernel = _answering(cycle(in_order))
                library.impl(operator, kernel, "Meta", allow_override=True)
        yield
    finally:
        library._destroy()


def _answering(results: Iterator[Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: next(results)
