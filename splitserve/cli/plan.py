"""`splitserve plan`."""

import json
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from splitserve.cli.flags import with_flag_groups
from splitserve.config import EngineConfig, Role
from splitserve.errors import UserError
from splitserve.kernels.sizes import readable
from splitserve.kvcache.spec import FULL
from splitserve.layout import Layout, RankCoords
from splitserve.planner.device_memory import parse_memory

if TYPE_CHECKING:
    from splitserve.planner.plan import Plan

_BAR_WIDTH = 20
_BAR_PARTS = {"weights": ("█", "blue"), "buffers": ("▒", "yellow"), "cache": ("░", "green")}


@with_flag_groups
def plan(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    device_memory: Annotated[str, Option(help="For each rank: a size such as 141GiB, or H200.")],
    memory: EngineConfig,
    prefill: Annotated[list[str] | None, Option(help="A prefill cluster's layout.")] = None,
    decode: Annotated[list[str] | None, Option(help="A decode cluster's layout.")] = None,
    devices: Annotated[Literal["gpu", "cpu"], Option(help="What the ranks compute on.")] = "gpu",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show each rank's memory under a layout, from the config alone. Fails if it does not fit."""
    from splitserve.checkpoint.hub import find_config
    from splitserve.kernels.select import backend_to_plan_for
    from splitserve.models.registry import read_config
    from splitserve.models.tensors import count_parameters
    from splitserve.planner.advice import refusal
    from splitserve.planner.plan import make_plan, why_illegal

    if not (prefill or decode):
        prefill = decode = ["tp=1"]
    if prefill == ["none"]:
        decode = decode or ["tp=1"]
    clusters: list[tuple[Role, Layout]] = [
        ("prefill", Layout.parse(text)) for text in prefill or [] if text != "none"
    ]
    clusters += [("decode", Layout.parse(text)) for text in decode or []]
    backend = backend_to_plan_for(devices, parse_memory(device_memory))
    config = read_config(find_config(model))
    plans, problems = [], []
    for role, layout in clusters:
        engine_config = backend.with_defaults(memory.for_role(role))
        if not (problem := why_illegal(config, layout)):
            plans.append((role, make_plan(config, layout, engine_config, backend)))
            problem = plans[-1][1].problem
        if problem:
            problems.append(refusal(config, layout, engine_config, lambda _: backend, problem))
    problems = list(dict.fromkeys(problems))
    spec = config.with_speculation(engine_config).cache_spec(
        engine_config.cache_dtype(config.dtype), engine_config.block_size
    )
    report = {
        "parameters": count_parameters(config),
        "kv_bytes_per_token": spec.token_bytes,
        "fits": not problems,
        "problems": problems,
        "clusters": [_describe(role, plan) for role, plan in plans],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print("{parameters:,} parameters, {kv_bytes_per_token:,} KV bytes a token".format(**report))
        for role, plan in plans:
            _print_table(_describe(role, plan), plan.usable_bytes)
    if problems:
        raise UserError("\n".join(problems))


def _describe(role: str, plan: "Plan") -> dict[str, Any]:
    return {
        "role": role,
        "layout": str(plan.layout),
        "kv_tokens": plan.blocks[FULL] * plan.cache.block_size * plan.layout.dp,
        "redundant_experts": plan.footprint.redundant_experts,
        "ranks": [
            {
                "layers": [rank.layers[0], rank.layers[-1]],
                "weight_bytes": rank.weight_bytes,
                "workspace_bytes": rank.workspace_bytes,
                "graph_bytes": plan.footprint.graphs(
                    RankCoords(plan.layout, index)
                ),  # of the workspace
                "communication_bytes": rank.communication_bytes,
                "kv_bytes": rank.block_bytes * plan.blocks[FULL] + rank.window_bytes,
            }
            for index, rank in enumerate(plan.ranks)
        ],
    }


def _print_table(cluster: dict[str, Any], usable: int) -> None:
    facts = [
        f"cache of {cluster['kv_tokens']:,} tokens" if cluster["kv_tokens"] else "does not fit"
    ]
    if cluster["redundant_experts"]:
        facts.append(f"{cluster['redundant_experts']} redundant experts a layer")
    print(f"\n{cluster['role']} {cluster['layout']}: {', '.join(facts)}")
    unit, name = (2**30, "GiB") if usable >= 2**32 else (2**20, "MiB")
    table = Table("ranks", "layers", box=None, pad_edge=False)
    for heading in ("weights", "work", "comm", f"KV {name}"):
        table.add_column(heading, justify="right")
    table.add_column(f"of {readable(usable)}", no_wrap=True)
    for rank, alike in groupby(enumerate(cluster["ranks"]), key=lambda item: item[1]):
        indices = [index for index, _ in alike]
        weights, work, comm, kv = (
            rank[f"{part}_bytes"] for part in ("weight", "workspace", "communication", "kv")
        )
        sizes = (f"{size / unit:.2f}" for size in (weights, work, comm, kv))
        bar = _bar([weights, work + comm, kv], usable)
        table.add_row(_span(indices), _span(rank["layers"]), *sizes, bar)
    legend = (Text(f"{mark} {part}  ", style) for part, (mark, style) in _BAR_PARTS.items())
    Console().print(table, Text.assemble(*legend))


def _span(numbers: list[int]) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if numbers[0] != numbers[-1] else str(numbers[0])


def _bar(sizes: list[int], usable: int) -> Text:
    bar, total = Text(), 0
    for size, (mark, style) in zip(sizes, _BAR_PARTS.values(), strict=True):
        total += size
        bar.append(
            mark * (min(_BAR_WIDTH, round(_BAR_WIDTH * total / max(usable, 1))) - len(bar)), style
        )
    bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")
    return bar.append(" over", "red") if total > usable else bar
