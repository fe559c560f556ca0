"""Opens the transport that the flags ask for, and never a slower one in silence."""

import logging
import os
import socket
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from splitserve.errors import UserError
from splitserve.kvtransfer.nixl_agent import NixlBackend
from splitserve.kvtransfer.nixl_libraries import libfabric_fault, load_ucx, nixl_package
from splitserve.kvtransfer.nixl_transport import NixlTransport
from splitserve.kvtransfer.rdma import RdmaPort, is_locked_memory_limited, rdma_ports
from splitserve.kvtransfer.tcp import TcpTransport
from splitserve.kvtransfer.transport import Transport
from splitserve.kvtransfer.ucx_devices import opened_devices
from splitserve.kvtransfer.ucx_settings import ucx_environment, ucx_settings
from splitserve.rpc.network import is_loopback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TransportChoice:
    kind: Literal["ucx", "libfabric", "tcp"]
    ucx_devices: str | None = None

    def open(
        self, name: str, pool: Tensor, host: str, advertised_host: str, ports: range | None = None
    ) -> Transport:
        if self.kind == "tcp":
            return TcpTransport(name, pool, host, advertised_host, ports)
        try:
            return NixlTransport(name, pool, NixlBackend(self.kind, self.ucx_devices, ports))
        except Exception as error:
            # NIXL's errors share no base class of their own.
            remedies = ["check --ucx-devices"] if self.kind == "ucx" else ["check `fi_info -p efa`"]
            if rdma_ports() and is_locked_memory_limited():
                remedies.append("use `ulimit -l unlimited`")
            if ports:
                remedies.append("widen --port-range")
            raise UserError(
                f"NIXL did not start {self.kind} ({error}). You can {', '.join(remedies)}, or use "
                "--transport tcp."
            ) from None


def choose_transport(wanted: str, host: str, ucx_devices: str | None) -> TransportChoice:
    """Needs no pool, so that a transport that cannot work is refused before weights are loaded."""
    if wanted == "tcp":
        return TransportChoice("tcp")
    package = nixl_package()
    if package is None:
        if wanted != "auto":
            raise UserError(
                f"--transport {wanted} needs NIXL, which is not installed. "
                "Install nixl-cu13 or nixl-cu12 (Linux only; ROCm needs a build of nixl_rocm), "
                "or use --transport tcp."
            )
        log.warning("NIXL is not installed, so cache blocks travel over plain sockets, not UCX.")
        return TransportChoice("tcp")
    _check_device_names(ucx_devices)
    devices = ucx_devices or os.environ.get("UCX_NET_DEVICES")
    is_local = is_loopback(host) and wanted != "rdma"
    if _takes_libfabric(package, wanted, may_choose=not (devices or is_local)):
        return TransportChoice("libfabric")
    if wanted == "rdma":
        return TransportChoice("ucx", _only_rdma(package, devices))
    if is_local and not devices:
        # Left alone, UCX would listen on every interface of a worker that was bound to loopback.
        return TransportChoice("ucx", "lo")
    _, faults = try_rdma_ports(package, devices)
    for fault in faults:
        log.warning("UCX goes without an RDMA port: %s", fault)
    return TransportChoice("ucx", devices)


def tcp_warning(wanted: str, has_gpu: bool) -> str:
    """What to say if a read takes TCP. It is empty if nothing faster is to be expected."""
    if wanted == "tcp":
        return ""
    if ports := rdma_ports():
        return (
            f"Cache blocks are read over TCP, though this host has RDMA ({ports[0].name}). Find "
            "the cause with `splitserve doctor --peer`, and forbid TCP with --transport rdma."
        )
    if has_gpu:
        return (
            "This GPU's cache blocks are read over TCP, which is far slower than CUDA IPC or RDMA. "
            "Workers on one host must see each other's GPUs, and workers on different hosts need "
            "RDMA devices. Check UCX_TLS and --ucx-devices too."
        )
    return ""


def try_rdma_ports(package: str, devices: str | None) -> tuple[list[str], list[str]]:
    """Of the ports that `devices` names, or all: those that UCX opens, and the others' faults."""
    ports = _named_ports(devices) if devices else rdma_ports()
    if not ports:
        return [], []
    with ucx_environment(ucx_settings(torch.device("cpu"), "all")):
        opened = opened_devices(load_ucx(package))
    faults = [port.fault() for port in ports if port.name not in opened]
    return [port.name for port in ports if port.name in opened], faults


def _only_rdma(package: str, devices: str | None) -> str:
    """UCX's TCP runs on network interfaces, so with only RDMA ports it has no TCP to fall to."""
    if not rdma_ports():
        raise UserError(
            "--transport rdma found no RDMA device in /sys/class/infiniband. Load its driver and, "
            "in a container, pass /dev/infiniband in; or use --transport ucx."
        )
    opened, faults = try_rdma_ports(package, devices)
    if not (opened or faults):
        names = ", ".join(port.name for port in rdma_ports())
        raise UserError(f"--transport rdma needs one of {names} in --ucx-devices, not {devices}.")
    if not opened:
        raise UserError(f"--transport rdma found no port that UCX can open. {' '.join(faults)}")
    if faults:
        log.warning("UCX uses only %s. %s", ", ".join(opened), " ".join(faults))
    return ",".join(opened)


def _takes_libfabric(package: str, wanted: str, may_choose: bool) -> bool:
    """On EFA, UCX has been seen to emulate reads in software, and libfabric does not."""
    suits_efa = may_choose and wanted != "ucx" and any(port.is_efa for port in rdma_ports())
    if wanted != "libfabric" and not suits_efa:
        return False
    fault = libfabric_fault(package)
    if fault and wanted == "libfabric":
        raise UserError(f"--transport libfabric cannot be used. {fault}")
    if fault:
        log.warning("This host has EFA, but UCX is used in place of libfabric. %s", fault)
    return not fault


def _named_ports(devices: str) -> list[RdmaPort]:
    """UCX_NET_DEVICES may also be "all", or list what to leave out after a caret."""
    if devices == "all":
        return rdma_ports()
    names = set(devices.removeprefix("^").split(","))
    is_negated = devices.startswith("^")
    return [port for port in rdma_ports() if bool(names & {port.name, port.device}) != is_negated]


def _check_device_names(given: str | None) -> None:
    known = [*(port.name for port in rdma_ports()), *(name for _, name in socket.if_nameindex())]
    for name in (given or "").split(","):
        if name and name not in known:
            raise UserError(f"--ucx-devices: {name} is not one of {', '.join(known)}.")
