"""Turns a service's config into the command line and environment of a process that runs it.

This is the inverse of `cli/flags.py`. Settings that have no flag, such as most time-outs, do not
reach the process.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, get_args, get_origin

from splitserve.config import GatewayConfig, RouterConfig, WorkerConfig

_VARIABLE_PREFIX = "SPLITSERVE_"

# These settings may hold a key or a password. They travel as variables, because any user of the
# host can list a process's arguments.
_CONFIDENTIAL_SETTINGS = ("api_key", "secret", "redis")


@dataclass(frozen=True)
class CommandLine:
    """What it takes to run `splitserve COMMAND ARGUMENTS`."""

    command: str
    arguments: list[str]
    environment: Mapping[str, str] = field(default_factory=os.environ.copy, repr=False)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(flag: str) -> str:
    """The variable that stands in for a flag: SPLITSERVE_BLOCK_SIZE for --block-size."""
    return _VARIABLE_PREFIX + flag.lstrip("-").replace("-", "_").upper()


def router_command(config: RouterConfig) -> CommandLine:
    return _command_line("router", config, extra_arguments=[])


def gateway_command(config: GatewayConfig) -> CommandLine:
    return _command_line("gateway", config, _router_flags(config.routers))


def worker_command(config: WorkerConfig) -> CommandLine:
    arguments = [f"--layout={config.layout}", *_router_flags(config.routers)]
    if config.model is not None:
        # After "--", a folder whose name begins with a dash is not taken for a flag.
        arguments += ["--", config.model]
    return _command_line(config.role, config, arguments)


def _router_flags(routers: tuple[str, ...]) -> list[str]:
    return [f"--router={address}" for address in routers]


def _command_line(command: str, config: Any, extra_arguments: list[str]) -> CommandLine:
    # The config already reflects this process's SPLITSERVE_* variables, so they are dropped. If
    # they were inherited, every child of `up` would take SPLITSERVE_GRPC_PORT as its own port, and
    # a rank would find SPLITSERVE_TENSOR_PARALLEL_SIZE in conflict with its --layout.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_VARIABLE_PREFIX)
    }

    arguments = []
    for setting, value in _settings_with_flags(config):
        if value is None or value is False:
            continue
        flag = flag_name(setting)
        if setting in _CONFIDENTIAL_SETTINGS:
            is_list = isinstance(value, list)
            environment[variable_name(flag)] = "\n".join(value) if is_list else value
        elif value is True:
            arguments.append(flag)
        elif isinstance(value, list):
            arguments += [f"{flag}={item}" for item in value]
        else:
            arguments.append(f"{flag}={value}")
    return CommandLine(command, arguments + extra_arguments, environment)


def _settings_with_flags(config: Any) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each field that has a `Flag`, in nested configs too."""
    for setting in fields(config):
        value = getattr(config, setting.name)
        if is_dataclass(value):
            yield from _settings_with_flags(value)
        elif get_origin(setting.type) is Annotated:
            _, flag = get_args(setting.type)
            yield setting.name, f"{value}B" if flag.is_size and value else value
