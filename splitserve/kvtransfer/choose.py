"""Opens the transport that the flags ask for."""

import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from splitserve.errors import UserError
from splitserve.kvtransfer.tcp import TcpTransport
from splitserve.kvtransfer.transport import Transport
from splitserve.kvtransfer.ucx import UcxTransport, nixl_package
from splitserve.rpc.network import is_loopback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TransportChoice:
    kind: Literal["ucx", "tcp"]
    ucx_devices: str | None = None

    def open(self, name: str, pool: Tensor, host: str, advertised_host: str) -> Transport:
        if self.kind == "tcp":
            return TcpTransport(name, pool, host, advertised_host)
        try:
            return UcxTransport(name, pool, self.ucx_devices)
        except Exception as error:
            # NIXL's errors share no base class of their own.
            raise UserError(
                f"UCX did not start ({error}). Check --ucx-devices, or use --transport tcp."
            ) from None


def choose_transport(wanted: str, host: str, ucx_devices: str | None) -> TransportChoice:
    """Opens nothing, so that a transport that cannot work is refused before weights are loaded."""
    if wanted == "tcp":
        return TransportChoice("tcp")
    if nixl_package() is None:
        if wanted != "auto":
            raise UserError(
                f"--transport {wanted} needs NIXL, which is not installed. "
                "Install nixl-cu13 or nixl-cu12 (Linux only; ROCm needs a build of nixl_rocm), "
                "or use --transport tcp."
            )
        log.warning("NIXL is not installed, so cache blocks travel over plain sockets, not UCX.")
        return TransportChoice("tcp")
    return TransportChoice("ucx", _ucx_devices(wanted, host, ucx_devices))


def _ucx_devices(wanted: str, host: str, given: str | None) -> str | None:
    """Checks --ucx-devices, or supplies its default. None lets UCX use every device."""
    rdma = rdma_ports()
    if wanted == "rdma" and not rdma:
        raise UserError(
            "--transport rdma found no RDMA device in /sys/class/infiniband. Load its driver and, "
            "in a container, pass /dev/infiniband in; or use --transport ucx."
        )
    known = [*rdma, *(name for _, name in socket.if_nameindex())]
    for name in (given or "").split(","):
        if name and name not in known:
            raise UserError(f"--ucx-devices: {name} is not one of {', '.join(known)}.")
    devices = given or os.environ.get("UCX_NET_DEVICES")
    if devices or not is_loopback(host):
        return devices
    # Left alone, UCX would listen on every interface of a worker that was bound to loopback.
    return ",".join(["lo", *rdma]) if wanted == "rdma" else "lo"


def rdma_ports() -> list[str]:
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return [f"{port.parent.parent.name}:{port.name}" for port in ports]
