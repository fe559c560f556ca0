"""A worker's flags, and the rank that this process is."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.layout import Layout
from splitserve.rpc.security import Security
from splitserve.worker.gpus import Gpu

Role = Literal["prefill", "decode"]
TransportName = Literal["auto", "ucx", "tcp", "rdma"]
KernelChoice = Literal["auto", "native", "reference", "triton"]

# Set by torchrun, and by a worker that starts its own ranks.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
STORE_SOCKET_VARIABLE = "SPLITSERVE_STORE_SOCKET"


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_environment(cls, layout: Layout) -> Self | None:
        """None if nothing has given this process a rank."""
        if not all(os.environ.get(name, "").isdecimal() for name in RANK_VARIABLES):
            return None
        launch = cls(*(int(os.environ[name]) for name in RANK_VARIABLES))
        if launch.ranks != layout.ranks:
            raise UserError(
                f"torchrun started {launch.ranks} ranks, but --layout {layout} has {layout.ranks}. "
                "Make --nnodes x --nproc-per-node equal dp x tp x pp."
            )
        return launch


@dataclass(frozen=True)
class WorkerSettings:
    role: Role
    model: str
    routers: tuple[str, ...]
    layout: Layout
    launch: Launch
    engine_config: EngineConfig
    host: str
    grpc_port: int
    advertise_host: str | None
    ucx_devices: str | None
    transport: TransportName
    kernels: KernelChoice
    kernel_cache: Path | None
    gpu: Gpu | None
    rank_timeout: float
    security: Security
    seat: str | None = None  # among neighbours that lend each other cores

    @property
    def uses_triton(self) -> bool:
        return self.gpu is not None or self.kernels == "triton"

    @property
    def own_ucx_devices(self) -> str | None:
        """A list with one device for each local rank is dealt out; any other is shared."""
        devices = (self.ucx_devices or "").split(",")
        is_dealt = self.ucx_devices and len(devices) == self.launch.local_ranks
        return devices[self.launch.local_rank] if is_dealt else self.ucx_devices
