"""Recorded steps and borrowed cores, for the native CPU kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.cpu.tape import Tape
from splitserve.kernels.runtime import Runtime, Work


class CpuRuntime(Runtime):
    def __init__(self, library: Any, threads: int, lending: CoreLending | None) -> None:
        super().__init__(torch.device("cpu"))
        # The kernels call C through this, which is a tape while a step is being captured.
        self.library = library
        self._lending = lending
        library.set_threads(threads)
        if lending:
            lending.attach(library)

    def capture(self, work: Work) -> Work:
        library = self.library
        tape = Tape(library)
        with tape:
            self.library = tape
            work()
        self.library = library
        return tape.replay

    def running_step(self) -> AbstractContextManager[object]:
        return self._lending.running_step() if self._lending else nullcontext()
