"""Turns the settings of `config` into flags, and declares those that only commands have."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, is_dataclass
from decimal import Decimal
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, BadParameter, Option

from splitserve.config import (
    DEFAULT_ROUTER,
    DEFAULT_URL,
    MAX_PORT,
    ApiKey,
    CaCerts,
    Flag,
)
from splitserve.errors import UserError
from splitserve.kernels.sizes import parse_bytes
from splitserve.launch.command_line import flag_name
from splitserve.layout import Layout

Command = Callable[..., None]

Model = Annotated[
    str | None, Argument(help="A Hugging Face name or a folder. Without it, the demo model.")
]
Routers = Annotated[
    list[str] | None,
    Option(help="A router's HOST:PORT. Repeat it, or use commas.", show_default=DEFAULT_ROUTER),
]
WorkerId = Annotated[str, Argument(help="Its id, as `splitserve status` shows it.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
# The launcher passes a child the socket to report on.
LauncherFd = Annotated[int | None, Option(hidden=True)]

_COUNT_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}
# A count may have a fraction only if it has a unit.
_COUNT = re.compile(r"(?P<number>\d{1,15}(?:\.\d+(?=[kKmMgG]))?)(?P<unit>[kKmMgG]?)")


def parse_count(text: str | int) -> int:
    """Reads a count as vLLM does, so 32k is 32,000 and 32K is 32,768."""
    match = _COUNT.fullmatch(str(text).strip())
    count = int(Decimal(match["number"]) * _COUNT_UNITS[match["unit"]]) if match else 0
    if count < 1:
        raise BadParameter(f"{text!r} is not a positive count, such as 4096, 32k or 32K.")
    return count


def parse_size(text: str | int) -> int:
    if size := parse_bytes(str(text)):
        return size
    raise BadParameter(f"{text!r} is not a size with its unit, such as 64MiB or 2TB.")


def parse_number_or_auto(text: str | int) -> int | None:
    if str(text).strip().lower() == "auto":
        return None
    with contextlib.suppress(ValueError):
        if int(text) >= 0:
            return int(text)
    raise BadParameter(f"{text!r} is neither auto nor a whole number from 0 up.")


def _vllm_option(help_text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel="As in vLLM", **settings)


@dataclass(frozen=True)
class GatewayFlags:
    """How a command reaches the gateway of a running cluster."""

    url: Annotated[str, Option(help="The gateway's address.")] = DEFAULT_URL
    api_key: ApiKey = None
    ssl_ca_certs: CaCerts = None


@dataclass(frozen=True)
class StartFlags:
    """`launch_line` takes these flags in before Typer parses, so here they only give the help."""

    config_file: Annotated[
        str | None, Option("--config", help="A YAML file of flags. Those given here go before it.")
    ] = None


@dataclass(frozen=True)
class ModelStartFlags(StartFlags):
    model_flag: Annotated[str | None, Option("--model", help="The same as MODEL.")] = None


@dataclass(frozen=True)
class VllmFlags:
    """vLLM's way to give a layout, which lets its command lines be reused."""

    tensor_parallel_size: Annotated[
        int | None, _vllm_option("tp", "--tensor-parallel-size", "-tp", min=1)
    ] = None
    pipeline_parallel_size: Annotated[
        int | None, _vllm_option("pp", "--pipeline-parallel-size", "-pp", min=1)
    ] = None
    data_parallel_size: Annotated[
        int | None, _vllm_option("dp", "--data-parallel-size", "-dp", min=1)
    ] = None
    enable_expert_parallel: Annotated[
        bool, _vllm_option("With those sizes, ep is dp x tp, not 1.", "--enable-expert-parallel")
    ] = False
    trust_remote_code: Annotated[
        bool, _vllm_option("Ignored: no code in a checkpoint is run.", "--trust-remote-code")
    ] = False

    def layout(self, given: str | None, flag: str) -> Layout:
        """Makes a layout from these sizes, or else from the text that was given with `flag`."""
        sizes = {
            "tp": self.tensor_parallel_size,
            "pp": self.pipeline_parallel_size,
            "dp": self.data_parallel_size,
        }
        terms = [f"{name}={size}" for name, size in sizes.items() if size]
        if not terms:
            return Layout.parse(given or "tp=1")
        if given:
            raise UserError(f"Give a layout with {flag} or with vLLM's parallel sizes, not both.")
        if not self.enable_expert_parallel:
            terms.append("ep=1")
        return Layout.parse(",".join(terms))


def with_flag_groups(command: Command, without: Collection[str] = ()) -> Command:
    """Shows Typer a flag for each annotated field of a command's dataclass parameters.

    Nested dataclasses count too. Other fields, and those named in `without`, keep their defaults.
    """
    declared = list(inspect.signature(command).parameters.values())
    flat = [_for_typer(parameter) for parameter in _flatten(declared, without)]

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        command(**_regroup(declared, values))

    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped


def _fields_of(group: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(group).parameters.values())


def _flatten(
    parameters: list[inspect.Parameter], without: Collection[str]
) -> Iterator[inspect.Parameter]:
    for parameter in parameters:
        if is_dataclass(parameter.annotation):
            yield from _flatten(_fields_of(parameter.annotation), without)
        elif get_origin(parameter.annotation) is Annotated and parameter.name not in without:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _regroup(parameters: list[inspect.Parameter], values: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `_flatten`: gives each parameter its value, building the dataclasses."""
    arguments = {}
    for parameter in parameters:
        kind = parameter.annotation
        if is_dataclass(kind) and isinstance(kind, type):
            arguments[parameter.name] = kind(**_regroup(_fields_of(kind), values))
        elif get_origin(kind) is Annotated and parameter.name in values:
            arguments[parameter.name] = values[parameter.name]
    return arguments


def _for_typer(parameter: inspect.Parameter) -> inspect.Parameter:
    """Replaces a `Flag` annotation with the `Option` that Typer understands."""
    kind, flag = get_args(parameter.annotation)
    if not isinstance(flag, Flag):
        return parameter
    # Naming a boolean's flag keeps Typer from adding a --no- form of it.
    names = [flag_name(parameter.name)] if kind is bool else []
    option = Option(
        *names,
        help=flag.help,
        rich_help_panel=flag.panel,
        min=flag.min,
        max=flag.max,
        show_default=flag.default_text or True,
        hidden=flag.is_hidden,
        case_sensitive=False,
        **_parser_of(flag),
    )
    return parameter.replace(annotation=Annotated[kind, option])


def _parser_of(flag: Flag) -> dict[str, Any]:
    if flag.is_count:
        return {"parser": parse_count, "metavar": "COUNT"}
    if flag.is_size:
        return {"parser": parse_size, "metavar": "SIZE"}
    if flag.may_be_auto:
        return {"parser": parse_number_or_auto, "metavar": "N|auto"}
    return {}


def router_addresses(given: list[str] | None) -> tuple[str, ...]:
    """Reads --router, which may be repeated and may hold commas. Duplicates are dropped."""
    addresses = [part.strip() for text in given or [DEFAULT_ROUTER] for part in text.split(",")]
    for address in addresses:
        host, _, port = address.rpartition(":")
        has_host = host and "/" not in host
        has_port = port.isdecimal() and 0 < int(port) <= MAX_PORT
        if not (has_host and has_port):
            raise UserError(f"--router {address!r} should be HOST:PORT, such as {DEFAULT_ROUTER}.")
    return tuple(dict.fromkeys(addresses))
