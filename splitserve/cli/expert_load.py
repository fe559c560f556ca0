"""`splitserve expert-load`."""

import json

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway


@flags.with_flag_groups
def expert_load(gateway: flags.GatewayFlags) -> None:
    """Print the tokens routed to each expert so far, as a file for --expert-load."""
    print(json.dumps(ask_gateway(gateway, "/expert-load", "format_version")))
