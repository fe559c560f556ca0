"""Turns a run's outcomes into figures, and keeps runs in files."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from splitserve.bench.load import Outcome
from splitserve.errors import UserError
from splitserve.text.jsonfile import read_json_object

FORMAT_VERSION = 1
LATENCIES = {
    "first_token_ms": "time to first token",
    "per_token_ms": "time per token",
    "token_gap_ms": "token gap",
    "transfer_ms": "wait for the hand-off",
}

Run = dict[str, Any]


@dataclass(frozen=True)
class Goals:
    """A request counts towards goodput if it keeps to all that are set."""

    first_token_ms: float | None = None
    per_token_ms: float | None = None
    token_gap_ms: float | None = None

    def are_met(self, outcome: Outcome) -> bool:
        times = _latencies(outcome)
        return all(max(times[name], default=0) <= most for name, most in vars(self).items() if most)


def _latencies(outcome: Outcome) -> dict[str, list[float]]:
    times, later_tokens = outcome.event_times, outcome.output_tokens - 1
    return {
        "first_token_ms": [(times[0] - outcome.sent_at) * 1000],
        "per_token_ms": [(times[-1] - times[0]) * 1000 / later_tokens] if later_tokens else [],
        "token_gap_ms": [(later - earlier) * 1000 for earlier, later in pairwise(times)],
        "transfer_ms": [] if outcome.transfer_ms is None else [outcome.transfer_ms],
    }


def summarize(outcomes: list[Outcome], seconds: float, goals: Goals) -> Run:
    """Failed requests count in no rate and no latency."""
    good = [outcome for outcome in outcomes if not outcome.failure]
    prompt_tokens, kinds = sum(o.prompt_tokens for o in good), sorted({o.kind for o in good} - {""})
    return {
        "sent": len(outcomes),
        "succeeded": len(good),
        "failed": len(outcomes) - len(good),
        "failures": dict(Counter(o.failure for o in outcomes if o.failure).most_common()),
        "seconds": seconds,
        "requests_per_s": len(good) / seconds,
        "goodput_per_s": sum(map(goals.are_met, good)) / seconds,
        "prompt_tokens_per_s": prompt_tokens / seconds,
        "output_tokens_per_s": sum(o.output_tokens for o in good) / seconds,
        "cache_hit_rate": sum(o.cached_tokens for o in good) / max(prompt_tokens, 1),
        **_spreads(good),
        "kinds": {kind: _spreads([o for o in good if o.kind == kind]) for kind in kinds},
    }


def _spreads(outcomes: list[Outcome]) -> dict[str, dict[str, float] | None]:
    each = list(map(_latencies, outcomes))
    spreads: dict[str, dict[str, float] | None] = dict.fromkeys(LATENCIES)
    for name in LATENCIES:
        if values := [value for times in each for value in times[name]]:
            median, p99, most = np.percentile(values, [50, 99, 100]).tolist()
            spreads[name] = {"median": median, "p99": p99, "max": most}
    return spreads


def describe(run: Run) -> list[Text | Table]:
    table = Table("ms", "median", "p99", "max", box=None)
    for kind, spreads in (run["kinds"] or {"": run}).items():
        for name, title in LATENCIES.items():
            if spread := spreads[name]:
                label = f"{kind}: {title}" if kind else title
                table.add_row(label, *(f"{value:,.1f}" for value in spread.values()))
    lines = [
        "{name}: " * bool(run["name"])
        + "{sent} sent, {succeeded} succeeded, {failed} failed, in {seconds:.1f} s",
        "  {output_tokens_per_s:,.1f} output and {prompt_tokens_per_s:,.1f} prompt tokens/s, "
        "{cache_hit_rate:.1%} of prompt tokens cached",
        "  {requests_per_s:.2f} requests/s"
        + ", {goodput_per_s:.2f} within the limits" * any(run["goals"].values()),
    ]
    failures = [Text(f"  {count} x {reason}", "red") for reason, count in run["failures"].items()]
    return [*(Text(line.format(**run)) for line in lines), *failures, table, Text()]


def as_json(runs: list[Run]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, "runs": runs}, indent=2, default=str)


def read_runs(path: Path) -> list[Run]:
    content = read_json_object(path)
    runs, needed = content.get("runs"), {"name", "workload", "output_tokens_per_s", *LATENCIES}
    is_whole = isinstance(runs, list) and all(type(r) is dict and needed <= set(r) for r in runs)
    if content.get("format_version") != FORMAT_VERSION or not runs or not is_whole:
        raise UserError(f"{path} is not a report of `bench serve` in format {FORMAT_VERSION}.")
    return [run | {"name": run["name"] or path.stem} for run in runs]
