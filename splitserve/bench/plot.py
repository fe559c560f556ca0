"""Draws runs side by side: as bars, or as curves over the rate when they are sweeps."""

import math
import statistics
from importlib.util import find_spec
from pathlib import Path

from splitserve.bench.report import Run
from splitserve.errors import UserError

_PANELS = [
    ("Output tokens a second", "output_tokens_per_s", ""),
    ("Time to first token, p99 (ms)", "first_token_ms", "p99"),
    ("Time per token, median (ms)", "per_token_ms", "median"),
    ("Token gap, p99 (ms)", "token_gap_ms", "p99"),
]


def check_drawable(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise UserError("Plots need matplotlib: pip install 'splitserve[plot]'.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path} should end in .png, .svg or .pdf.")


def draw(runs: list[Run], path: Path) -> None:
    """Runs that differ only in their seeds are repeats, and show as their median."""
    check_drawable(path)
    from matplotlib.figure import Figure

    series: dict[str, dict[float, list[Run]]] = {}
    for run in runs:
        rates = series.setdefault(label(run, runs), {})
        rates.setdefault(run["workload"]["rate"] or 0, []).append(run)
    is_sweep = any(len(rates) > 1 for rates in series.values())
    figure = Figure((10, 6 if is_sweep else 2 + len(series) * 0.7), layout="constrained")
    panels = figure.subplots(2, 2, sharey=not is_sweep, squeeze=False).flat
    for axes, (title, field, part) in zip(panels, _PANELS, strict=True):
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        for name, rates in series.items():
            values = [_median(rates[rate], field, part) for rate in sorted(rates)]
            if is_sweep:
                axes.plot(sorted(rates), values, marker="o", label=name)
                axes.set_xlabel("Requests a second")
            else:
                axes.bar_label(axes.barh([name], values), fmt="{:,.0f}", padding=3)
        axes.margins(x=0.05 if is_sweep else 0.15)
    if is_sweep:
        figure.axes[0].legend(frameon=False)
    else:
        figure.axes[0].invert_yaxis()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be written: {error}") from None


def label(run: Run, runs: list[Run]) -> str:
    """Its name, and whatever else tells it from the runs that share that."""
    namesakes = [other["workload"] for other in runs if other["name"] == run["name"]]
    own = (
        f"{name} {value}"
        for name, value in run["workload"].items()
        if name not in ("seed", "rate") and any(other.get(name) != value for other in namesakes)
    )
    return ", ".join([run["name"], *own])


def _median(runs: list[Run], field: str, part: str) -> float:
    values = [run[field][part] if part else run[field] for run in runs if run[field]]
    return statistics.median(values) if values else math.nan
