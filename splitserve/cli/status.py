"""`splitserve status`."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option

from splitserve.cli import flags
from splitserve.errors import UserError


def status(
    url: Annotated[str, Option(help="The gateway's address.")] = (
        f"http://{flags.DEFAULT_HOST}:{flags.DEFAULT_PORT}"
    ),
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show the cluster's workers, requests and cache hits."""
    cluster = _fetch(url)
    if as_json:
        print(json.dumps(cluster, indent=2))
    else:
        _print_table(cluster)


def _fetch(url: str) -> dict[str, Any]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{base}/status", timeout=10) as response:
            cluster = json.load(response)
    except urllib.error.HTTPError as error:
        reason = "no router answers it" if error.code == 503 else f"it answers {error.code}"
        raise UserError(f"{base} gave no status: {reason}.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"No gateway answers at {base} ({getattr(error, 'reason', error)}). "
            "Start one with `splitserve up`, or give its address with --url."
        ) from None
    if not isinstance(cluster, dict) or "workers" not in cluster:
        raise UserError(f"{base} is not a splitserve gateway.")
    return cluster


def _print_table(cluster: dict[str, Any]) -> None:
    headings = "worker", "state", "layout", "transport", "running", "blocks used", "cached", "total"
    table = Table(*headings, box=None, pad_edge=False)
    for worker in cluster["workers"]:
        blocks = worker["kv_blocks"]
        used = blocks["in_use"] + blocks["quarantined"]
        table.add_row(
            *(str(worker[name]) for name in ("id", "state", "layout", "transport", "running")),
            *(f"{count:,}" for count in (used, blocks["cached"], blocks["total"])),
        )
    if model := cluster["model"]:
        print(f"Model: {model['name']}, up to {model['max_model_len']:,} tokens\n")
    Console().print(table if cluster["workers"] else "No worker has joined.")
    print("\nRequests:", ", ".join(f"{n:,} {name}" for name, n in cluster["requests"].items()))
    prompts, hits = (cluster["prefix_cache"][name] for name in ("prompt_tokens", "hit_tokens"))
    print(f"Prefix cache: {hits:,} of {prompts:,} prompt tokens hit ({hits / max(prompts, 1):.0%})")
