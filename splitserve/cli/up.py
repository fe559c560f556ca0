"""`splitserve up`."""

import json
import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.config import DEFAULT_ROUTER, ClusterConfig, Role
from splitserve.launch.cluster import ReadyCluster, run_cluster
from splitserve.layout import Layout
from splitserve.telemetry.logs import set_up_logging

_EXAMPLE_REQUEST = {
    "messages": [
        {
            "role": "user",
            "content": "I am planning my first trip to Europe, and I would like to start in "
            "France. What is the capital of France, and what should I see there?",
        }
    ],
    "max_tokens": 80,
    "temperature": 0,
}


# The services of `up` call each other on loopback without TLS, so they trust no certificates.
@partial(flags.with_flag_groups, without=["ssl_ca_certs"])
def up(
    config: ClusterConfig,
    _start: flags.ModelStartFlags,
    vllm: flags.VllmFlags,
    model: flags.Model = None,
    prefill: Annotated[
        list[str] | None,
        Option(help="A prefill worker's layout, once for each; or none.", show_default="tp=1"),
    ] = None,
    decode: Annotated[
        list[str] | None,
        Option(help="A decode worker's layout, once for each.", show_default="tp=1"),
    ] = None,
) -> None:
    """Start a gateway, a router, prefill and decode on this machine. Ctrl-C stops them all."""
    workers = (*_workers("prefill", prefill, vllm), *_workers("decode", decode, vllm))
    config = replace(config, model=model, workers=workers)
    set_up_logging("up", config.logs)
    run_cluster(config, partial(_print_welcome, has_api_key=config.security.has_client_keys))


def _workers(
    role: Role, layouts: list[str] | None, vllm: flags.VllmFlags
) -> list[tuple[Role, Layout]]:
    """Reads --prefill or --decode. Without the flag, the role has one worker."""
    flag = f"--{role}"
    if not layouts:
        return [(role, vllm.layout(None, flag))]
    if role == "prefill":
        layouts = [layout for layout in layouts if layout != "none"]
    return [(role, vllm.layout(layout, flag)) for layout in layouts]


def _print_welcome(cluster: ReadyCluster, has_api_key: bool) -> None:
    url = cluster.gateway_url
    curl = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'"
    chat = f"{_program()} chat"
    if cluster.router_address != DEFAULT_ROUTER:
        chat += f" --router {cluster.router_address}"
    if has_api_key:
        curl += ' -H "Authorization: Bearer $KEY"'
        chat += ' --api-key "$KEY"'
    lines = [
        *cluster.worker_summaries,
        "",
        "splitserve is ready. Ctrl-C stops it.",
        f"  HTTP  {url}",
        f"  gRPC  {cluster.router_address}",
        f"Open {url}/ in a browser to watch it.",
        "",
        "Paste this into another terminal:",
        f"  {curl} -d '{json.dumps(_EXAMPLE_REQUEST)}'",
        "",
        f"Or chat there with: {chat}",
    ]
    print("\n".join(lines), flush=True)


def _program() -> str:
    """After `make run`, the command is in a virtual environment that is not on the PATH."""
    if shutil.which("splitserve"):
        return "splitserve"
    return shlex.quote(str(Path(sys.executable).with_name("splitserve")))
