"""Loads NIXL's native libraries so that they work with the system's RDMA providers.

NIXL's wheel has private copies of libibverbs and libnl. That libibverbs drives only Mellanox's
cards, since every other provider registers with the system's. And if the system's libnl is first
loaded as a dependency of the wheel's libraries, the two copies mix and crash at exit.
"""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch

from splitserve.kvtransfer.rdma import SYSTEM_VERBS, devices_with_providers

# UCX calls these two providers directly, as well as through libibverbs.
_SYSTEM_LIBRARIES = (SYSTEM_VERBS, "libmlx5.so.1", "libefa.so.1")


def nixl_package() -> str | None:
    """The installed build of NIXL, preferring the one for torch's CUDA. ROCm needs its own."""
    names = ["nixl_rocm"] if torch.version.hip else ["nixl_cu13", "nixl_cu12"]
    if (torch.version.cuda or "").startswith("12"):
        names.reverse()
    return next((name for name in names if importlib.util.find_spec(name)), None)


@functools.cache
def _load_verbs(package: str) -> None:
    """Must come before UCX is loaded."""
    # Each set of libraries is loaded by itself, so that it binds only to its own members.
    for name in ("libibverbs", "libmlx5"):
        for path in _bundled(package, name):
            ctypes.CDLL(str(path))
    # Global symbols come first, so UCX then calls the system's libraries in place of the wheel's.
    scope = ctypes.RTLD_GLOBAL if devices_with_providers() else ctypes.RTLD_LOCAL
    for name in _SYSTEM_LIBRARIES:
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, scope)


def load_bindings(package: str) -> Any:
    """NIXL's public wrapper fixes the progress thread's delay at 0, which spins a core."""
    _load_verbs(package)
    return importlib.import_module(f"{package}._bindings")


def load_ucx(package: str) -> ctypes.CDLL:
    """The UCX that NIXL uses, which is the system's if the package has none."""
    _load_verbs(package)
    return ctypes.CDLL(str(next(iter(_bundled(package, "libucp")), "libucp.so.0")))


def libfabric_fault(package: str) -> str | None:
    """Why NIXL's plugin for libfabric cannot be loaded. The wheel lacks what it links against."""
    load_bindings(package)
    try:
        for path in _library_folder(package).glob("nixl/libplugin_LIBFABRIC.so"):
            ctypes.CDLL(str(path))
    except OSError as error:
        return (
            f"NIXL's plugin does not load ({error}). It needs a GPU driver, hwloc, and a current "
            "libfabric, such as that of AWS's EFA installer."
        )
    return None


def _bundled(package: str, library: str) -> list[Path]:
    return list(_library_folder(package).glob(f"{library}-*.so*"))


def _library_folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent.with_name(f"{package}.libs")
