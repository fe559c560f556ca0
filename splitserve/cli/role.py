"""`splitserve role`."""

from typing import Annotated
from urllib.parse import quote

from typer import Argument

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway
from splitserve.config import Role


@flags.with_flag_groups
def role(
    worker: flags.WorkerId,
    new_role: Annotated[Role, Argument(metavar="ROLE", help="prefill or decode.")],
    gateway: flags.GatewayFlags,
) -> None:
    """Turn a running worker to prefill or to decode. Its streams move, and its cache stays."""
    path = f"/workers/{quote(worker, safe='')}/role/{new_role}"
    ask_gateway(gateway, path, "role", method="POST")
    print(f"{worker} is a {new_role} worker.")
