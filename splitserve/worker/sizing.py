"""Settles types and sizes from the flags and the checkpoint, before any weight is read."""

from dataclasses import dataclass

from splitserve.blocks import blocks_for
from splitserve.errors import UserError
from splitserve.model.cache_spec import CacheSpec, DType
from splitserve.model.checkpoint import Checkpoint
from splitserve.worker.resources import available_memory, usable_cores
from splitserve.worker.settings import WorkerSettings

# Of the memory that the weights leave. A host has other work, where a GPU has none.
_CACHE_SHARE = 0.25


@dataclass(frozen=True)
class Sizing:
    dtype: DType
    threads: int
    cache: CacheSpec
    blocks: int
    context_length: int

    @property
    def max_model_len(self) -> int:
        return min(self.context_length, self.blocks * self.cache.block_size)


def size_worker(settings: WorkerSettings, checkpoint: Checkpoint) -> Sizing:
    dtype = checkpoint.natural_dtype if settings.dtype == "auto" else settings.dtype
    cache_dtype = dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    cache = checkpoint.config.cache_spec(cache_dtype, settings.block_size)
    context_length = checkpoint.config.context_length(settings.max_model_len)
    memory = available_memory() // settings.host_ranks
    room = memory - checkpoint.size
    if room < cache.block_bytes / _CACHE_SHARE:
        raise UserError(
            f"The weights take {_gib(checkpoint.size)}, and this rank's share of the free memory "
            f"is {_gib(memory)}. Free some memory, or run fewer workers on this host."
        )
    if settings.kv_cache_tokens is None:
        ever_needed = settings.max_num_seqs * blocks_for(context_length, cache.block_size)
        blocks = min(ever_needed, int(room * _CACHE_SHARE) // cache.block_bytes)
    else:
        blocks = blocks_for(settings.kv_cache_tokens, cache.block_size)
        if blocks * cache.block_bytes > room:
            raise UserError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} takes "
                f"{_gib(blocks * cache.block_bytes)}, and the weights leave {_gib(room)}. "
                f"Use at most {room // cache.block_bytes * cache.block_size}."
            )
    threads = settings.threads or max(1, usable_cores() // settings.host_ranks)
    return Sizing(dtype, threads, cache, blocks, context_length)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
