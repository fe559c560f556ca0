"""Draws runs side by side: as bars, or as curves over the rate when they are sweeps."""

import math
import statistics
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from splitserve.bench.goodput import ATTAINMENT
from splitserve.bench.report import Run
from splitserve.errors import UserError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The runs that share a label, by their rate. A run without a rate is under 0.
RunsByRate = dict[float, list[Run]]


class _Panel(NamedTuple):
    title: str
    key: str
    percentile: str | None = None


_PANELS = [
    _Panel("Output tokens a second", "output_tokens_per_s"),
    _Panel("Time to first token, p99 (ms)", "first_token_ms", "p99"),
    _Panel("Time per token, median (ms)", "per_token_ms", "median"),
    _Panel("Token gap, p99 (ms)", "token_gap_ms", "p99"),
]
_ATTAINMENT_PANEL = _Panel("Share of requests that meet the targets", "attainment")


def check_drawable(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise UserError("Plots need matplotlib: pip install 'splitserve[plot]'.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path} should end in .png, .svg or .pdf.")


def draw(runs: list[Run], path: Path) -> None:
    """Runs that differ only in their seeds are repeats, and show as their median."""
    check_drawable(path)
    from matplotlib.figure import Figure

    series: dict[str, RunsByRate] = {}
    for run in runs:
        runs_by_rate = series.setdefault(label(run, runs), {})
        runs_by_rate.setdefault(run["workload"]["rate"] or 0, []).append(run)
    is_sweep = any(len(runs_by_rate) > 1 for runs_by_rate in series.values())
    has_attainment = is_sweep and all(any(run.get("goals", {}).values()) for run in runs)

    grid = [["a", "b"], ["c", "d"]]
    panels = dict(zip("abcd", _PANELS, strict=True))
    if has_attainment:
        grid.insert(0, ["top", "top"])
        panels["top"] = _ATTAINMENT_PANEL
    height_inches = 3 * len(grid) if is_sweep else 2 + len(series) * 0.7
    figure = Figure((10, height_inches), layout="constrained")
    axes_by_name = figure.subplot_mosaic(grid, sharey=not is_sweep)  # type: ignore[arg-type]
    for name, panel in panels.items():
        _draw_panel(axes_by_name[name], panel, series, is_sweep)
    if has_attainment:
        axes_by_name["top"].axhline(ATTAINMENT, color="grey", linestyle="--", linewidth=1)
        axes_by_name["top"].set_ylim(0, 1.05)
    if is_sweep:
        figure.axes[0].legend(frameon=False)
    else:
        figure.axes[0].invert_yaxis()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be written: {error}") from None


def _draw_panel(axes: "Axes", panel: _Panel, series: dict[str, RunsByRate], is_sweep: bool) -> None:
    axes.set_title(panel.title, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    for name, runs_by_rate in series.items():
        rates = sorted(runs_by_rate)
        values = [_median(runs_by_rate[rate], panel) for rate in rates]
        if is_sweep:
            axes.plot(rates, values, marker="o", label=name)
            axes.set_xlabel("Requests a second")
        else:
            axes.bar_label(axes.barh([name], values), fmt="{:,.0f}", padding=3)
    axes.margins(x=0.05 if is_sweep else 0.15)
    axes.locator_params(axis="x", nbins=5)


def label(run: Run, runs: list[Run]) -> str:
    """Returns a run's name, with the settings in which it differs from others of that name."""
    same_name = [other["workload"] for other in runs if other["name"] == run["name"]]
    parts = [run["name"]]
    for setting, value in run["workload"].items():
        differs = any(workload.get(setting) != value for workload in same_name)
        if differs and setting not in ("seed", "rate"):
            parts.append(f"{setting} {value}")
    return ", ".join(parts)


def _median(repeats: list[Run], panel: _Panel) -> float:
    values = [run[panel.key] for run in repeats if run[panel.key] is not None]
    if panel.percentile:
        values = [percentiles[panel.percentile] for percentiles in values]
    return statistics.median(values) if values else math.nan
