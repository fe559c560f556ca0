"""`splitserve bench serve` and `bench plot`."""

import contextlib
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from typer import Argument, Exit, Option

from splitserve.bench.goodput import describe_goodput, highest_good_rate, rates_to_try
from splitserve.bench.workloads import FIRST_TOKEN, Workload, WorkloadName
from splitserve.cli import flags
from splitserve.config import DEFAULT_URL, ApiKey
from splitserve.errors import UserError
from splitserve.rpc.network import allow_many_connections

if TYPE_CHECKING:
    from splitserve.bench.load import RequestResult, TargetServer


def _workload_option(help_text: str, **settings: Any) -> Any:
    return Option(help=help_text, rich_help_panel="Workload", **settings)


def _limit_option(help_text: str, *names: str) -> Any:
    return Option(*names, help=help_text, min=0, rich_help_panel="Limits for goodput")


@dataclass(frozen=True)
class WorkloadFlags:
    file: Annotated[Path | None, _workload_option("The ShareGPT file or the Mooncake trace.")] = (
        None
    )
    requests: Annotated[
        int | None,
        _workload_option("How many to send.", min=1, show_default="64; 16 conversations"),
    ] = None
    duration: Annotated[float | None, _workload_option("Seconds to go on sending.", min=0.001)] = (
        None
    )
    concurrency: Annotated[
        int | None,
        _workload_option("Most requests open at once.", min=1, show_default="16; none if timed"),
    ] = None
    input_len: Annotated[
        int | None,
        _workload_option("Prompt tokens.", min=1, show_default="128; an agent's first, 1024"),
    ] = None
    output_len: Annotated[
        int | None, _workload_option("Answer tokens.", min=1, show_default="128")
    ] = None
    length_spread: Annotated[
        float, _workload_option("Lengths vary by this share.", min=0, max=1)
    ] = 0
    long_share: Annotated[
        float, _workload_option("This share of the prompts are long.", min=0, max=1)
    ] = 0
    long_len: Annotated[int, _workload_option("Tokens of a long prompt.", min=1)] = 2048
    prefix_len: Annotated[int, _workload_option("Tokens of a shared prefix.", min=1)] = 1024
    prefixes: Annotated[int, _workload_option("Different shared prefixes.", min=1)] = 4
    turns: Annotated[int, _workload_option("Turns of an agent's conversation.", min=1)] = 8
    turn_len: Annotated[int, _workload_option("New tokens in each later turn.", min=1)] = 256
    time_scale: Annotated[float, _workload_option("Multiplies a trace's times.", min=0)] = 1
    length_scale: Annotated[float, _workload_option("Multiplies a trace's lengths.", min=0)] = 1
    vocab_size: Annotated[
        int, _workload_option("Made-up ids are below this.", min=FIRST_TOKEN + 1)
    ] = 30000


@dataclass(frozen=True)
class LimitFlags:
    max_first_token_ms: Annotated[
        float | None,
        _limit_option("Time to first token.", "--max-first-token-ms", "--target-ttft-ms"),
    ] = None
    max_per_token_ms: Annotated[float | None, _limit_option("Mean time per later token.")] = None
    max_token_gap_ms: Annotated[
        float | None, _limit_option("The longest gap.", "--max-token-gap-ms", "--target-itl-ms")
    ] = None


@flags.with_flag_groups
def serve(
    workload_flags: WorkloadFlags,
    limit_flags: LimitFlags,
    url: Annotated[str, Option(help="Any OpenAI-compatible server.")] = DEFAULT_URL,
    model: Annotated[str | None, Option(show_default="the server's first")] = None,
    api_key: ApiKey = None,
    workload: Annotated[WorkloadName, _workload_option("What to send.")] = "random",
    rate: Annotated[
        str | None,
        _workload_option("Poisson arrivals a second. A list, such as 1,2,4, is a sweep."),
    ] = None,
    goodput: Annotated[
        bool, _limit_option("Search, from --rate, for the most that meets the limits.", "--goodput")
    ] = False,
    seed: Annotated[
        int | None, _workload_option("Repeats a run.", show_default="new, to miss caches")
    ] = None,
    ignore_eos: Annotated[
        bool, _workload_option("Ask for answers of full length, and check it.")
    ] = True,
    temperature: Annotated[float, _workload_option("0 is greedy.", min=0)] = 0,
    timeout: Annotated[float, Option(min=0.001, help="Silence that fails a request.")] = 600,
    name: Annotated[
        str | None, Option(help="A label for plots.", show_default="its file's")
    ] = None,
    output: Annotated[Path | None, Option(help="A file for the JSON, after each run.")] = None,
    plot: Annotated[Path | None, Option(help="A file for a plot, such as runs.png.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Load a server and report throughput and latency. Exits with 1 if any request fails."""
    from splitserve.bench import report
    from splitserve.bench.load import TargetServer
    from splitserve.bench.plot import check_drawable, draw

    if plot:
        check_drawable(plot)
    _check_writable(output)
    _check_writable(plot)
    allow_many_connections()
    server = TargetServer(
        url, model, api_key, ignores_eos=ignore_eos, temperature=temperature, timeout=timeout
    )
    limits = report.LatencyLimits(
        first_token_ms=limit_flags.max_first_token_ms,
        per_token_ms=limit_flags.max_per_token_ms,
        token_gap_ms=limit_flags.max_token_gap_ms,
    )
    first_seed = secrets.randbits(31) if seed is None else seed

    has_limits = any(vars(limits).values())
    attainments: dict[float, float] = {}
    rates = _search(rate, has_limits, attainments) if goodput else _parse_rates(rate)

    runs = []
    for run_seed, run_rate in enumerate(rates, start=first_seed):
        run_workload = Workload(workload, rate=run_rate, seed=run_seed, **vars(workload_flags))
        results, seconds = _send_with_progress_bar(server, run_workload)
        run = report.make_run(name or "", run_workload, limits, results, seconds)
        runs.append(run)
        if run_rate and has_limits:
            attainments[run_rate] = run["attainment"]
        if not as_json:
            for part in report.describe(run):
                Console().print(part)
        if output:
            output.write_text(report.as_json(runs, attainments))

    if as_json:
        print(report.as_json(runs, attainments))
    elif len(attainments) > 1:
        print(describe_goodput(attainments))
    if plot:
        draw(runs, plot)
    # A search overloads the server on purpose, so it fails only if it finds no rate.
    if goodput and highest_good_rate(attainments) is None:
        raise Exit(1)
    if not goodput and any(run["failed"] for run in runs):
        raise Exit(1)


def _search(rate: str | None, has_limits: bool, attainments: dict[float, float]) -> Iterator[float]:
    if not has_limits:
        raise UserError("--goodput needs targets: give --target-ttft-ms and --target-itl-ms.")
    first_rate, *others = _parse_rates(rate)
    if others:
        raise UserError("With --goodput, --rate is the one rate that the search begins at.")
    return rates_to_try(first_rate or 1, attainments)


def _check_writable(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UserError(f"{path} cannot be written: name a file in a folder that exists.")


def _send_with_progress_bar(
    server: "TargetServer", workload: Workload
) -> tuple[list["RequestResult"], float]:
    import uvloop

    from splitserve.bench.load import run_load

    lanes = workload.lanes()
    stderr = Console(stderr=True)
    label_and_bar = Progress.get_default_columns()[:2]
    with Progress(
        *label_and_bar,
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
    ) as progress:
        label = f"{workload.rate:g} a second" if workload.rate else "Requests"
        task = progress.add_task(label, total=workload.total_requests)
        return uvloop.run(run_load(server, lanes, workload.seconds, lambda: progress.advance(task)))


def plot(
    reports: Annotated[list[Path], Argument(help="Files from `bench serve --output`.")],
    output: Annotated[Path, Option(help="A PNG, SVG or PDF file.")] = Path("runs.png"),
) -> None:
    """Compare saved runs in one plot."""
    from splitserve.bench.plot import draw
    from splitserve.bench.report import read_runs

    draw([run for path in reports for run in read_runs(path)], output)
    print(f"Wrote {output}.")


def _parse_rates(text: str | None) -> list[float] | list[None]:
    """Returns the rate of each run. Without --rate there is one run, which has none."""
    if text is None:
        return [None]
    with contextlib.suppress(ValueError):
        rates = [float(part) for part in text.split(",")]
        if all(0 < rate < math.inf for rate in rates):
            return rates
    raise UserError(f"--rate {text!r} should be a positive number, or several with commas.")
