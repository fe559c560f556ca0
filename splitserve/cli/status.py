"""`splitserve status`."""

import json
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway


@flags.with_flag_groups
def status(
    gateway: flags.GatewayFlags,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show the cluster's workers, requests and cache hits."""
    cluster = ask_gateway(gateway, "/status", "workers")
    if as_json:
        print(json.dumps(cluster, indent=2))
    else:
        _print_table(cluster)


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
    drafted, accepted = (
        sum(worker["counters"][f"{name}_tokens"] for worker in cluster["workers"])
        for name in ("drafted", "accepted")
    )
    if drafted:
        print(f"Drafts: {accepted:,} of {drafted:,} tokens accepted ({accepted / drafted:.0%})")
