"""The flags that a plan depends on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from splitserve.model.cache_spec import CacheDType, DType

if TYPE_CHECKING:  # every command imports this module, and most need no pydantic
    from splitserve.model.config import ModelConfig

DTypeChoice = Literal["auto", "bfloat16", "float32"]
CacheDTypeChoice = Literal["auto", "bfloat16", "float32", "fp8"]


@dataclass(frozen=True)
class Options:
    dtype: DTypeChoice = "auto"
    kv_cache_dtype: CacheDTypeChoice = "auto"
    kv_cache_tokens: int | None = None
    block_size: int = 16
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 1024
    redundant_experts: int = 0
    gpu_memory_utilization: float = 0.9

    @property
    def step_streams(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    def weight_dtype(self, config: "ModelConfig") -> DType:
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if config.dtype == "bfloat16" else "float32"

    def cache_dtype(self, config: "ModelConfig") -> CacheDType:
        return self.weight_dtype(config) if self.kv_cache_dtype == "auto" else self.kv_cache_dtype
