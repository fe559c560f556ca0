"""Flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from splitserve.config import CacheDTypeChoice, DraftChoice, DTypeChoice, EngineConfig
from splitserve.errors import UserError
from splitserve.router.policy import PolicyName
from splitserve.rpc.security import Security
from splitserve.telemetry.logs import LogFormat, set_up_logging
from splitserve.worker.settings import KernelChoice, TransportName

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_GRPC_PORT = 50051
DEFAULT_ROUTER = f"{DEFAULT_HOST}:{DEFAULT_GRPC_PORT}"
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"

Model = Annotated[
    str | None, Argument(help="A Hugging Face name or a folder. Without it, the demo model.")
]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The HTTP port; 0 picks a free one.")]
GrpcPort = Annotated[int, Option(min=0, max=65535, help="The gRPC port; 0 picks a free one.")]
Routers = Annotated[
    list[str] | None,
    Option(help="A router's HOST:PORT. Repeat it, or use commas.", show_default=DEFAULT_ROUTER),
]
KernelCache = Annotated[
    Path | None, Option(help="A folder for compiled GPU kernels.", show_default="under /var/tmp")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
LauncherFd = Annotated[int | None, Option(hidden=True)]


def parse_count(text: str | int) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}
    count = re.fullmatch(r"(\d{1,15}(?:\.\d+(?=[kKmMgG]))?)([kKmMgG]?)", str(text).strip())
    if not count or (value := int(Decimal(count[1]) * units[count[2]])) < 1:
        raise BadParameter(f"{text!r} is not a positive count, such as 4096, 32k or 32K.")
    return value


def _tokens(text: str, **settings: Any) -> Any:
    return _memory(text, parser=parse_count, metavar="COUNT", **settings)


def _secure(text: str) -> Any:
    return Option(help=text, rich_help_panel="Security")


def _vllm(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="As in vLLM", **settings)


def _engine(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel="Engine", **settings)


def _memory(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel="Memory", **settings)


@dataclass(frozen=True)
class MemoryFlags:
    dtype: Annotated[DTypeChoice, _memory("The weights' type; auto is as stored.")] = "auto"
    kv_cache_dtype: Annotated[CacheDTypeChoice, _memory("The cache's type; auto is --dtype.")] = (
        "auto"
    )
    kv_cache_tokens: Annotated[
        int | None, _tokens("Cache size for each cluster.", show_default="from free memory")
    ] = None
    block_size: Annotated[int, _memory("Tokens in a cache block.", min=1, max=1024)] = 16
    max_model_len: Annotated[
        int | None,
        _tokens("Most tokens in a prompt and its answer.", show_default="the model's"),
    ] = None
    max_num_seqs: Annotated[int, _memory("Most sequences running at once.", min=1)] = 256
    max_num_batched_tokens: Annotated[int, _tokens("Most tokens in one step.")] = 1024
    redundant_experts: Annotated[
        int, _memory("Extra copies of the busiest experts, in each layer.", min=0)
    ] = 0
    gpu_memory_utilization: Annotated[
        float, _memory("The share of a GPU's memory to use.", min=0.01, max=1)
    ] = 0.9
    enforce_eager: Annotated[
        bool, Option("--enforce-eager", help="Replay no recorded steps.", rich_help_panel="Memory")
    ] = False
    speculative_tokens: Annotated[
        int, _engine("Tokens to draft for each step. Give prefill the same.", min=0, max=16)
    ] = 0
    speculative_method: Annotated[
        DraftChoice, _engine("auto drafts with the MTP layer if there is one, else by lookup.")
    ] = "auto"

    def engine_config(self) -> EngineConfig:
        if 1 in (self.kv_cache_tokens, self.max_model_len):
            raise UserError("--kv-cache-tokens and --max-model-len must be at least 2.")
        return EngineConfig(**vars(self))


@dataclass(frozen=True)
class EngineFlags:
    expert_load: Annotated[
        Path | None, _engine("Counts from `splitserve expert-load`, to place experts by.")
    ] = None
    rank_timeout: Annotated[
        float, _engine("Seconds in one layer after which a rank counts as hung.", min=1)
    ] = 60
    local_prefill_tokens: Annotated[
        int, _engine("Decode prefills by itself below this many uncached tokens.", min=0)
    ] = 16
    transport: Annotated[
        TransportName, _engine("What carries cache blocks; auto is UCX if it is installed.")
    ] = "auto"
    kernels: Annotated[
        KernelChoice,
        _engine("reference is plain torch; triton on a CPU is interpreted. Both are slow."),
    ] = "auto"
    kernel_cache: KernelCache = None
    devices: Annotated[
        str | None, _engine("GPUs, such as 0,1,2,3, or cpu.", show_default="the visible GPUs")
    ] = None
    threads: Annotated[
        int | None,
        _engine("CPU threads for each rank.", min=1, max=1024, show_default="a share of the cores"),
    ] = None


@dataclass(frozen=True)
class RouterFlags:
    served_model_name: Annotated[
        str | None, Option(help="The model's name in the API.", show_default="MODEL")
    ] = None
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or a template itself, to replace the model's.")
    ] = None
    routing_policy: Annotated[PolicyName, Option(help="How workers are chosen.")] = "cache-aware"
    redis: Annotated[
        str | None,
        Option(help="A URL, such as redis://host:6379, that routers share state through."),
    ] = None
    redis_namespace: Annotated[str, Option(help="Keeps clusters on one Redis apart.")] = "default"
    max_queued_requests: Annotated[
        int, Option(min=1, help="Requests that may wait for a first token; more get 429.")
    ] = 2048
    stall_timeout: Annotated[
        float, Option(min=1, help="Seconds without a token after which a request fails.")
    ] = 600


ApiKey = Annotated[str | None, _secure("The key that clients show, as a bearer token.")]
CaCerts = Annotated[Path | None, _secure("Call with TLS, trusting the certificates in this file.")]


@dataclass(frozen=True)
class ServiceFlags:
    secret: Annotated[str | None, _secure("The key that the services show each other.")] = None
    ssl_certfile: Annotated[Path | None, _secure("Listen with TLS, with this certificate.")] = None
    ssl_keyfile: Annotated[Path | None, _secure("The certificate's private key.")] = None
    log_format: Annotated[LogFormat, Option(help="json is one object a line.")] = "text"

    def start(self, name: str, api_key: str | None, ca_certs: Path | None) -> Security:
        set_up_logging(name, self.log_format)
        return Security(api_key, self.secret, self.ssl_certfile, self.ssl_keyfile, ca_certs)


@dataclass(frozen=True)
class GatewayFlags:
    """For commands that ask a running cluster."""

    url: Annotated[str, Option(help="The gateway's address.")] = DEFAULT_URL
    api_key: ApiKey = None
    ssl_ca_certs: CaCerts = None


@dataclass(frozen=True)
class VllmFlags:
    tensor_parallel_size: Annotated[
        int | None, _vllm("tp", "--tensor-parallel-size", "-tp", min=1)
    ] = None
    pipeline_parallel_size: Annotated[
        int | None, _vllm("pp", "--pipeline-parallel-size", "-pp", min=1)
    ] = None
    data_parallel_size: Annotated[int | None, _vllm("dp", "--data-parallel-size", "-dp", min=1)] = (
        None
    )
    enable_expert_parallel: Annotated[
        bool, _vllm("With those sizes, ep is dp x tp, not 1.", "--enable-expert-parallel")
    ] = False
    trust_remote_code: Annotated[
        bool, _vllm("Ignored: no code in a checkpoint is run.", "--trust-remote-code")
    ] = False

    def layout(self, given: str | None, flag: str) -> str:
        sizes = {
            "tp": self.tensor_parallel_size,
            "pp": self.pipeline_parallel_size,
            "dp": self.data_parallel_size,
        }
        terms = [f"{name}={size}" for name, size in sizes.items() if size]
        if not terms:
            return given or "tp=1"
        if given:
            raise UserError(f"Give a layout with {flag} or with vLLM's parallel sizes, not both.")
        return ",".join(terms if self.enable_expert_parallel else [*terms, "ep=1"])


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows each field of a command's dataclass parameters to Typer as a flag of its own."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in declared if is_dataclass(p.annotation)}
    flat = [p for p in declared if p.name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {p.name: p.annotation for p in flat}
    return grouped


def as_arguments(flags: MemoryFlags | EngineFlags | RouterFlags) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in vars(flags).items()
        if value is not None and value is not False
    ]


def router_addresses(given: list[str] | None) -> tuple[str, ...]:
    addresses = [part.strip() for text in given or [DEFAULT_ROUTER] for part in text.split(",")]
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UserError(f"--router {address!r} should be HOST:PORT, such as {DEFAULT_ROUTER}.")
    return tuple(dict.fromkeys(addresses))
