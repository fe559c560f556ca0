"""The memory that the Triton kernels take on a GPU, and the steps that they capture."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from splitserve.config import SMALL_STEP_TOKENS, DType, EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.backend import Backend, GraphNeeds, MlaShape, RankSetup
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.gpu.devices import Gpu
from splitserve.kernels.gpu.shares import shares_of
from splitserve.kernels.gpu.sizes import EXPANDED_KEYS, INDEX_SCORES
from splitserve.kernels.gpu.targets import TARGETS
from splitserve.kernels.gpu.tiling import scratch_bytes
from splitserve.kernels.reference.backend import ReferenceBackend
from splitserve.kernels.sizes import readable
from splitserve.layout import Layout

if TYPE_CHECKING:
    from splitserve.kernels.interface import Kernels

_FLOAT_BYTES = 4
# This is an allowance for the driver's copy of each graph. It has not been measured.
_DRIVER_GRAPH_BYTES = 16 << 20
# Beside the most decoding rows, the largest graph has this many for the tokens of short prompts.
_PROMPT_ROWS = 32
# An eager step takes the same host time at any size, so a step must be long to keep a GPU busy.
_STEP_TOKENS = {"prefill": 8192, "decode": 3072}
# A rank's exchange buffers have room for a whole step of every replica, up to this many tokens.
_MOST_EXCHANGED_TOKENS = 128 * SMALL_STEP_TOKENS


@dataclass(frozen=True)
class TritonBackend(Backend):
    samples_on_device = True
    # This is an allowance for NCCL's own buffers. It has not been measured.
    communicator_bytes = 512 << 20
    kept_scratch_bytes = max(map(scratch_bytes, TARGETS.values()))

    # A backend that is only planned for has no GPU.
    gpu: Gpu | None = None

    @property
    def name(self) -> str:
        return f"triton {self.gpu.target}" if self.gpu else "triton"

    def open(self, dtype: DType, setup: RankSetup | None = None) -> "Kernels[Any]":
        assert self.gpu and setup
        return _open_triton(self.gpu, setup)

    @property
    def gpu_index(self) -> int | None:
        return self.gpu.index if self.gpu else None

    def with_defaults(self, config: EngineConfig, layout: Layout) -> EngineConfig:
        # GPUs are slow in float32, so they use it only when asked.
        if config.dtype == "auto":
            config = replace(config, dtype="bfloat16")
        if config.max_num_batched_tokens is None:
            exchangeable = max(SMALL_STEP_TOKENS, _MOST_EXCHANGED_TOKENS // layout.dp)
            step_tokens = min(_STEP_TOKENS[config.role], exchangeable)
            config = replace(config, max_num_batched_tokens=step_tokens)
        return config

    def usable_bytes(self, config: EngineConfig) -> int:
        return int(self.memory * config.gpu_memory_utilization)

    def describe_usable_bytes(self, config: EngineConfig) -> str:
        return (
            f"it may use {readable(self.usable_bytes(config))} ({readable(self.memory)} x "
            f"--gpu-memory-utilization {config.gpu_memory_utilization})"
        )

    def default_cache_blocks(self, room: int, ever_needed: int) -> int:
        return room

    def matrix_bytes(self, weight_format: WeightFormat, rows: int, inputs: int) -> int:
        return weight_format.compact_bytes(rows, inputs)

    def mla_scratch(self, shape: MlaShape, tokens: int, element_bytes: int) -> int:
        key_width = 2 * shape.latent + shape.heads * (shape.qk_head_dim + shape.v_head_dim)
        expanded_keys = EXPANDED_KEYS * key_width * element_bytes
        running_softmax = _FLOAT_BYTES * tokens * shape.heads * (shape.v_head_dim + 1)
        return expanded_keys + running_softmax + self.split_scratch(shape.heads, shape.latent)

    def split_scratch(self, heads: int, latent: int) -> int:
        """A plan does not know the card, so this is the most that any takes."""
        rows = max(
            shares_of(target, heads, is_fp8).split_rows
            for target in TARGETS.values()
            for is_fp8 in (False, True)
        )
        return _FLOAT_BYTES * rows * (latent + 1)

    def selection_scratch(self) -> int:
        """One batch of scores is still held while the next is made."""
        return 2 * _FLOAT_BYTES * INDEX_SCORES

    def graph_sizes(self, config: EngineConfig, ranks: int) -> list[int]:
        return _padded_sizes(config)

    def graph_bytes(self, sizes: list[int], needs: GraphNeeds) -> int:
        """The graphs share one pool, which holds the largest one's step."""
        largest = sizes[-1]
        static = largest * needs.static_row_bytes
        graphs = len(sizes) * needs.graphs_per_size
        return needs.step_bytes(largest) + static + graphs * _DRIVER_GRAPH_BYTES

    def pads_graphs(self, config: EngineConfig) -> bool:
        return config.captures_graphs


@dataclass(frozen=True)
class InterpretedTritonBackend(ReferenceBackend):
    """The GPU path under Triton's interpreter, for tests. Its memory is planned as torch's."""

    samples_on_device = True

    @property
    def name(self) -> str:
        return "triton interpreted"

    def open(self, dtype: DType, setup: RankSetup | None = None) -> "Kernels[Any]":
        assert setup
        if dtype != "float32":
            raise UserError("Triton's interpreter is wrong in bfloat16: add --dtype float32.")
        return _open_triton(None, setup)

    def graph_sizes(self, config: EngineConfig, ranks: int) -> list[int]:
        return _padded_sizes(config)

    def pads_graphs(self, config: EngineConfig) -> bool:
        return config.captures_graphs


def _padded_sizes(config: EngineConfig) -> list[int]:
    """A step is padded to the next of these sizes, which is at most half as large again."""
    if not config.captures_graphs:
        return []
    most = config.max_decode_rows
    largest = min(most + _PROMPT_ROWS, config.step_tokens)
    sizes = {base << power for base in (2, 3) for power in range(largest.bit_length())}
    return sorted({1, most, largest, *(size for size in sizes if size < largest)})


def _open_triton(gpu: Gpu | None, setup: RankSetup) -> "Kernels[Any]":
    # Triton reads this variable when it is imported.
    os.environ["TRITON_INTERPRET"] = "0" if gpu else "1"
    try:
        from splitserve.kernels.gpu.loading import load_kernels
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. GPU builds of torch bring it; or use --devices cpu.") from None
    return load_kernels(gpu, setup)
