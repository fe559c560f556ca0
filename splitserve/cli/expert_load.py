"""`splitserve expert-load`."""

import json

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway


def expert_load(url: flags.Url = flags.DEFAULT_URL) -> None:
    """Print the tokens routed to each expert so far, as a file for --expert-load."""
    print(json.dumps(ask_gateway(url, "/expert-load", "format_version")))
