"""The flags that a plan depends on."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from splitserve.errors import UserError
from splitserve.kvcache.spec import CacheDType, DType

if TYPE_CHECKING:  # every command imports this module, and most need no pydantic
    from splitserve.models.config import ModelConfig

DTypeChoice = Literal["auto", "bfloat16", "float32"]
CacheDTypeChoice = Literal["auto", "bfloat16", "float32", "fp8"]
DraftChoice = Literal["auto", "mtp", "lookup"]

_REPLAYED_ROWS = 4


@dataclass(frozen=True)
class EngineConfig:
    dtype: DTypeChoice = "auto"
    kv_cache_dtype: CacheDTypeChoice = "auto"
    kv_cache_tokens: int | None = None
    block_size: int = 16
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 1024
    redundant_experts: int = 0
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    speculative_tokens: int = 0
    speculative_method: DraftChoice = "auto"

    @property
    def step_streams(self) -> int:
        """The most rows in a step of streams. A draft has a row of its own."""
        return min(self.max_num_seqs * (1 + self.speculative_tokens), self.max_num_batched_tokens)

    @property
    def graph_sizes(self) -> list[int]:
        """Steps of streams are padded to the next of these, at most half as large again."""
        most = self.step_streams
        sizes = {base << power for base in (2, 3) for power in range(most.bit_length())}
        return [] if self.enforce_eager else sorted({1, most, *(n for n in sizes if n < most)})

    @property
    def replayed_sizes(self) -> list[int]:
        """On a CPU, steps so small that Python would take much of their time."""
        most = 0 if self.enforce_eager else min(_REPLAYED_ROWS, self.step_streams)
        return list(range(1, most + 1))

    def with_drafting(self, config: "ModelConfig") -> "ModelConfig":
        has_mtp = config.num_nextn_predict_layers > 0
        if self.speculative_tokens and self.speculative_method == "mtp" and not has_mtp:
            raise UserError(
                "This checkpoint has no MTP layer that splitserve can use. "
                "--speculative-method lookup drafts without one."
            )
        is_wanted = self.speculative_tokens > 0 and self.speculative_method != "lookup"
        return replace(config, uses_mtp=has_mtp and is_wanted)

    def for_worker(self, role: str, on_gpus: bool) -> Self:
        """Prefill has no use for graphs, and GPUs are slow in float32."""
        dtype = "bfloat16" if on_gpus and self.dtype == "auto" else self.dtype
        return replace(self, dtype=dtype, enforce_eager=self.enforce_eager or role == "prefill")

    def weight_dtype(self, config: "ModelConfig") -> DType:
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if config.dtype == "bfloat16" else "float32"

    def cache_dtype(self, config: "ModelConfig") -> CacheDType:
        return self.weight_dtype(config) if self.kv_cache_dtype == "auto" else self.kv_cache_dtype
