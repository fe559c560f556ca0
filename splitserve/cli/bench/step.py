"""`splitserve bench step`."""

import json
from dataclasses import replace
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from splitserve.cli import flags
from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.targets import TARGETS, find_target
from splitserve.layout import Layout
from splitserve.planner.cards import CARDS, Card, card_named

_MOST_STREAMS = 1 << 16


@flags.with_flag_groups
def step(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    engine_config: EngineConfig,
    target: Annotated[
        str | None, Option(help=f"One of {', '.join(TARGETS)}. By default, the card's or sm_90.")
    ] = None,
    card: Annotated[
        str | None, Option(help="The GPU to estimate the time on, such as H200.")
    ] = None,
    layout: Annotated[str, Option(help="The worker's layout.")] = "tp=1",
    streams: Annotated[int, Option(min=1, max=_MOST_STREAMS, help="On each replica.")] = 64,
    context: Annotated[int, Option(min=1, help="The tokens in each stream.")] = 1024,
    as_json: flags.AsJson = False,
) -> None:
    """Count what one decode step costs on a GPU. It needs no GPU and no weights."""
    from splitserve.checkpoint.hub import find_config
    from splitserve.models.registry import read_config
    from splitserve.planner.step_time import estimate_step

    named_card = _named_card(card, target) if card else None
    gpu_target = find_target(target or (named_card.target if named_card else "sm_90"))
    usual_card = next((each for each in CARDS.values() if each.target == gpu_target.name), None)
    timed_card = named_card or usual_card
    worker_layout = Layout.parse(layout)
    config = read_config(find_config(model))
    if context > config.max_position_embeddings:
        limit = config.max_position_embeddings
        raise UserError(f"--context {context} is beyond the model's {limit} positions.")
    engine_config = TritonBackend(memory=0).with_defaults(engine_config, worker_layout)
    engine_config = replace(
        engine_config,
        max_num_seqs=max(streams, engine_config.max_num_seqs),
        max_num_batched_tokens=max(streams, engine_config.step_tokens),
    )

    try:
        from splitserve.bench.step import StubbedRank
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. Install the version that the workers have.") from None

    rank = StubbedRank(config, gpu_target, worker_layout, engine_config)
    counts = rank.count(streams, context)
    report: dict[str, Any] = {
        "format_version": 1,
        "launches_per_moe_layer": sum(counts.layer_launches),
        "launches_by_kind": counts.layer_launches._asdict(),
        "exchange_bytes_per_layer": counts.exchange_bytes_per_layer,
        "exchange_bytes_by_direction": {
            "dispatch": counts.dispatch_bytes_per_layer,
            "combine": counts.combine_bytes_per_layer,
        },
        "expert_passes": counts.expert_passes,
        "eager_host_ms": round(rank.eager_host_ms(streams, context), 3),
        "products": [product._asdict() for product in counts.products],
        "estimate": None,
    }
    if timed_card:
        time = estimate_step(rank.footprint, timed_card, streams, context)
        report["estimate"] = {
            "card": timed_card.name,
            "step_ms": round(time.total, 2),
            "parts_ms": {name: round(ms, 2) for name, ms in time._asdict().items()},
        }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_tables(report)


def _named_card(name: str, target: str | None) -> Card:
    card = card_named(name)
    if card is None:
        raise UserError(f"--card {name!r} should be one of {', '.join(CARDS)}.")
    if target not in (None, card.target):
        raise UserError(f"--card {card.name} is {card.target}, not {target}. Leave out --target.")
    return card


def _print_tables(report: dict[str, Any]) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in report["launches_by_kind"].items())
    directions = report["exchange_bytes_by_direction"].items()
    exchanged = ", ".join(f"{nbytes / 1e6:.1f} MB {name}" for name, nbytes in directions)
    figures = Table(box=None, pad_edge=False, show_header=False)
    figures.add_row("Launches in an MoE layer", f"{report['launches_per_moe_layer']} ({kinds})")
    figures.add_row("Exchange in an MoE layer", exchanged)
    figures.add_row("Passes over the experts", str(report["expert_passes"]))
    figures.add_row("Host time of an eager step, here", f"{report['eager_host_ms']:.1f} ms")
    if estimate := report["estimate"]:
        figures.add_row(f"Estimated step on {estimate['card']}", f"{estimate['step_ms']:.1f} ms")
        for name, ms in estimate["parts_ms"].items():
            figures.add_row(f"  {name}", f"{ms:.1f} ms")
    products = Table("dense product", "programs", box=None, pad_edge=False)
    for product in report["products"]:
        products.add_row(product["name"], f"{product['programs']:,}")
    Console().print(figures, "", products)
