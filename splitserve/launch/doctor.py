"""Tries what a worker needs of its host. A fault is a UserError, which has the remedy."""

import multiprocessing
import os
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import redis
import torch

from splitserve.distributed.collectives import Collectives
from splitserve.distributed.world import World
from splitserve.errors import UserError
from splitserve.kernels.cpu.library import usable_instruction_sets
from splitserve.kernels.gpu.devices import Gpu, choose_gpus, has_gpu_driver
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.sizes import readable
from splitserve.kvtransfer.choose import choose_transport, rdma_ports
from splitserve.kvtransfer.transport import TransferError
from splitserve.layout import Layout, RankCoords
from splitserve.rpc.network import listen
from splitserve.worker.host import available_memory, usable_cores

Finding = tuple[Literal["ok", "note", "fault"], str]

_HOST = "127.0.0.1"
_PATIENCE_SECONDS = 60
_USEFUL_FILES = 4096


@dataclass
class Checks:
    devices: str | None
    transport: str
    ucx_devices: str | None
    kernel_cache: Path | None
    redis_url: str | None

    def run(self) -> Iterator[tuple[str, str, str]]:
        self._gpus: list[Gpu] = []
        for name, check in {
            "devices": self._devices,
            "transport": self._transport,
            "RDMA": self._rdma,
            "collectives": self._collectives,
            "kernel cache": self._kernel_cache,
            "Redis": self._redis,
            "open files": self._open_files,
        }.items():
            try:
                yield name, *check()
            except UserError as error:
                yield name, "fault", str(error)

    def _devices(self) -> Finding:
        self._gpus = choose_gpus(self.devices, "auto")
        if self._gpus:
            return "ok", ", ".join(
                f"{g.index}: {g.target}, {readable(g.memory)}" for g in self._gpus
            )
        if self.devices is None and has_gpu_driver():
            raise UserError(
                f"There is a GPU driver, but torch {torch.__version__} sees no GPU. Install a CUDA "
                "or ROCm build that suits the driver, and check CUDA_VISIBLE_DEVICES."
            )
        if not (sets := usable_instruction_sets()):
            raise UserError("The CPU kernels were not built. Install a C compiler, and reinstall.")
        return "ok", f"{usable_cores()} cores with {sets[-1]}, {readable(available_memory())} free"

    def _transport(self) -> Finding:
        choice = choose_transport(self.transport, _HOST, self.ucx_devices)
        device = f"cuda:{self._gpus[0].index}" if self._gpus else "cpu"
        pools = [torch.full((1 << 20,), n, dtype=torch.uint8).to(device) for n in (0, 1)]
        reader, owner = (choice.open(f"doctor-{i}", pools[i], _HOST, _HOST) for i in (0, 1))
        try:
            reader.read(owner.peer, np.array([[0, 0, 1 << 20]])).result(_PATIENCE_SECONDS)
            if not pools[0].all():
                raise TransferError("the bytes did not arrive")
        except (TransferError, TimeoutError) as error:
            raise UserError(
                f"A read over {choice.kind} failed ({error or 'it timed out'}). Check UCX_TLS and "
                "--ucx-devices, or use --transport tcp."
            ) from None
        if choice.kind == "tcp" and self.transport == "auto":
            return "note", "Plain sockets work. For UCX, install nixl-cu13 or nixl-cu12."
        return "ok", f"{reader.name} read 1 MiB on this host"

    def _rdma(self) -> Finding:
        if not (ports := rdma_ports()):
            return "note", (
                "No device, so blocks cross hosts over TCP. If there is a card, load its driver "
                "and give containers /dev/infiniband."
            )
        if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
            raise UserError(
                "Locked memory is limited, so the cache cannot be registered. "
                "Use `ulimit -l unlimited`."
            )
        return "ok", ", ".join(ports)

    def _collectives(self) -> Finding:
        gpus = [gpu.index for gpu in self._gpus[:2]] if len(self._gpus) > 1 else [None, None]
        with listen(_HOST, 0, "--host") as holder:
            port = holder.getsockname()[1]
        library = "Gloo" if gpus[0] is None else "NCCL"
        ranks = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
        try:
            sums = list(ranks.map(_add_up, [0, 1], gpus, [port] * 2, timeout=_PATIENCE_SECONDS))
            if sums != [3, 3]:
                raise RuntimeError(f"1 + 2 gave {sums}")
        except (RuntimeError, TimeoutError, UserError) as error:
            raise UserError(
                f"Two ranks could not add over {library} ({error or 'they timed out'}). Check "
                f"{library.upper()}_SOCKET_IFNAME and, in a container, the size of /dev/shm."
            ) from None
        finally:
            for process in multiprocessing.active_children():
                process.kill()
        return "ok", f"two ranks added over {library}"

    def _kernel_cache(self) -> Finding:
        store = KernelStore(self.kernel_cache)
        whole, damaged = store.survey()
        try:
            tempfile.TemporaryFile(dir=store.folder).close()
        except OSError:
            if damaged or not whole:
                raise UserError(
                    f"{store.folder} cannot be written. Name another with --kernel-cache."
                ) from None
        if damaged:
            return "note", f"{damaged} damaged entries in {store.folder}; a worker replaces them."
        return "ok", f"{whole} GPU kernels in {store.folder}"

    def _redis(self) -> Finding:
        if self.redis_url is None:
            return "ok", "not used; give --redis to check one"
        try:
            client = redis.Redis.from_url(
                self.redis_url, socket_timeout=3, socket_connect_timeout=3
            )
            client.eval(
                "return redis.call('SET', KEYS[1], 1, 'PX', 1000)", 1, "splitserve:v1:doctor"
            )
        except (redis.RedisError, ValueError) as error:
            raise UserError(
                f"It cannot be used ({error}). Check that it runs, the URL and its password, and "
                "that it is a primary that allows scripts."
            ) from None
        return "ok", "it takes writes and scripts"

    def _open_files(self) -> Finding:
        if 0 <= (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _USEFUL_FILES:
            return "note", f"At most {most}, and each client takes one. Raise it with `ulimit -n`."
        return "ok", "enough for thousands of clients"


def _add_up(rank: int, gpu: int | None, port: int) -> float:
    os.environ.update(MASTER_ADDR=_HOST, MASTER_PORT=str(port))
    coords, device = (
        RankCoords(Layout(tp=2), rank),
        torch.device("cpu" if gpu is None else f"cuda:{gpu}"),
    )
    World(coords, gpu)
    return float(Collectives(coords, device).sum(torch.tensor([rank + 1.0], device=device)))
