"""Reads the parts of a checkpoint's tensors that a rank needs."""

import mmap

import torch
from torch import Tensor

from splitserve.checkpoint.folder import Checkpoint
from splitserve.checkpoint.safetensors_header import open_file_of
from splitserve.kernels.formats.base import WeightFormat
from splitserve.models.weight_reader import WeightReader

# The keys are safetensors' names. Packed values and bare exponents are read as bytes.
TORCH_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "I8": torch.uint8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class CheckpointReader(WeightReader):
    """Each tensor has a mapping of its own, so its pages leave this process when it is dropped."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = checkpoint.tensors
        self._formats = checkpoint.formats

    def _format(self, name: str) -> WeightFormat:
        return self._formats.get(name) or super()._format(name)

    def _tensor(self, name: str) -> Tensor:
        stored = self._stored[name]
        # A mapping must begin at a page boundary, so it includes some bytes before the tensor.
        leading_bytes = stored.start % mmap.ALLOCATIONGRANULARITY
        with open_file_of(stored) as file:
            pages = mmap.mmap(
                file.fileno(),
                leading_bytes + stored.size,
                access=mmap.ACCESS_COPY,
                offset=stored.start - leading_bytes,
            )
        values = torch.frombuffer(pages, dtype=TORCH_TYPES[stored.dtype], offset=leading_bytes)
        return values.view(stored.shape)
