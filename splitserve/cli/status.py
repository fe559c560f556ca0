"""`splitserve status`."""

import json
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option

from splitserve.cli import flags
from splitserve.cli.gateway_client import ask_gateway

_TABLE_WIDTH = 200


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
        _print_workers(cluster)
        _print_totals(cluster)


def _print_workers(cluster: dict[str, Any]) -> None:
    model = cluster["model"]
    clusters = cluster.get("clusters", [])
    if len(clusters) > 1:
        _print_clusters(clusters)
    elif model:
        print(f"Model: {model['name']}, up to {model['max_model_len']:,} tokens")
        print(f"Weights: {model.get('fingerprint') or 'not named by the workers'}\n")

    headings = "worker", "role", "state", "layout", "transport", "running"
    table = Table(*headings, "blocks used", "cached", "total", box=None, pad_edge=False)
    for worker in cluster["workers"]:
        blocks = worker["kv_blocks"]
        table.add_row(
            worker["id"],
            worker["role"],
            worker["state"],
            worker["layout"],
            worker["transport"],
            str(worker["running"]),
            f"{blocks['in_use'] + blocks['quarantined']:,}",
            f"{blocks['cached']:,}",
            f"{blocks['total']:,}",
        )
    # In a narrow terminal, a line that wraps is better than an id that is cut short.
    Console(width=_TABLE_WIDTH).print(table if cluster["workers"] else "No worker has joined.")


def _print_clusters(clusters: list[dict[str, Any]]) -> None:
    for cluster in clusters:
        name = f" in {cluster['name']}" if cluster["name"] else ""
        print(f"Model: {cluster['model'] or 'none yet'}{name}")
        print(f"  Weights: {cluster['fingerprint'] or 'not named by the workers'}")
        print(f"  Routers: {', '.join(cluster['routers'])}")
        print(f"  Workers: {', '.join(cluster['workers']) or 'none'}\n")


def _print_totals(cluster: dict[str, Any]) -> None:
    requests = [f"{count:,} {state}" for state, count in cluster["requests"].items()]
    print("\nRequests:", ", ".join(requests))

    prompt_tokens = cluster["prefix_cache"]["prompt_tokens"]
    hit_tokens = cluster["prefix_cache"]["hit_tokens"]
    hit_rate = hit_tokens / max(prompt_tokens, 1)
    print(f"Prefix cache: {hit_tokens:,} of {prompt_tokens:,} prompt tokens hit ({hit_rate:.0%})")
    if hit_tokens and (hits := cluster["prefix_cache"].get("hits")):
        print("Hits by source:", ", ".join(f"{count:,} {source}" for source, count in hits.items()))

    drafted = sum(worker["counters"]["drafted_tokens"] for worker in cluster["workers"])
    accepted = sum(worker["counters"]["accepted_tokens"] for worker in cluster["workers"])
    if drafted:
        print(f"Drafts: {accepted:,} of {drafted:,} tokens accepted ({accepted / drafted:.0%})")
