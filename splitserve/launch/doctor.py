"""Tries out what a worker needs of its host, for `splitserve doctor`.

A check returns a `Finding`. It reports a fault by raising a UserError that gives the remedy.
"""

import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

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
from splitserve.kvtransfer.choose import choose_transport, tcp_warning, try_rdma_ports
from splitserve.kvtransfer.nixl_libraries import nixl_package
from splitserve.kvtransfer.rdma import is_locked_memory_limited, rdma_ports
from splitserve.kvtransfer.transport import TransferError, is_over_tcp
from splitserve.launch.peer_check import measure_path
from splitserve.layout import Layout, RankCoords
from splitserve.rpc.network import address_facing, listen
from splitserve.worker.host import available_memory, usable_cores

_LOOPBACK = "127.0.0.1"
_TIMEOUT_SECONDS = 60
_REDIS_TIMEOUT_SECONDS = 3
_TRIAL_READ_BYTES = 1 << 20
_ENOUGH_OPEN_FILES = 4096


class Finding(NamedTuple):
    level: Literal["ok", "note", "fault"]
    text: str


@dataclass
class Checks:
    devices: str | None
    transport: str
    ucx_devices: str | None
    kernel_cache: Path | None
    redis_url: str | None
    # These are the other host with its port, and this host's port for it.
    peer: tuple[str, int] | None = None
    peer_port: int = 0
    # The first check finds the GPUs, and the later ones use them.
    _gpus: list[Gpu] = field(default_factory=list, init=False)

    def run(self) -> Iterator[tuple[str, Finding]]:
        """Yields each check's name and finding as soon as it is known."""
        checks: dict[str, Callable[[], Finding]] = {
            "devices": self._check_devices,
            "transport": self._check_transport,
            "RDMA": self._check_rdma,
            "collectives": self._check_collectives,
            "kernel cache": self._check_kernel_cache,
            "Redis": self._check_redis,
            "open files": self._check_open_files,
        }
        if self.peer:
            checks["peer"] = self._check_peer
        for name, check in checks.items():
            try:
                yield name, check()
            except UserError as error:
                yield name, Finding("fault", str(error))

    @property
    def _device(self) -> str:
        return f"cuda:{self._gpus[0].index}" if self._gpus else "cpu"

    def _check_devices(self) -> Finding:
        self._gpus = choose_gpus(self.devices, "auto")
        if self._gpus:
            cards = [f"{gpu.index}: {gpu.target}, {readable(gpu.memory)}" for gpu in self._gpus]
            return Finding("ok", ", ".join(cards))
        if self.devices is None and has_gpu_driver():
            raise UserError(
                f"There is a GPU driver, but torch {torch.__version__} sees no GPU. Install a CUDA "
                "or ROCm build that suits the driver, and check CUDA_VISIBLE_DEVICES."
            )
        instruction_sets = usable_instruction_sets()
        if not instruction_sets:
            raise UserError("The CPU kernels were not built. Install a C compiler, and reinstall.")
        fastest = instruction_sets[-1]
        free_memory = readable(available_memory())
        return Finding("ok", f"{usable_cores()} cores with {fastest}, {free_memory} free")

    def _check_transport(self) -> Finding:
        choice = choose_transport(self.transport, _LOOPBACK, self.ucx_devices)
        reader_pool = torch.zeros(_TRIAL_READ_BYTES, dtype=torch.uint8).to(self._device)
        lender_pool = torch.ones(_TRIAL_READ_BYTES, dtype=torch.uint8).to(self._device)
        reader = choice.open("doctor-0", reader_pool, _LOOPBACK, _LOOPBACK)
        lender = choice.open("doctor-1", lender_pool, _LOOPBACK, _LOOPBACK)
        whole_pool = np.array([[0, 0, _TRIAL_READ_BYTES]])
        try:
            reader.read(lender.peer, whole_pool).result(_TIMEOUT_SECONDS)
            if not reader_pool.all():
                raise TransferError("the bytes did not arrive")
        except (TransferError, TimeoutError) as error:
            raise UserError(
                f"A read over {choice.kind} failed ({str(error) or 'it timed out'}). Check "
                "UCX_TLS and --ucx-devices, or use --transport tcp."
            ) from None
        if choice.kind == "tcp" and self.transport == "auto":
            return Finding("note", "Plain sockets work. For UCX, install nixl-cu13 or nixl-cu12.")
        return Finding("ok", f"{reader.name} read 1 MiB on this host")

    def _check_rdma(self) -> Finding:
        if not rdma_ports():
            return Finding(
                "note",
                "No device, so blocks cross hosts over TCP. If there is a card, load its driver "
                "and give containers /dev/infiniband.",
            )
        if is_locked_memory_limited():
            raise UserError(
                "Locked memory is limited, so the cache cannot be registered. "
                "Use `ulimit -l unlimited`."
            )
        package = nixl_package()
        if package is None:
            raise UserError("RDMA needs NIXL. Install nixl-cu13 or nixl-cu12.")
        opened, faults = try_rdma_ports(package, None)
        if not opened:
            raise UserError(f"UCX can open no port. {' '.join(faults)}")
        text = " ".join([f"UCX opens {', '.join(opened)}.", *faults])
        return Finding("note" if faults else "ok", text)

    def _check_peer(self) -> Finding:
        assert self.peer
        peer_host, _ = self.peer
        try:
            own_host = address_facing(peer_host)
        except (OSError, UnicodeError) as error:
            raise UserError(f"There is no route to {peer_host} ({error}).") from None
        choice = choose_transport(self.transport, own_host, self.ucx_devices)
        path = measure_path(choice, self._device, (own_host, self.peer_port), self.peer)
        text = f"{path.lane} read {path.bytes_per_second / 1e6:,.0f} MB/s from {peer_host}"
        if is_over_tcp(path.lane) and tcp_warning(self.transport, has_gpu=bool(self._gpus)):
            return Finding(
                "note",
                f"{text}. For RDMA, both hosts need a port that UCX opens, on one fabric, and "
                "--ucx-devices must not leave it out.",
            )
        return Finding("ok", text)

    def _check_collectives(self) -> Finding:
        # NCCL needs a GPU for each rank, so with fewer than two the ranks use the CPU.
        uses_gpus = len(self._gpus) >= 2
        gpu_indices = [gpu.index for gpu in self._gpus[:2]] if uses_gpus else [None, None]
        library = "NCCL" if uses_gpus else "Gloo"
        with listen(_LOOPBACK, 0, "--host") as free:
            port = free.getsockname()[1]
        ranks = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
        try:
            sums = list(
                ranks.map(_all_reduce, [0, 1], gpu_indices, [port, port], timeout=_TIMEOUT_SECONDS)
            )
            if sums != [3, 3]:
                raise RuntimeError(f"1 + 2 gave {sums}")
        except (RuntimeError, TimeoutError, UserError) as error:
            raise UserError(
                f"Two ranks could not add over {library} ({str(error) or 'they timed out'}). Check "
                f"{library.upper()}_SOCKET_IFNAME and, in a container, the size of /dev/shm."
            ) from None
        finally:
            for process in multiprocessing.active_children():
                process.kill()
        return Finding("ok", f"two ranks added over {library}")

    def _check_kernel_cache(self) -> Finding:
        store = KernelStore(self.kernel_cache)
        whole, damaged = store.survey()
        try:
            tempfile.TemporaryFile(dir=store.folder).close()
        except OSError:
            # A cache that was filled elsewhere may be read-only, if nothing in it needs replacing.
            if damaged or not whole:
                raise UserError(
                    f"{store.folder} cannot be written. Name another with --kernel-cache."
                ) from None
        if damaged:
            return Finding(
                "note", f"{damaged} damaged entries in {store.folder}; a worker replaces them."
            )
        return Finding("ok", f"{whole} GPU kernels in {store.folder}")

    def _check_redis(self) -> Finding:
        if self.redis_url is None:
            return Finding("ok", "not used; give --redis to check one")
        set_for_a_second = "return redis.call('SET', KEYS[1], 1, 'PX', 1000)"
        try:
            client = redis.Redis.from_url(
                self.redis_url,
                socket_timeout=_REDIS_TIMEOUT_SECONDS,
                socket_connect_timeout=_REDIS_TIMEOUT_SECONDS,
            )
            # Redis Cluster refuses a script with two keys, as it would a router's.
            client.eval(set_for_a_second, 2, "splitserve:v1:doctor", "splitserve:v1:doctor:other")
        except (redis.RedisError, ValueError) as error:
            raise UserError(
                f"It cannot be used ({error}). Check that it runs, the URL and its password, and "
                "that it is a primary that allows scripts. Cluster and Sentinel are not supported."
            ) from None
        return Finding("ok", "it takes writes and scripts")

    def _check_open_files(self) -> Finding:
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit != resource.RLIM_INFINITY and limit < _ENOUGH_OPEN_FILES:
            return Finding(
                "note", f"At most {limit}, and each client takes one. Raise it with `ulimit -n`."
            )
        return Finding("ok", "enough for thousands of clients")


def _all_reduce(rank: int, gpu_index: int | None, port: int) -> float:
    """Runs as one of two ranks. Rank 0 contributes 1 to the sum, and rank 1 contributes 2."""
    os.environ.update(MASTER_ADDR=_LOOPBACK, MASTER_PORT=str(port))
    coords = RankCoords(Layout(tp=2), rank)
    device = torch.device("cpu" if gpu_index is None else f"cuda:{gpu_index}")
    # Making the world joins the process group that the collectives use.
    World(coords, gpu_index)
    contribution = torch.tensor([rank + 1.0], device=device)
    return float(Collectives(coords, device).sum(contribution))
