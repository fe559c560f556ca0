"""How requests are taken, placed and logged."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from splitserve.config.flag import (
    Flag,
)
from splitserve.errors import UserError

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
RoutingPolicyName = Literal["cache-aware", "round-robin"]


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
