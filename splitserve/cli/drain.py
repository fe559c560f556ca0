"""`splitserve drain`."""

import time
from typing import Annotated
from urllib.parse import quote

from typer import Argument, Option

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway


@flags.with_flag_groups
def drain(
    worker: Annotated[str, Argument(help="Its id, as `splitserve status` shows it.")],
    gateway: flags.GatewayFlags,
    wait: Annotated[bool, Option(help="Return only when it has left.")] = True,
) -> None:
    """Let a worker finish its requests, or move them, and leave."""
    ask_gateway(gateway, f"/workers/{quote(worker, safe='')}/drain", "state", method="POST")
    print(f"{worker} takes no new requests.", flush=True)
    if wait:
        while any(w["id"] == worker for w in ask_gateway(gateway, "/status", "workers")["workers"]):
            time.sleep(0.2)
        print(f"{worker} has left.")
