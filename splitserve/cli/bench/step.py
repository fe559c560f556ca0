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

_MOST_STREAMS = 1 << 16


@flags.with_flag_groups
def step(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    engine_config: EngineConfig,
    target: Annotated[str, Option(help=f"One of {', '.join(TARGETS)}.")] = "sm_90",
    layout: Annotated[str, Option(help="The worker's layout.")] = "tp=1",
    streams: Annotated[int, Option(min=1, max=_MOST_STREAMS, help="On each replica.")] = 64,
    context: Annotated[int, Option(min=1, help="The tokens in each stream.")] = 1024,
    as_json: flags.AsJson = False,
) -> None:
    """Count what one decode step costs on a GPU. It needs no GPU and no weights."""
    from splitserve.checkpoint.hub import find_config
    from splitserve.models.registry import read_config

    gpu_target = find_target(target)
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
    report = {
        "format_version": 1,
        "launches_per_moe_layer": sum(counts.layer_launches),
        "launches_by_kind": counts.layer_launches._asdict(),
        "exchange_bytes_per_layer": counts.exchange_bytes_per_layer,
        "expert_passes": counts.expert_passes,
        "eager_host_ms": round(rank.eager_host_ms(streams, context), 3),
        "products": [product._asdict() for product in counts.products],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_tables(report)


def _print_tables(report: dict[str, Any]) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in report["launches_by_kind"].items())
    exchanged = report["exchange_bytes_per_layer"] / 1e6
    figures = Table(box=None, pad_edge=False, show_header=False)
    figures.add_row("Launches in an MoE layer", f"{report['launches_per_moe_layer']} ({kinds})")
    figures.add_row("Exchange a layer, larger direction", f"{exchanged:.1f} MB")
    figures.add_row("Passes over the experts", str(report["expert_passes"]))
    figures.add_row("Host time of an eager step, here", f"{report['eager_host_ms']:.1f} ms")
    products = Table("dense product", "programs", box=None, pad_edge=False)
    for product in report["products"]:
        products.add_row(product["name"], f"{product['programs']:,}")
    Console().print(figures, "", products)
