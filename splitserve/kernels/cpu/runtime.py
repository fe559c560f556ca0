"""Recorded steps, shared weights and borrowed cores, for the native CPU kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.cpu.tape import Tape
from splitserve.kernels.cpu.weight_store import WeightStore
from splitserve.kernels.runtime import Runtime, SharedWeights, Work


class CpuRuntime(Runtime):
    def __init__(
        self, library: Any, threads: int, lending: CoreLending | None, weights: WeightStore
    ) -> None:
        super().__init__(torch.device("cpu"))
        # The kernels call C through this, which is a tape while a step is being captured.
        self.library = library
        self.shares_cores = lending is not None
        self._lending = lending
        self._weights = weights
        self.tape_buffers: list[torch.Tensor] = []
        library.set_threads(threads)
        if lending:
            lending.attach(library)

    def capture(self, work: Work) -> Work:
        library = self.library
        tape = Tape(library, self.tape_buffers)
        with tape:
            self.library = tape
            work()
        self.library = library
        return tape.replay

    def loading_weights(self, shared: SharedWeights | None) -> AbstractContextManager[object]:
        return self._weights.sharing(shared) if shared else nullcontext()

    def running_step(self) -> AbstractContextManager[object]:
        return self._lending.running_step() if self._lending else nullcontext()
