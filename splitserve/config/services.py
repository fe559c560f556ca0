"""All the settings of each kind of process, put together."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from splitserve.config.engine import (
    EngineConfig,
    HubConfig,
    Role,
    RuntimeConfig,
)
from splitserve.config.flag import (
    DEFAULT_GRPC_PORT,
    DEFAULT_HOST,
    DEFAULT_PORT,
    DEFAULT_ROUTER,
    MAX_PORT,
    Flag,
    GrpcPort,
    Host,
    MetricsPort,
    Port,
)
from splitserve.config.security import Security
from splitserve.config.serving import (
    HttpConfig,
    LatencyTargets,
    LogConfig,
    RoutingConfig,
)
from splitserve.config.timeouts import Timeouts
from splitserve.errors import UserError
from splitserve.layout import Layout

DEFAULT_MASTER_PORT = 29500


@dataclass(frozen=True)
class NodeConfig:
    """A worker that spans hosts is started on each, with the same flags but for --node-rank."""

    nnodes: Annotated[int, Flag("The hosts that this worker spans.", "Several hosts", min=1)] = 1
    node_rank: Annotated[int, Flag("This host's number, from 0.", "Several hosts", min=0)] = 0
    master_addr: Annotated[str | None, Flag("The name or address of host 0.", "Several hosts")] = (
        None
    )
    master_port: Annotated[
        int, Flag("The port there at which the ranks meet.", "Several hosts", min=1, max=MAX_PORT)
    ] = DEFAULT_MASTER_PORT

    def check(self, layout: Layout) -> None:
        if self.node_rank >= self.nnodes:
            raise UserError(f"--node-rank {self.node_rank} needs --nnodes to be larger than that.")
        if self.nnodes > 1 and not self.master_addr:
            raise UserError("--nnodes needs --master-addr, the name or address of host 0.")
        if layout.ranks % self.nnodes:
            raise UserError(
                f"--nnodes {self.nnodes} does not divide the {layout.ranks} ranks of {layout}."
            )


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that `run_worker` needs."""

    role: Role = "decode"
    # A Hugging Face name or a folder. None is the demo model.
    model: str | None = None
    hub: HubConfig = field(default_factory=HubConfig)
    layout: Layout = field(default_factory=Layout)
    routers: tuple[str, ...] = (DEFAULT_ROUTER,)
    host: Host = DEFAULT_HOST
    grpc_port: GrpcPort = 0
    metrics_port: MetricsPort = None
    nodes: NodeConfig = field(default_factory=NodeConfig)
    advertise_host: Annotated[
        str | None, Flag("How other hosts reach this one.", default_text="--host, or its route out")
    ] = None
    ucx_devices: Annotated[
        str | None, Flag("Network devices for UCX, such as mlx5_0:1; one for each rank, or shared.")
    ] = None
    host_ranks: Annotated[
        int | None,
        Flag(
            "Ranks, of all workers, that share this host's cores and memory.",
            min=1,
            default_text="this worker's",
        ),
    ] = None
    own_container: Annotated[
        bool, Flag("This container's limits are for this worker alone, whatever --host-ranks says.")
    ] = False
    port_range: Annotated[
        str | None,
        Flag("The ports for transfers and for links between ranks, such as 51000-51099."),
    ] = None
    # Where this worker says that it is busy, among CPU workers that lend each other cores.
    busy_flag: Annotated[str | None, Flag(is_hidden=True)] = None
    engine: EngineConfig = field(default_factory=EngineConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    targets: LatencyTargets = field(default_factory=LatencyTargets)
    security: Security = field(default_factory=Security)
    logs: LogConfig = field(default_factory=LogConfig)
    timeouts: Timeouts = field(default_factory=Timeouts)

    def __post_init__(self) -> None:
        parse_port_range(self.port_range)

    @property
    def ports(self) -> range | None:
        return parse_port_range(self.port_range)


def parse_port_range(text: str | None) -> range | None:
    if not text:
        return None
    match = re.fullmatch(r"(\d{1,5})-(\d{1,5})", text.strip())
    if not (match and 0 < int(match[1]) <= int(match[2]) <= MAX_PORT):
        raise UserError(f"--port-range {text} is not a range of ports, such as 51000-51099.")
    return range(int(match[1]), int(match[2]) + 1)


@dataclass(frozen=True)
class RouterConfig:
    """Everything that `run_router` needs."""

    host: Host = DEFAULT_HOST
    grpc_port: GrpcPort = DEFAULT_GRPC_PORT
    metrics_port: MetricsPort = None
    wait_for_workers: Annotated[
        int, Flag("Report healthy only once this many workers have joined.", min=0)
    ] = 0
    # A second address, without TLS, for the services that `up` starts.
    inner_host: Annotated[str, Flag(is_hidden=True)] = DEFAULT_HOST
    inner_port: Annotated[int | None, Flag(is_hidden=True)] = None
    routing: RoutingConfig = field(default_factory=RoutingConfig)
    targets: LatencyTargets = field(default_factory=LatencyTargets)
    security: Security = field(default_factory=Security)
    logs: LogConfig = field(default_factory=LogConfig)
    timeouts: Timeouts = field(default_factory=Timeouts)


@dataclass(frozen=True)
class GatewayConfig:
    """Everything that `run_gateway` needs."""

    routers: tuple[str, ...] = (DEFAULT_ROUTER,)
    host: Host = DEFAULT_HOST
    port: Port = DEFAULT_PORT
    metrics_port: MetricsPort = None
    http: HttpConfig = field(default_factory=HttpConfig)
    security: Security = field(default_factory=Security)
    logs: LogConfig = field(default_factory=LogConfig)
    timeouts: Timeouts = field(default_factory=Timeouts)


@dataclass(frozen=True)
class ClusterConfig:
    """Everything that `run_cluster` needs. All the workers get the same settings."""

    # A Hugging Face name or a folder. None is the demo model.
    model: str | None = None
    hub: HubConfig = field(default_factory=HubConfig)
    # The role and the layout of each worker.
    workers: tuple[tuple[Role, Layout], ...] = (("prefill", Layout()), ("decode", Layout()))
    host: Host = DEFAULT_HOST
    port: Port = DEFAULT_PORT
    grpc_port: GrpcPort = DEFAULT_GRPC_PORT
    http: HttpConfig = field(default_factory=HttpConfig)
    routing: RoutingConfig = field(default_factory=RoutingConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    targets: LatencyTargets = field(default_factory=LatencyTargets)
    security: Security = field(default_factory=Security)
    logs: LogConfig = field(default_factory=LogConfig)
    timeouts: Timeouts = field(default_factory=Timeouts)

    @property
    def rank_counts(self) -> list[int]:
        return [layout.ranks for _, layout in self.workers]
