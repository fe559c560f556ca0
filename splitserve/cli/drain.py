"""`splitserve drain`."""

import sys
import time
from typing import Annotated
from urllib.parse import quote

from typer import Option

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway

_POLL_SECONDS = 0.2


@flags.with_flag_groups
def drain(
    worker: flags.WorkerId,
    gateway: flags.GatewayFlags,
    wait: Annotated[bool, Option(help="Return only when it has left.")] = True,
) -> None:
    """Let a worker finish its requests, or move them, and leave."""
    path = f"/workers/{quote(worker, safe='')}/drain"
    reply = ask_gateway(gateway, path, "state", method="POST")
    if "warning" in reply:
        print(f"Warning: {reply['warning']}", file=sys.stderr)
    print(f"{worker} takes no new requests.", flush=True)
    if wait:
        while worker in _worker_ids(gateway):
            time.sleep(_POLL_SECONDS)
        print(f"{worker} has left.")


def _worker_ids(gateway: flags.GatewayFlags) -> list[str]:
    status = ask_gateway(gateway, "/status", "workers")
    return [worker["id"] for worker in status["workers"]]
