"""This host's RDMA ports, as the kernel lists them, and the reasons why one may be unusable."""

import ctypes
import functools
import os
import resource
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys/class/infiniband")
DEVICE_FILES = Path("/dev/infiniband")
SYSTEM_VERBS = "libibverbs.so.1"


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: str

    @property
    def name(self) -> str:
        """As in mlx5_0:1, which is what UCX calls it."""
        return f"{self.device}:{self.number}"

    @property
    def is_efa(self) -> bool:
        return (SYSFS / self.device / "device" / "driver").resolve().name == "efa"

    def fault(self) -> str:
        """The likeliest reason why a library has not opened this port, with its remedy."""
        # The file reads, for example, "4: ACTIVE".
        state = (SYSFS / self.device / "ports" / self.number / "state").read_text().split()[-1]
        if state != "ACTIVE":
            return f"{self.name} is {state}. Check its link and, on InfiniBand, the subnet manager."
        for file in self._device_files():
            if not file.exists():
                return f"{self.name} has no {file}. In a container, pass {DEVICE_FILES} in."
            if not os.access(file, os.R_OK | os.W_OK):
                return f"{self.name} needs {file}, which this user may not read and write."
        if self.device not in devices_with_providers():
            return (
                f"{self.name} has no provider for libibverbs. Load the module ib_uverbs, and "
                "install rdma-core's providers (ibverbs-providers on Debian) or the vendor's."
            )
        if is_locked_memory_limited():
            return f"{self.name} needs locked memory, which is limited. Use `ulimit -l unlimited`."
        if "UCX_TLS" in os.environ:
            return f"{self.name} may be excluded by UCX_TLS={os.environ['UCX_TLS']}. Unset that."
        return (
            f"{self.name} is up, but UCX has no transport for it. A RoCE port needs an IP address "
            "in this network namespace, and iWARP is not supported. UCX_LOG_LEVEL=debug says more."
        )

    def _device_files(self) -> list[Path]:
        links = SYSFS.with_name("infiniband_verbs").glob("uverbs*/ibdev")
        ours = [link for link in links if link.read_text().strip() == self.device]
        return [DEVICE_FILES / link.parent.name for link in ours]


def rdma_ports() -> list[RdmaPort]:
    return [RdmaPort(port.parents[1].name, port.name) for port in sorted(SYSFS.glob("*/ports/*"))]


def is_locked_memory_limited() -> bool:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return soft_limit != resource.RLIM_INFINITY


@functools.cache
def devices_with_providers() -> list[str]:
    """The devices that the system's libibverbs can drive. This loads it, and its providers."""
    try:
        verbs = ctypes.CDLL(SYSTEM_VERBS)
    except OSError:
        return []
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    count = ctypes.c_int()
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    if not devices:
        return []
    names = [verbs.ibv_get_device_name(ctypes.c_void_p(each)) for each in devices[: count.value]]
    verbs.ibv_free_device_list(devices)
    return [name.decode() for name in names]
