"""Turns the results of a run's requests into figures, and keeps runs in files."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from splitserve.bench.goodput import highest_good_rate
from splitserve.bench.load import RequestResult
from splitserve.bench.workloads import Workload
from splitserve.errors import UserError
from splitserve.text.jsonfile import read_json_object

FORMAT_VERSION = 1

# These are the latencies' keys and titles. The first three are often called TTFT, TPOT (time per
# output token) and inter-token latency.
LATENCIES = {
    "first_token_ms": "time to first token",
    "per_token_ms": "time per token",
    "token_gap_ms": "token gap",
    "transfer_ms": "wait for the hand-off",
}
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}
_KEYS_THAT_PLOTS_NEED = {"name", "workload", "output_tokens_per_s", *LATENCIES}

# A run's settings and figures, as they are stored.
Run = dict[str, Any]


@dataclass(frozen=True)
class LatencyLimits:
    """The SLOs. A request counts towards goodput if it keeps to all the limits that are set."""

    first_token_ms: float | None = None
    per_token_ms: float | None = None
    token_gap_ms: float | None = None

    def are_met(self, result: RequestResult) -> bool:
        latencies = _latencies(result)
        return all(
            max(latencies[name], default=0) <= limit for name, limit in vars(self).items() if limit
        )


def _latencies(result: RequestResult) -> dict[str, list[float]]:
    """Returns one request's samples of each latency, of which there may be none."""
    times = result.event_times
    later_tokens = result.output_tokens - 1
    return {
        "first_token_ms": [(times[0] - result.sent_at) * 1000],
        "per_token_ms": [(times[-1] - times[0]) * 1000 / later_tokens] if later_tokens else [],
        "token_gap_ms": [(later - earlier) * 1000 for earlier, later in pairwise(times)],
        "transfer_ms": [] if result.transfer_ms is None else [result.transfer_ms],
    }


def make_run(
    name: str,
    workload: Workload,
    limits: LatencyLimits,
    results: list[RequestResult],
    seconds: float,
) -> Run:
    settings = {"name": name, "workload": asdict(workload), "goals": asdict(limits)}
    return settings | summarize(results, seconds, limits)


def summarize(results: list[RequestResult], seconds: float, limits: LatencyLimits) -> Run:
    """Failed requests count in no rate and no latency."""
    succeeded = [result for result in results if not result.failure]
    failures = Counter(result.failure for result in results if result.failure)
    within_limits = [result for result in succeeded if limits.are_met(result)]
    prompt_tokens = sum(result.prompt_tokens for result in succeeded)
    output_tokens = sum(result.output_tokens for result in succeeded)
    cached_tokens = sum(result.cached_tokens for result in succeeded)
    kinds = sorted({result.kind for result in succeeded if result.kind})
    return {
        "sent": len(results),
        "succeeded": len(succeeded),
        "failed": len(results) - len(succeeded),
        "failures": dict(failures.most_common()),
        "seconds": seconds,
        "requests_per_s": len(succeeded) / seconds,
        "goodput_per_s": len(within_limits) / seconds,
        "attainment": len(within_limits) / max(len(results), 1),
        "prompt_tokens_per_s": prompt_tokens / seconds,
        "output_tokens_per_s": output_tokens / seconds,
        "cache_hit_rate": cached_tokens / max(prompt_tokens, 1),
        **_percentiles(succeeded),
        "kinds": {
            kind: _percentiles([result for result in succeeded if result.kind == kind])
            for kind in kinds
        },
    }


def _percentiles(results: list[RequestResult]) -> dict[str, dict[str, float] | None]:
    """Returns some percentiles of each latency, or None where it has no samples."""
    by_request = [_latencies(result) for result in results]
    percentiles: dict[str, dict[str, float] | None] = dict.fromkeys(LATENCIES)
    for name in LATENCIES:
        samples = [sample for latencies in by_request for sample in latencies[name]]
        if samples:
            values = np.percentile(samples, list(_PERCENTILES.values())).tolist()
            percentiles[name] = dict(zip(_PERCENTILES, values, strict=True))
    return percentiles


def describe(run: Run) -> list[Text | Table]:
    """Returns what a terminal shows of a run, ending with an empty line."""
    counts = "{sent} sent, {succeeded} succeeded, {failed} failed, in {seconds:.1f} s".format(**run)
    if rate := run["workload"]["rate"]:
        counts = f"{rate:g} a second: {counts}"
    if run["name"]:
        counts = f"{run['name']}: {counts}"
    token_rates = (
        "  {output_tokens_per_s:,.1f} output and {prompt_tokens_per_s:,.1f} prompt tokens/s, "
        "{cache_hit_rate:.1%} of prompt tokens cached"
    ).format(**run)
    request_rates = f"  {run['requests_per_s']:.2f} requests/s"
    if any(run["goals"].values()):
        request_rates += f", {run['goodput_per_s']:.2f} within the limits"
        request_rates += f" ({run['attainment']:.0%} of those sent)"

    lines = [Text(counts), Text(token_rates), Text(request_rates)]
    lines += [Text(f"  {count} x {reason}", "red") for reason, count in run["failures"].items()]
    return [*lines, _latency_table(run), Text()]


def _latency_table(run: Run) -> Table:
    table = Table("ms", *_PERCENTILES, box=None)
    # A run whose requests are all of one kind has its latencies at its top level only.
    by_kind = run["kinds"] or {"": run}
    for kind, latencies in by_kind.items():
        for name, title in LATENCIES.items():
            if latencies[name]:
                label = f"{kind}: {title}" if kind else title
                table.add_row(label, *(f"{value:,.1f}" for value in latencies[name].values()))
    return table


def as_json(runs: list[Run], attainments: Mapping[float, float] | None = None) -> str:
    """`attainments` has the result at each rate, if the runs had rates and limits."""
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "runs": runs}
    if attainments:
        report["goodput_rate"] = highest_good_rate(attainments)
    return json.dumps(report, indent=2, default=str)


def read_runs(path: Path) -> list[Run]:
    """Reads what `as_json` wrote. A run that has no name takes its file's."""
    content = read_json_object(path)
    runs = content.get("runs")
    is_complete = isinstance(runs, list) and all(
        isinstance(run, dict) and run.keys() >= _KEYS_THAT_PLOTS_NEED for run in runs
    )
    if content.get("format_version") != FORMAT_VERSION or not runs or not is_complete:
        raise UserError(f"{path} is not a report of `bench serve` in format {FORMAT_VERSION}.")
    return [_with_attainment(run) | {"name": run["name"] or path.stem} for run in runs]


def _with_attainment(run: Run) -> Run:
    """A report of the first release has only the figures that this one follows from."""
    within_limits = round(run.get("goodput_per_s", 0) * run.get("seconds", 0))
    return {"attainment": within_limits / (run.get("sent") or 1)} | run
