"""`splitserve health`."""

import asyncio
from typing import Annotated

from typer import Argument

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway
from splitserve.config import DEFAULT_URL, CaCerts, Security, Timeouts
from splitserve.errors import UserError


@flags.with_flag_groups
def health(
    address: Annotated[
        str, Argument(help="A gateway's URL, or a router's or worker's HOST:PORT.")
    ] = DEFAULT_URL,
    ssl_ca_certs: CaCerts = None,
) -> None:
    """Exit with 0 if a service is ready. For containers' health checks."""
    if "://" in address:
        ask_gateway(flags.GatewayFlags(address, ssl_ca_certs=ssl_ca_certs), "/health", "status")
    else:
        asyncio.run(_check_grpc_health(address, Security(ssl_ca_certs=ssl_ca_certs)))
    print("ready")


async def _check_grpc_health(address: str, security: Security) -> None:
    from splitserve.rpc.channels import is_serving, open_channel

    async with open_channel(address, security, Timeouts()) as channel:
        is_ready = await is_serving(channel)
    if is_ready is None:
        raise UserError(f"{address} does not answer.")
    if not is_ready:
        raise UserError(f"{address} is not ready.")
