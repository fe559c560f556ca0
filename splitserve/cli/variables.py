"""The SPLITSERVE_* variables, which stand in for flags.

All commands share them, and so does Kubernetes, so a value meant for one must not stop another.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from splitserve.launch.command_line import variable_name

# This turns a variable's text into its flag's value. None leaves the flag at its default.
Reader = Callable[[str], str | list[str] | None]

# Kubernetes gives a pod a variable such as NAME_PORT=tcp://10.0.0.1:80 for each Service.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


def add_variables(command: Any) -> None:
    """Lets every flag come from SPLITSERVE_ and its name, whichever command it belongs to."""
    for parameter in command.params:
        if getattr(parameter, "hidden", False):
            continue
        parameter.envvar = variable_name(max(parameter.opts, key=len))
        reader = _READERS.get(f"{command.name} {parameter.name}") or _READERS.get(parameter.name)
        if reader:
            parameter.value_from_envvar = partial(_read, parameter.envvar, reader)
    for subcommand in getattr(command, "commands", {}).values():
        add_variables(subcommand)


def _read(variable: str, reader: Reader, _context: object) -> str | list[str] | None:
    text = os.environ.get(variable)
    return reader(text) if text else None


def _unless_service_link(text: str) -> str | None:
    return None if _SERVICE_LINK.match(text) else text


def _kind_of_devices(text: str) -> str:
    """Workers take a list of GPUs, whereas a plan needs only to know that they are GPUs."""
    return "gpu" if re.fullmatch(r"(cuda:|[\d, ])+", text) else text


def _ignored(text: str) -> None:
    """The variable describes the load of `bench serve`, and must not make `plan` size a cluster."""


def _first_address(text: str) -> str:
    return re.split(r"[,\s]", text.strip())[0]


def _keys(text: str) -> list[str]:
    """Each line is a key. One with a space stays whole, so that it is refused and not halved."""
    return text.split("\n")


def _whole(text: str) -> list[str]:
    """Typer would split a repeatable flag's variable at spaces, which a value may have."""
    return [text]


# Each key is a setting, after a command's name if the reader is for that command alone.
_READERS: dict[str, Reader] = {
    "port": _unless_service_link,
    "grpc_port": _unless_service_link,
    "metrics_port": _unless_service_link,
    "master_port": _unless_service_link,
    "plan devices": _kind_of_devices,
    **{f"plan {setting}": _ignored for setting in ("rate", "input_len", "output_len")},
    "chat router": _first_address,
    **{f"{service} api_key": _keys for service in ("up", "serve", "router", "gateway")},
    "served_model_name": _whole,
    "allowed_origins": _whole,
}
