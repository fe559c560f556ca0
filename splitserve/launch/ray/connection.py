"""Connects to a Ray cluster, and works out what each rank asks of it."""

import logging
import os
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from splitserve.config import RuntimeConfig
from splitserve.errors import UserError

_CONNECT_SECONDS = 3
_JOIN_SECONDS = 12
_REMEDY = "Run this on a node of the cluster, with the HOST:PORT that `ray start --head` printed."


@dataclass(frozen=True)
class Bundle:
    """What Ray reserves for one rank."""

    cpus: int
    gpus: int

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}


def connect(address: str) -> Any:
    """Returns the `ray` module. What this process makes there ends with this process."""
    if address != "auto":
        _check_listens(address)
    try:
        import ray
    except ModuleNotFoundError:
        raise UserError("--ray needs Ray: pip install 'splitserve[ray]'.") from None

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    joined: Future[object] = Future()

    def join() -> None:
        try:
            joined.set_result(ray.init(address, logging_level=logging.ERROR, log_to_driver=False))
        except Exception as error:
            joined.set_exception(error)

    # Ray itself would try for many minutes.
    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(_JOIN_SECONDS)
    except Exception as error:
        reason = str(error).partition("\n")[0] or f"it did not answer in {_JOIN_SECONDS} s"
        raise UserError(
            f"The Ray cluster at {address} cannot be joined: {reason}. {_REMEDY}"
        ) from None
    return ray


def _check_listens(address: str) -> None:
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal()):
        raise UserError(f"--ray {address} is neither HOST:PORT nor auto. {_REMEDY}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). {_REMEDY}") from None


def choose_bundle(ray: Any, runtime: RuntimeConfig, ranks: int, only_free: bool) -> Bundle:
    """A rank takes a GPU if the cluster has any, and else its share of the CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    usable = ray.available_resources() if only_free else ray.cluster_resources()
    has_gpus = any(node.get("GPU") for node in nodes)
    wants_gpus = runtime.devices != "cpu" if runtime.devices else has_gpus

    def places_for(bundle: Bundle) -> int:
        def within(resources: dict[str, float]) -> int:
            return int(
                min(resources.get(name, 0) // need for name, need in bundle.resources.items())
            )

        return min(within(usable), sum(map(within, nodes)))

    bundle = Bundle(runtime.threads or 1, gpus=1 if wants_gpus else 0)
    if places_for(bundle) < ranks:
        each = f"{bundle.cpus} CPU and 1 GPU" if wants_gpus else f"{bundle.cpus} CPU"
        raise UserError(
            f"The Ray cluster has room for {places_for(bundle)} of {ranks} ranks, which take "
            f"{each} each. It has {usable.get('GPU', 0):g} GPUs and {usable.get('CPU', 0):g} CPUs "
            "to give. Add nodes, or use fewer or smaller workers."
        )
    while not (wants_gpus or runtime.threads) and places_for(Bundle(bundle.cpus + 1, 0)) >= ranks:
        bundle = Bundle(bundle.cpus + 1, 0)
    return bundle


def settle_for_cluster(runtime: RuntimeConfig, ranks: int) -> tuple[RuntimeConfig, str]:
    """Fixes what each of so many ranks takes. It also gives this host's address in the cluster."""
    assert runtime.ray
    ray = connect(runtime.ray)
    try:
        bundle = choose_bundle(ray, runtime, ranks, only_free=True)
        settled = replace(runtime, threads=bundle.cpus, devices=None if bundle.gpus else "cpu")
        return settled, ray.util.get_node_ip_address()
    finally:
        ray.shutdown()
