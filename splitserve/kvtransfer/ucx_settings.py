"""The variables that UCX is started with."""

import contextlib
import os
from collections.abc import Iterator

import torch

from splitserve.kvtransfer.ucx_log import UcxLog

# Without this, UCX takes SIGHUP for itself.
_DEFAULTS = {"UCX_DEBUG_SIGNO": "0"}
# UCX warns of the next two groups as unused where it does not open TCP, or CUDA.
_TCP_DEFAULTS = {
    # Larger segments double the speed over TCP.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # UCX otherwise connects with a blocking call. If it has picked an interface that drops packets,
    # that stops the reads from all peers for two minutes.
    "UCX_TCP_CONN_NB": "y",
}
_CUDA_DEFAULTS = {
    # UCX otherwise reads through CUDA IPC only where it finds an NVLink, and over TCP elsewhere.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # UCX's cache keeps a peer's whole pool mapped until this process ends. The pool of a worker
    # that has died would then stay allocated, and leave no room for the worker to restart.
    "UCX_CUDA_IPC_CACHE": "n",
}


def ucx_settings(
    device: torch.device, network_devices: str | None, ports: range | None = None
) -> dict[str, str]:
    """A variable that the user has set overrides its default here, but not a flag."""
    # An RDMA port's name has a colon, and TCP runs on the devices that have none.
    uses_tcp = any(":" not in name for name in (network_devices or "all").split(","))
    defaults = dict(_DEFAULTS)
    if uses_tcp:
        defaults |= _TCP_DEFAULTS
    if device.type == "cuda" and not torch.version.hip:
        defaults |= _CUDA_DEFAULTS
    settings = {name: value for name, value in defaults.items() if name not in os.environ}
    if network_devices:
        settings["UCX_NET_DEVICES"] = network_devices
    if ports and uses_tcp:
        settings["UCX_TCP_PORT_RANGE"] = f"{ports[0]}-{ports[-1]}"
    return settings


@contextlib.contextmanager
def ucx_environment(settings: dict[str, str]) -> Iterator[None]:
    """UCX is configured through the environment, which child processes must not inherit."""
    settings = settings | UcxLog.start().settings
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
