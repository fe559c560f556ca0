"""What a worker computes with: its model, memory, caches and devices."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from splitserve.config.flag import (
    Flag,
    KernelCache,
)
from splitserve.config.folders import user_cache
from splitserve.errors import UserError

# This size of a step suits CPUs. `Backend.with_defaults` raises it for a GPU.
SMALL_STEP_TOKENS = 1024

Role = Literal["prefill", "decode"]
DType = Literal["bfloat16", "float32"]
Quantisation = Literal["int8", "int4"]
CacheDType = Literal["bfloat16", "float32", "fp8"]
TransportName = Literal["auto", "ucx", "tcp", "rdma", "libfabric"]
KernelChoice = Literal["auto", "native", "reference", "triton"]


@dataclass(frozen=True)
class HubConfig:
    """How a model that is no folder is fetched from Hugging Face."""

    revision: Annotated[
        str | None, Flag("The model's branch, tag or commit.", "Hub", default_text="main")
    ] = None
    download_dir: Annotated[
        Path | None, Flag("A folder for downloads.", "Hub", default_text="Hugging Face's cache")
    ] = None


@dataclass(frozen=True)
class EngineConfig:
    """The settings that size a worker's steps and memory. `splitserve plan` takes these too."""

    dtype: Annotated[
        Literal["auto", DType], Flag("The weights' type; auto is as stored.", "Memory")
    ] = "auto"
    quantization: Annotated[
        Quantisation | None,
        Flag("Round the weights to 8 or 4 bits as they load.", "Memory", default_text="as stored"),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", CacheDType], Flag("The KV cache's type; auto is --dtype.", "Memory")
    ] = "auto"
    kv_cache_tokens: Annotated[
        int | None,
        Flag("KV cache size of a worker.", "Memory", default_text="from memory", is_count=True),
    ] = None
    block_size: Annotated[int, Flag("Tokens in a cache block.", "Memory", min=1, max=1024)] = 16
    max_model_len: Annotated[
        int | None,
        Flag(
            "Most tokens in a prompt and its answer.",
            "Memory",
            default_text="the model's",
            is_count=True,
        ),
    ] = None
    max_num_seqs: Annotated[int, Flag("Most sequences running at once.", "Memory", min=1)] = 256
    max_num_batched_tokens: Annotated[
        int | None,
        Flag(
            "Most tokens in one step.",
            "Memory",
            default_text=f"{SMALL_STEP_TOKENS} on CPUs, more on GPUs",
            is_count=True,
        ),
    ] = None
    prompt_tokens_beside_decodes: Annotated[
        int | None,
        Flag(
            "Most prompt tokens in a step that also decodes.",
            "Engine",
            default_text="as many as there is time for",
            is_count=True,
        ),
    ] = None
    redundant_experts: Annotated[
        int, Flag("Extra copies of the busiest experts, in each layer (EPLB).", "Memory", min=0)
    ] = 0
    gpu_memory_utilization: Annotated[
        float, Flag("The share of a GPU's memory to use.", "Memory", min=0.01, max=1)
    ] = 0.9
    enforce_eager: Annotated[bool, Flag("Capture no graphs of decode steps.", "Memory")] = False
    speculative_tokens: Annotated[
        int, Flag("Tokens to draft for each step. Give prefill the same.", "Engine", min=0, max=16)
    ] = 0
    speculative_method: Annotated[
        Literal["auto", "mtp", "lookup"],
        Flag("auto drafts with the MTP layer if there is one, else by prompt lookup.", "Engine"),
    ] = "auto"
    # This is no flag: `for_role` sets it.
    role: Role = "decode"

    def __post_init__(self) -> None:
        if 1 in (self.kv_cache_tokens, self.max_model_len):
            raise UserError("--kv-cache-tokens and --max-model-len must be at least 2.")

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return self.max_num_batched_tokens or SMALL_STEP_TOKENS

    @property
    def max_decode_rows(self) -> int:
        """The most rows in a step that only decodes. Each draft token has a row of its own."""
        rows = self.max_num_seqs * (1 + self.speculative_tokens)
        return min(rows, self.step_tokens)

    @property
    def captures_graphs(self) -> bool:
        """Only decode steps are captured, so a prefill worker leaves no room for graphs."""
        return self.role == "decode" and not self.enforce_eager

    def for_role(self, role: Role) -> Self:
        return replace(self, role=role)

    def weight_dtype(self, stored_dtype: str) -> DType:
        """Resolves --dtype for a checkpoint whose config names `stored_dtype`."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if stored_dtype == "bfloat16" else "float32"

    def cache_dtype(self, stored_dtype: str) -> CacheDType:
        """Resolves --kv-cache-dtype for a checkpoint whose config names `stored_dtype`."""
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        return self.weight_dtype(stored_dtype)


@dataclass(frozen=True)
class TierConfig:
    """Where a worker keeps blocks beside its KV cache."""

    host_cache: Annotated[
        int | None,
        Flag("Host memory for each worker's cache blocks, such as 200GiB.", "Cache", is_size=True),
    ] = None
    disk_cache: Annotated[
        Path | None, Flag("A folder for cache blocks, which workers may share.", "Cache")
    ] = None
    disk_cache_size: Annotated[
        int | None,
        Flag(
            "The most that all workers together keep in that folder.",
            "Cache",
            default_text="a tenth of its file system",
            is_size=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.disk_cache_size and not self.disk_cache:
            raise UserError("--disk-cache-size needs --disk-cache.")


@dataclass(frozen=True)
class WeightCacheConfig:
    """Where the CPU workers of a host share their packed weights."""

    weight_cache: Annotated[
        str | None,
        Flag(
            "A local folder through which CPU workers share their weights, or none.",
            "Cache",
            default_text="~/.cache/splitserve/weights",
        ),
    ] = None
    weight_cache_size: Annotated[
        int | None,
        Flag(
            "The most that all workers together keep in that folder.",
            "Cache",
            default_text="a tenth of its file system",
            is_size=True,
        ),
    ] = None

    @property
    def folder(self) -> Path | None:
        if self.weight_cache == "none":
            return None
        return Path(self.weight_cache or user_cache() / "weights").expanduser()


@dataclass(frozen=True)
class RuntimeConfig:
    """What a worker computes on and how it moves blocks. `splitserve up` passes these on."""

    expert_load: Annotated[
        Path | None, Flag("Counts from `splitserve expert-load`, to place experts by.", "Engine")
    ] = None
    rank_timeout: Annotated[
        float, Flag("Seconds in one layer after which a rank counts as hung.", "Engine", min=1)
    ] = 60
    local_prefill_tokens: Annotated[
        int | None,
        Flag(
            "Decode prefills by itself below this many uncached tokens; auto is by predicted time.",
            "Engine",
            default_text="auto",
            may_be_auto=True,
        ),
    ] = None
    transport: Annotated[
        TransportName, Flag("What carries cache blocks; auto is UCX if it is installed.", "Engine")
    ] = "auto"
    kernels: Annotated[
        KernelChoice,
        Flag("reference is plain torch; triton on a CPU is interpreted. Both are slow.", "Engine"),
    ] = "auto"
    kernel_cache: KernelCache = None
    devices: Annotated[
        str | None,
        Flag("GPUs, such as 0,1,2,3, or cpu.", "Engine", default_text="the visible GPUs"),
    ] = None
    threads: Annotated[
        int | None,
        Flag(
            "CPU threads for each rank.",
            "Engine",
            min=1,
            max=1024,
            default_text="a share of the cores",
        ),
    ] = None
    ray: Annotated[
        str | None,
        Flag("Place the ranks on the Ray cluster at this HOST:PORT, or auto.", "Several hosts"),
    ] = None
    tiers: TierConfig = TierConfig()
    weights: WeightCacheConfig = WeightCacheConfig()
