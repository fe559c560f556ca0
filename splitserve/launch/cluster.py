"""Runs a whole cluster on this machine, which is what `splitserve up` does.

`run_cluster` first checks what it can without starting a process: the ports, the model and each
worker's memory. It then starts the router, and after that the gateway and the workers, which need
the router's address. A service that dies before all are ready ends the cluster, and one that dies
later is restarted. Ctrl-C stops everything at once, and SIGTERM lets the open streams finish.
"""

import logging
import secrets
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from splitserve.config import (
    DEFAULT_HOST,
    ClusterConfig,
    GatewayConfig,
    Role,
    RouterConfig,
    Security,
    Timeouts,
    WorkerConfig,
)
from splitserve.kernels.cpu.core_lending import make_busy_flags
from splitserve.kernels.gpu.devices import Gpu, assign_gpus, choose_gpus
from splitserve.launch.command_line import gateway_command, router_command, worker_command
from splitserve.launch.launcher import Child, Launcher
from splitserve.launch.progress import LoadingBars
from splitserve.launch.ray.connection import settle_for_cluster
from splitserve.launch.restarts import keep_running
from splitserve.layout import Layout
from splitserve.rpc.network import listen
from splitserve.rpc.security import Keyring
from splitserve.telemetry.output import never_block_on_output

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadyCluster:
    gateway_url: str
    router_address: str
    worker_summaries: list[str]


def run_cluster(config: ClusterConfig, on_ready: Callable[[ReadyCluster], None]) -> None:
    """Serves until this process gets SIGINT or SIGTERM, whose handlers it replaces."""
    never_block_on_output()
    config = replace(config, security=_with_secret(config))
    # A bad --tenants file is reported now, and not after a download.
    Keyring(config.security)
    _check_ports(config)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)

    inner_host = DEFAULT_HOST if config.security.ssl_certfile else None
    if config.runtime.ray:
        # Only the ranks can tell whether the model fits their nodes.
        runtime, inner_host = settle_for_cluster(config.runtime, sum(config.rank_counts))
        worker_configs = [
            replace(_worker_config(config, role, layout), runtime=runtime)
            for role, layout in config.workers
        ]
    else:
        usable_gpus = choose_gpus(config.runtime.devices, config.runtime.kernels)
        gpus_by_worker = assign_gpus(usable_gpus, config.rank_counts)
        worker_configs = configure_workers(config, gpus_by_worker)
        _find_and_check_model(config, worker_configs, gpus_by_worker)

    bars = LoadingBars()
    with suppress(KeyboardInterrupt), closing(bars), Launcher(bars.show) as launcher:
        router = _start_router(launcher, config, inner_host)
        # A router that has an inner port reports that port's address as its summary.
        routers = (router.summary if inner_host else router.address,)
        gateway_config = GatewayConfig(
            routers=routers,
            host=config.host,
            port=config.port,
            http=config.http,
            security=config.security,
            logs=config.logs,
            timeouts=config.timeouts,
        )
        gateway = launcher.start(gateway_command(gateway_config))
        workers = [
            launcher.start(worker_command(replace(worker, routers=routers)))
            for worker in _with_core_lending(worker_configs)
        ]
        launcher.wait_until_ready()
        bars.close()

        # A restarted gateway must come back on the port that it picked.
        gateway_config = replace(gateway_config, port=_port_of(gateway.address))
        gateway.command_line = gateway_command(gateway_config)

        summaries = [worker.summary for worker in workers]
        on_ready(ReadyCluster(gateway.address, router.address, summaries))
        signal.signal(signal.SIGTERM, lambda *_: _wind_down(launcher, config.timeouts))
        keep_running(launcher)


def _with_secret(config: ClusterConfig) -> Security:
    """The services show each other a key if clients need one, or if they meet on a network."""
    security = config.security
    if (security.has_client_keys or config.runtime.ray) and not security.secret:
        return replace(security, secret=secrets.token_hex(16))
    return security


def _check_ports(config: ClusterConfig) -> None:
    """Reports a busy port now, and not after a download."""
    with (
        listen(config.host, config.port, "--port"),
        listen(config.host, config.grpc_port, "--grpc-port"),
    ):
        pass


def configure_workers(config: ClusterConfig, gpus_by_worker: list[list[Gpu]]) -> list[WorkerConfig]:
    """Gives each worker its devices. Workers that share a GPU divide its memory."""
    workers_on_gpu = Counter(gpu for gpus in gpus_by_worker for gpu in gpus)
    _warn_if_collectives_share_gpus(gpus_by_worker)
    worker_configs = []
    for (role, layout), gpus in zip(config.workers, gpus_by_worker, strict=True):
        sharing_workers = max((workers_on_gpu[gpu] for gpu in gpus), default=1)
        utilization = config.engine.gpu_memory_utilization / sharing_workers
        devices = ",".join(str(gpu.index) for gpu in gpus) or "cpu"
        worker_configs.append(
            replace(
                _worker_config(config, role, layout),
                host_ranks=sum(config.rank_counts),
                engine=replace(config.engine, gpu_memory_utilization=utilization),
                runtime=replace(config.runtime, devices=devices),
            )
        )
    return worker_configs


def _worker_config(config: ClusterConfig, role: Role, layout: Layout) -> WorkerConfig:
    return WorkerConfig(
        role=role,
        model=config.model,
        hub=config.hub,
        logs=config.logs,
        layout=layout,
        engine=config.engine,
        runtime=config.runtime,
        targets=config.targets,
        # Workers listen on loopback, or on Ray's own network, so they do without TLS.
        security=Security(secret=config.security.secret),
        timeouts=config.timeouts,
    )


def _warn_if_collectives_share_gpus(gpus_by_worker: list[list[Gpu]]) -> None:
    workers_on_gpu = Counter(gpu.index for gpus in gpus_by_worker if len(gpus) > 1 for gpu in gpus)
    shared = sorted(index for index, workers in workers_on_gpu.items() if workers > 1)
    if shared:
        log.warning(
            "Workers of several ranks share GPU %s. A rank that waits in a collective keeps its "
            "GPU busy, so they may slow each other greatly. Use smaller layouts, or one worker "
            "with --prefill none.",
            ", ".join(map(str, shared)),
        )


def _find_and_check_model(
    config: ClusterConfig, workers: list[WorkerConfig], gpus_by_worker: list[list[Gpu]]
) -> None:
    """Downloads the model once for all the workers, unless one of them could not hold it."""
    # These imports are slow, and every command imports this module for `ClusterConfig`.
    from splitserve.checkpoint.find import find_model
    from splitserve.models.config import ModelConfig
    from splitserve.worker.host import Host

    def check_layouts(model_config: ModelConfig) -> None:
        for worker, gpus in zip(workers, gpus_by_worker, strict=True):
            host = Host(ranks=sum(config.rank_counts), runtime=worker.runtime, gpus=gpus)
            host.plan(model_config, worker.layout, worker.engine.for_role(worker.role))

    _, checkpoint = find_model(config.model, config.hub, check_layouts)
    check_layouts(checkpoint.config)


def _with_core_lending(workers: list[WorkerConfig]) -> list[WorkerConfig]:
    """Lets the workers lend each other their idle cores, where that can help."""
    # The ranks of a larger worker wait for each other, so none could go faster by itself.
    has_larger_worker = any(worker.layout.ranks > 1 for worker in workers)
    has_fixed_threads = any(worker.runtime.threads is not None for worker in workers)
    if has_larger_worker or has_fixed_threads or sys.platform != "linux":
        return workers
    busy_flags = make_busy_flags(len(workers))
    return [
        replace(worker, busy_flag=busy_flag)
        for worker, busy_flag in zip(workers, busy_flags, strict=True)
    ]


def _start_router(launcher: Launcher, config: ClusterConfig, inner_host: str | None) -> Child:
    """Starts the router, and waits until it listens. The other services call `inner_host`."""
    router_config = RouterConfig(
        host=config.host,
        grpc_port=config.grpc_port,
        wait_for_workers=len(config.workers),
        inner_host=inner_host or DEFAULT_HOST,
        inner_port=0 if inner_host else None,
        routing=config.routing,
        targets=config.targets,
        security=config.security,
        logs=config.logs,
        timeouts=config.timeouts,
    )
    router = launcher.start(router_command(router_config))
    launcher.wait_until_ready()

    # A restarted router must come back on the ports that it picked, and need not wait for all
    # the workers.
    restart_config = replace(
        router_config,
        grpc_port=_port_of(router.address),
        inner_port=_port_of(router.summary) if inner_host else None,
        wait_for_workers=0,
    )
    router.command_line = router_command(restart_config)
    return router


def _port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def _wind_down(launcher: Launcher, timeouts: Timeouts) -> NoReturn:
    """Lets the gateway finish its streams, and then stops the cluster as Ctrl-C does."""
    for gateway in launcher.children_running("gateway"):
        gateway.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            gateway.process.wait(timeouts.drain_timeout + 1)
    raise KeyboardInterrupt
