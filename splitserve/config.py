"""Every setting of the services, each declared once.

A field that is annotated with a `Flag` is also a command-line flag, named after the field, and a
`SPLITSERVE_*` variable. `cli/flags.py` makes those from the declarations here.
"""

import json
import math
import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from splitserve.errors import UserError
from splitserve.layout import Layout

DEFAULT_HOST = "127.0.0.1"
MAX_PORT = 65535
DEFAULT_PORT = 8000
DEFAULT_GRPC_PORT = 50051
DEFAULT_MASTER_PORT = 29500
DEFAULT_ROUTER = f"{DEFAULT_HOST}:{DEFAULT_GRPC_PORT}"
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
# This size of a step suits CPUs. `Backend.with_defaults` raises it for a GPU.
SMALL_STEP_TOKENS = 1024

Role = Literal["prefill", "decode"]
DType = Literal["bfloat16", "float32"]
Quantisation = Literal["int8", "int4"]
CacheDType = Literal["bfloat16", "float32", "fp8"]
TransportName = Literal["auto", "ucx", "tcp", "rdma", "libfabric"]
KernelChoice = Literal["auto", "native", "reference", "triton"]
LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
RoutingPolicyName = Literal["cache-aware", "round-robin"]


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    help: str | None = None
    panel: str | None = None
    min: float | None = None
    max: float | None = None
    # The default in words, where its value would say little.
    default_text: str | None = None
    # The value is a positive count that may have a suffix, as in 32k.
    is_count: bool = False
    # The value is a number of bytes with its unit, as in 64MiB.
    is_size: bool = False
    # The value is a whole number, or the word auto, which is read as None.
    may_be_auto: bool = False
    # Only splitserve's own launcher passes this flag.
    is_hidden: bool = False


Host = Annotated[str, Flag("The address to listen on.")]
Port = Annotated[int, Flag("The HTTP port; 0 picks a free one.", min=0, max=MAX_PORT)]
GrpcPort = Annotated[int, Flag("The gRPC port; 0 picks a free one.", min=0, max=MAX_PORT)]
MetricsPort = Annotated[
    int | None,
    Flag(
        "Serve this process's /metrics, /live and /health there, with no key.",
        "Logs",
        min=1,
        max=MAX_PORT,
    ),
]
ApiKey = Annotated[str | None, Flag("The key that clients show, as a bearer token.", "Security")]
CaCerts = Annotated[
    Path | None, Flag("Call with TLS, trusting the certificates in this file.", "Security")
]
KernelCache = Annotated[
    Path | None, Flag("A folder for compiled GPU kernels.", default_text="under /var/tmp")
]


@dataclass(frozen=True)
class LogConfig:
    log_format: Annotated[LogFormat, Flag("json is one object a line.", "Logs")] = "text"
    log_level: Annotated[LogLevel, Flag("Lines below this level are left out.", "Logs")] = "info"
    disable_log_requests: Annotated[bool, Flag("Log no line for each request.", "Logs")] = False
    otlp_traces_endpoint: Annotated[
        str | None,
        Flag("An OpenTelemetry collector, such as grpc://host:4317, to send traces to.", "Logs"),
    ] = None

    def __post_init__(self) -> None:
        endpoint = self.otlp_traces_endpoint
        if endpoint and not re.fullmatch(r"((grpc|https?)://)?[\w.:\[\]-]+(/\w\S*|/)?", endpoint):
            raise UserError(
                f"--otlp-traces-endpoint {endpoint!r} is not an address such as grpc://host:4317 "
                "or http://host:4318/v1/traces."
            )


@dataclass(frozen=True)
class HubConfig:
    """How a model that is no folder is fetched from Hugging Face."""

    revision: Annotated[
        str | None, Flag("The model's branch, tag or commit.", "Hub", default_text="main")
    ] = None
    download_dir: Annotated[
        Path | None, Flag("A folder for downloads.", "Hub", default_text="Hugging Face's cache")
    ] = None


@dataclass(frozen=True)
class EngineConfig:
    """The settings that size a worker's steps and memory. `splitserve plan` takes these too."""

    dtype: Annotated[
        Literal["auto", DType], Flag("The weights' type; auto is as stored.", "Memory")
    ] = "auto"
    quantization: Annotated[
        Quantisation | None,
        Flag("Round the weights to 8 or 4 bits as they load.", "Memory", default_text="as stored"),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", CacheDType], Flag("The KV cache's type; auto is --dtype.", "Memory")
    ] = "auto"
    kv_cache_tokens: Annotated[
        int | None,
        Flag("KV cache size of a worker.", "Memory", default_text="from memory", is_count=True),
    ] = None
    block_size: Annotated[int, Flag("Tokens in a cache block.", "Memory", min=1, max=1024)] = 16
    max_model_len: Annotated[
        int | None,
        Flag(
            "Most tokens in a prompt and its answer.",
            "Memory",
            default_text="the model's",
            is_count=True,
        ),
    ] = None
    max_num_seqs: Annotated[int, Flag("Most sequences running at once.", "Memory", min=1)] = 256
    max_num_batched_tokens: Annotated[
        int | None,
        Flag(
            "Most tokens in one step.",
            "Memory",
            default_text=f"{SMALL_STEP_TOKENS} on CPUs, more on GPUs",
            is_count=True,
        ),
    ] = None
    prompt_tokens_beside_decodes: Annotated[
        int | None,
        Flag(
            "Most prompt tokens in a step that also decodes.",
            "Engine",
            default_text="as many as there is time for",
            is_count=True,
        ),
    ] = None
    redundant_experts: Annotated[
        int, Flag("Extra copies of the busiest experts, in each layer (EPLB).", "Memory", min=0)
    ] = 0
    gpu_memory_utilization: Annotated[
        float, Flag("The share of a GPU's memory to use.", "Memory", min=0.01, max=1)
    ] = 0.9
    enforce_eager: Annotated[bool, Flag("Capture no graphs of decode steps.", "Memory")] = False
    speculative_tokens: Annotated[
        int, Flag("Tokens to draft for each step. Give prefill the same.", "Engine", min=0, max=16)
    ] = 0
    speculative_method: Annotated[
        Literal["auto", "mtp", "lookup"],
        Flag("auto drafts with the MTP layer if there is one, else by prompt lookup.", "Engine"),
    ] = "auto"
    # This is no flag: `for_role` sets it.
    role: Role = "decode"

    def __post_init__(self) -> None:
        if 1 in (self.kv_cache_tokens, self.max_model_len):
            raise UserError("--kv-cache-tokens and --max-model-len must be at least 2.")

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return self.max_num_batched_tokens or SMALL_STEP_TOKENS

    @property
    def max_decode_rows(self) -> int:
        """The most rows in a step that only decodes. Each draft token has a row of its own."""
        rows = self.max_num_seqs * (1 + self.speculative_tokens)
        return min(rows, self.step_tokens)

    @property
    def captures_graphs(self) -> bool:
        """Prefill never decodes, so it has no use for graphs."""
        return self.role == "decode" and not self.enforce_eager

    def for_role(self, role: Role) -> Self:
        return replace(self, role=role)

    def weight_dtype(self, stored_dtype: str) -> DType:
        """Resolves --dtype for a checkpoint whose config names `stored_dtype`."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if stored_dtype == "bfloat16" else "float32"

    def cache_dtype(self, stored_dtype: str) -> CacheDType:
        """Resolves --kv-cache-dtype for a checkpoint whose config names `stored_dtype`."""
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        return self.weight_dtype(stored_dtype)


@dataclass(frozen=True)
class TierConfig:
    """Where a worker keeps blocks beside its KV cache."""

    host_cache: Annotated[
        int | None,
        Flag("Host memory for each worker's cache blocks, such as 200GiB.", "Cache", is_size=True),
    ] = None
    disk_cache: Annotated[
        Path | None, Flag("A folder for cache blocks, which workers may share.", "Cache")
    ] = None
    disk_cache_size: Annotated[
        int | None,
        Flag(
            "The most that all workers together keep in that folder.",
            "Cache",
            default_text="a tenth of its file system",
            is_size=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.disk_cache_size and not self.disk_cache:
            raise UserError("--disk-cache-size needs --disk-cache.")


@dataclass(frozen=True)
class WeightCacheConfig:
    """Where the CPU workers of a host share their packed weights."""

    weight_cache: Annotated[
        str | None,
        Flag(
            "A local folder through which CPU workers share their weights, or none.",
            "Cache",
            default_text="~/.cache/splitserve/weights",
        ),
    ] = None
    weight_cache_size: Annotated[
        int | None,
        Flag(
            "The most that all workers together keep in that folder.",
            "Cache",
            default_text="a tenth of its file system",
            is_size=True,
        ),
    ] = None

    @property
    def folder(self) -> Path | None:
        if self.weight_cache == "none":
            return None
        return Path(self.weight_cache or user_cache() / "weights").expanduser()


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "splitserve"


@dataclass(frozen=True)
class RuntimeConfig:
    """What a worker computes on and how it moves blocks. `splitserve up` passes these on."""

    expert_load: Annotated[
        Path | None, Flag("Counts from `splitserve expert-load`, to place experts by.", "Engine")
    ] = None
    rank_timeout: Annotated[
        float, Flag("Seconds in one layer after which a rank counts as hung.", "Engine", min=1)
    ] = 60
    local_prefill_tokens: Annotated[
        int | None,
        Flag(
            "Decode prefills by itself below this many uncached tokens; auto is by predicted time.",
            "Engine",
            default_text="auto",
            may_be_auto=True,
        ),
    ] = None
    transport: Annotated[
        TransportName, Flag("What carries cache blocks; auto is UCX if it is installed.", "Engine")
    ] = "auto"
    kernels: Annotated[
        KernelChoice,
        Flag("reference is plain torch; triton on a CPU is interpreted. Both are slow.", "Engine"),
    ] = "auto"
    kernel_cache: KernelCache = None
    devices: Annotated[
        str | None,
        Flag("GPUs, such as 0,1,2,3, or cpu.", "Engine", default_text="the visible GPUs"),
    ] = None
    threads: Annotated[
        int | None,
        Flag(
            "CPU threads for each rank.",
            "Engine",
            min=1,
            max=1024,
            default_text="a share of the cores",
        ),
    ] = None
    ray: Annotated[
        str | None,
        Flag("Place the ranks on the Ray cluster at this HOST:PORT, or auto.", "Several hosts"),
    ] = None
    tiers: TierConfig = TierConfig()
    weights: WeightCacheConfig = WeightCacheConfig()


@dataclass(frozen=True)
class LatencyTargets:
    """Workers size their steps by these, and routers place and refuse requests."""

    target_ttft_ms: Annotated[
        float | None,
        Flag("Time to first token. A request that would wait too long for it gets 429.", "Targets"),
    ] = None
    target_itl_ms: Annotated[
        float | None,
        Flag("Time between tokens. Prompts get what streams leave of it.", "Targets"),
    ] = None

    def __post_init__(self) -> None:
        targets = {"--target-ttft-ms": self.target_ttft_ms, "--target-itl-ms": self.target_itl_ms}
        for flag, target in targets.items():
            if target is not None and not 0 < target < math.inf:
                raise UserError(
                    f"{flag} should be a positive number of milliseconds, not {target}."
                )

    @property
    def ttft_seconds(self) -> float:
        return (self.target_ttft_ms or math.inf) / 1000

    @property
    def itl_seconds(self) -> float:
        return (self.target_itl_ms or math.inf) / 1000


@dataclass(frozen=True)
class RoutingConfig:
    """How a router names the model, places requests and sheds load."""

    served_model_name: Annotated[
        list[str] | None,
        Flag("A name in the API. If repeated, replies give the first.", default_text="MODEL"),
    ] = None
    chat_template: Annotated[
        str | None, Flag("A Jinja file, or a template itself, to replace the model's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, Flag('Variables for the chat template, such as {"thinking": true}.')
    ] = None
    allow_control_tokens: Annotated[
        bool, Flag("Markers such as <|im_end|> in any message become control tokens.")
    ] = False
    routing_policy: Annotated[RoutingPolicyName, Flag("How workers are chosen.")] = "cache-aware"
    redis: Annotated[
        str | None, Flag("A URL, such as redis://host:6379, that routers share state through.")
    ] = None
    redis_namespace: Annotated[str, Flag("Keeps clusters on one Redis apart.")] = "default"
    cluster_name: Annotated[
        str, Flag("A label in the metrics, for clusters that serve one model.", default_text="none")
    ] = ""
    max_queued_requests: Annotated[
        int, Flag("Requests that may wait for a first token; more get 429.", min=1)
    ] = 2048
    stall_timeout: Annotated[
        float, Flag("Seconds without a token after which a request fails.", min=1)
    ] = 600

    def __post_init__(self) -> None:
        _parse_template_defaults(self.default_chat_template_kwargs)

    @property
    def template_defaults(self) -> dict[str, Any]:
        return _parse_template_defaults(self.default_chat_template_kwargs)


def _parse_template_defaults(text: str | None) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(variables := json.loads(text or "{}"), dict):
            return variables
    raise UserError(
        "--default-chat-template-kwargs should be a JSON object, such as '{\"thinking\": true}'."
    )


@dataclass(frozen=True)
class HttpConfig:
    """How the gateway meets browsers and proxies."""

    allowed_origins: Annotated[
        list[str] | None,
        Flag("An origin whose pages may call the API, * for any, or a JSON list of them.", "HTTP"),
    ] = None
    root_path: Annotated[
        str | None, Flag("The path under which a proxy serves the API, such as /llm.", "HTTP")
    ] = None

    def __post_init__(self) -> None:
        for origin in self.origins:
            if not re.fullmatch(r"\*|null|[\w+.-]+://[^/\s*]+", origin):
                raise UserError(
                    f"--allowed-origins has {origin!r}, which is neither * nor an origin such as "
                    "https://chat.example.com or http://localhost:3000."
                )

    @property
    def origins(self) -> list[str]:
        """Browsers send an origin in lower case, and with no slash at its end."""
        listed = []
        for text in self.allowed_origins or []:
            try:
                listed += json.loads(text)
            except (ValueError, TypeError):
                listed += text.split(",")
        return [str(origin).strip().lower().removesuffix("/") for origin in listed]

    @property
    def prefix(self) -> str:
        """The root path with a slash before it and none after, or else an empty string."""
        return f"/{(self.root_path or '').strip('/')}".rstrip("/")


@dataclass(frozen=True)
class Security:
    """Keys and TLS files. Values that cannot work are refused when this is made."""

    api_key: Annotated[
        list[str] | None,
        Flag("A key that clients show, as a bearer token. It may be repeated.", "Security"),
    ] = None
    tenants: Annotated[
        Path | None, Flag("A YAML file of tenants, with their keys, shares and limits.", "Security")
    ] = None
    secret: Annotated[
        str | None, Flag("The key that the services show each other.", "Security")
    ] = None
    ssl_certfile: Annotated[
        Path | None, Flag("Listen with TLS, with this certificate.", "Security")
    ] = None
    ssl_keyfile: Annotated[Path | None, Flag("The certificate's private key.", "Security")] = None
    ssl_ca_certs: CaCerts = None

    def __post_init__(self) -> None:
        for key in self.api_key or []:
            _check_key("--api-key", key)
        _check_key("--secret", self.secret)
        if self.ssl_keyfile and not self.ssl_certfile:
            raise UserError("--ssl-keyfile needs --ssl-certfile.")
        try:
            if self.ssl_certfile:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                ssl.create_default_context(cafile=self.ssl_ca_certs)
        except OSError as error:
            raise UserError(
                f"The TLS files cannot be used ({error.strerror}). --ssl-certfile, --ssl-keyfile "
                "and --ssl-ca-certs take PEM files, and the key must be the certificate's own."
            ) from None

    @classmethod
    def of_client(cls, api_key: str | None, ssl_ca_certs: Path | None) -> Self:
        return cls(None if api_key is None else [api_key], ssl_ca_certs=ssl_ca_certs)

    @property
    def has_client_keys(self) -> bool:
        return bool(self.api_key or self.tenants)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata, or HTTP header, that a service sends with its calls."""
        key = self.secret or next(iter(self.api_key or []), None)
        return (("authorization", f"Bearer {key}"),) if key else ()


def _check_key(flag: str, key: str | None) -> None:
    if key is None:
        return
    if not key or not all("!" <= character <= "~" for character in key):
        raise UserError(f"{flag} must be printable ASCII with no spaces, and not empty.")


@dataclass(frozen=True)
class Timeouts:
    """How long the services wait for each other, in seconds. Tests pass in shorter ones."""

    # A caller pings its peer this often, and a server half as often.
    ping_interval: float = 1
    # A caller gives up on an unanswered ping soon, because it has a stream to rescue.
    caller_ping: float = 3
    # A server only has memory to free, and its clients may be far away.
    server_ping: float = 8
    # A caller pauses at most this long between attempts to connect to a peer that is down.
    reconnect: float = 1

    # Routers probe workers, and gateways probe routers, to find one whose Python hangs.
    probe_interval: float = 0.5
    probe: float = 2
    # A gateway looks up its routers' names, and asks each router what it serves, this often.
    router_discovery: float = 1
    # A router keeps a silent worker that it knows only through Redis for at most this long.
    silent_remote_member: float = 60
    # A router leaves another router's worker alone for this long if their models differ.
    refused_remote_member: float = 60

    # A router exchanges its state with Redis this often, and a fifth as often while that fails.
    redis_sync_interval: float = 0.1
    # One such exchange may take this long.
    redis_sync: float = 3
    # What a router publishes in Redis expires after this long, unless the router renews it.
    redis_expiry: float = 4

    # A router waits this long for another decode worker, which lets `up` restart a small one.
    spare_worker: float = 20
    # A gateway waits this long to resume a stream, which lets a lone router be restarted.
    spare_router: float = 15
    # During that wait, a gateway pauses this long each time that it has tried every router.
    router_retry_interval: float = 0.5
    # A gateway gives a router this long to answer a call that is not a stream.
    router_call: float = 15
    # A router that takes longer than this to give its metrics is left out of them.
    router_metrics: float = 3
    # An HTTP connection stays open this long after a response. That is longer than clients and
    # load balancers keep theirs, because a request that is sent just as it closes is lost.
    idle_connection: float = 75
    # An HTTP connection is closed once it has gone this long with no whole request and no progress.
    request_silence: float = 30
    # A stream that has had nothing to say for this long sends a keep-alive, if its API has them.
    keep_alive: float = 5
    # An HTTP client that takes nothing from its stream for this long has vanished.
    unread_stream: float = 300

    # A reader waits this long to reach a lender, the lookup of its name included.
    lease_connect: float = 4
    # Decode waits this long for prefill's next message. It is less than --stall-timeout, so that
    # there is time left to recompute the prompt.
    lease_silence: float = 240
    # A lender that computes nothing has this long for each of its messages.
    loan_silence: float = 15
    # A file of the disk tier that is not read in this time is a miss.
    disk_read: float = 10
    # One read of announced blocks may take this long.
    block_read: float = 30
    # Requests stop waiting for the blocks of an abandoned read once it has lasted this long.
    stuck_read: float = 3
    # A worker stops once such reads have held most of its cache for this long.
    full_quarantine: float = 60

    # By default, Kubernetes allows a pod 30 s to leave.
    drain_timeout: Annotated[
        float, Flag("Seconds for which a service that is told to leave goes on with its work.")
    ] = 25
    # A draining worker stays this long after its last request, so every router's probe hears of it.
    drain_notice: float = 1
    # After moving its streams away, it stays until none has pulled from it for this long.
    handover_quiet: float = 2
    # Lending to those streams and writing to disk may each keep it for this long at most.
    handover: float = 20

    def __post_init__(self) -> None:
        if not 0 <= self.drain_timeout < math.inf:
            raise UserError(
                f"--drain-timeout should be 0 or more seconds, not {self.drain_timeout}."
            )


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
    hub: HubConfig = HubConfig()
    layout: Layout = field(default_factory=Layout)
    routers: tuple[str, ...] = (DEFAULT_ROUTER,)
    host: Host = DEFAULT_HOST
    grpc_port: GrpcPort = 0
    metrics_port: MetricsPort = None
    nodes: NodeConfig = NodeConfig()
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
    engine: EngineConfig = EngineConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    targets: LatencyTargets = LatencyTargets()
    security: Security = Security()
    logs: LogConfig = LogConfig()
    timeouts: Timeouts = Timeouts()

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
    routing: RoutingConfig = RoutingConfig()
    targets: LatencyTargets = LatencyTargets()
    security: Security = Security()
    logs: LogConfig = LogConfig()
    timeouts: Timeouts = Timeouts()


@dataclass(frozen=True)
class GatewayConfig:
    """Everything that `run_gateway` needs."""

    routers: tuple[str, ...] = (DEFAULT_ROUTER,)
    host: Host = DEFAULT_HOST
    port: Port = DEFAULT_PORT
    metrics_port: MetricsPort = None
    http: HttpConfig = HttpConfig()
    security: Security = Security()
    logs: LogConfig = LogConfig()
    timeouts: Timeouts = Timeouts()


@dataclass(frozen=True)
class ClusterConfig:
    """Everything that `run_cluster` needs. All the workers get the same settings."""

    # A Hugging Face name or a folder. None is the demo model.
    model: str | None = None
    hub: HubConfig = HubConfig()
    # The role and the layout of each worker.
    workers: tuple[tuple[Role, Layout], ...] = (("prefill", Layout()), ("decode", Layout()))
    host: Host = DEFAULT_HOST
    port: Port = DEFAULT_PORT
    grpc_port: GrpcPort = DEFAULT_GRPC_PORT
    http: HttpConfig = HttpConfig()
    routing: RoutingConfig = RoutingConfig()
    engine: EngineConfig = EngineConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    targets: LatencyTargets = LatencyTargets()
    security: Security = Security()
    logs: LogConfig = LogConfig()
    timeouts: Timeouts = Timeouts()

    @property
    def rank_counts(self) -> list[int]:
        return [layout.ranks for _, layout in self.workers]
