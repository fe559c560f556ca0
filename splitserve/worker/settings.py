"""A worker's flags."""

from dataclasses import dataclass
from typing import Literal

from splitserve.layout import Layout

Role = Literal["prefill", "decode"]
DTypeChoice = Literal["auto", "bfloat16", "float32"]
TransportName = Literal["auto", "ucx", "tcp", "rdma"]
KernelChoice = Literal["auto", "native", "reference"]


@dataclass(frozen=True)
class WorkerSettings:
    role: Role
    model: str
    routers: tuple[str, ...]
    layout: Layout
    host: str
    grpc_port: int
    advertise_host: str | None
    ucx_devices: str | None
    host_ranks: int
    transport: TransportName
    kernels: KernelChoice
    devices: str
    threads: int | None
    dtype: DTypeChoice
    kv_cache_dtype: DTypeChoice
    kv_cache_tokens: int | None
    block_size: int
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    local_prefill_tokens: int
