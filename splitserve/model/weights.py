"""Reads a checkpoint's tensors into torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from safetensors import safe_open
from torch import Tensor

from splitserve.model.checkpoint import Checkpoint

Progress = Callable[[float], None]  # given the finished fraction


class WeightReader(ABC):
    """Tensors may be views of mapped files: whoever keeps one must copy it."""

    @abstractmethod
    def __call__(self, name: str) -> Tensor: ...

    def vector(self, name: str) -> Tensor:
        return self(name).float().clone()


class CheckpointReader(WeightReader):
    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self._stored = checkpoint.tensors
        self._files = {
            path: safe_open(path, "pt") for path in {t.file for t in self._stored.values()}
        }
        self._progress = progress
        self._total = checkpoint.size
        self._done = 0

    def __call__(self, name: str) -> Tensor:
        stored = self._stored[name]
        self._done += stored.size
        self._progress(min(1.0, self._done / self._total))
        tensor: Tensor = self._files[stored.file].get_tensor(name)
        return tensor
