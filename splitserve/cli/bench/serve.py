"""`splitserve bench serve` and `bench plot`."""

import contextlib
import math
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from typer import Argument, Exit, Option

from splitserve.bench.workloads import FIRST_TOKEN, Workload, WorkloadName
from splitserve.cli import flags
from splitserve.config import DEFAULT_URL, ApiKey
from splitserve.errors import UserError
from splitserve.rpc.network import allow_many_connections


def _load(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel="Workload", **settings)


def _goal(text: str) -> Any:
    return Option(help=text, min=0, rich_help_panel="Limits for goodput")


@dataclass(frozen=True)
class WorkloadFlags:
    file: Annotated[Path | None, _load("The ShareGPT file or the Mooncake trace.")] = None
    requests: Annotated[int | None, _load("How many to send.", min=1, show_default="64")] = None
    duration: Annotated[float | None, _load("Seconds to go on sending.", min=0.001)] = None
    concurrency: Annotated[
        int | None, _load("Most requests open at once.", min=1, show_default="16; none if timed")
    ] = None
    input_len: Annotated[int | None, _load("Prompt tokens.", min=1, show_default="128")] = None
    output_len: Annotated[int | None, _load("Answer tokens.", min=1, show_default="128")] = None
    length_spread: Annotated[float, _load("Lengths vary by this share.", min=0, max=1)] = 0
    prefix_len: Annotated[int, _load("Tokens of a shared prefix.", min=1)] = 1024
    prefixes: Annotated[int, _load("Different shared prefixes.", min=1)] = 4
    time_scale: Annotated[float, _load("Multiplies a trace's times.", min=0)] = 1
    length_scale: Annotated[float, _load("Multiplies a trace's lengths.", min=0)] = 1
    vocab_size: Annotated[int, _load("Made-up ids are below this.", min=FIRST_TOKEN + 1)] = 30000


@dataclass(frozen=True)
class GoalFlags:
    max_first_token_ms: Annotated[float | None, _goal("Time to first token.")] = None
    max_per_token_ms: Annotated[float | None, _goal("Mean time per later token.")] = None
    max_token_gap_ms: Annotated[float | None, _goal("The longest gap.")] = None


@flags.with_flag_groups
def serve(
    shape: WorkloadFlags,
    limits: GoalFlags,
    url: Annotated[str, Option(help="Any OpenAI-compatible server.")] = DEFAULT_URL,
    model: Annotated[str | None, Option(show_default="the server's first")] = None,
    api_key: ApiKey = None,
    workload: Annotated[WorkloadName, _load("What to send.")] = "random",
    rate: Annotated[
        str | None, _load("Poisson arrivals a second. A list, such as 1,2,4, is a sweep.")
    ] = None,
    seed: Annotated[int | None, _load("Repeats a run.", show_default="new, to miss caches")] = None,
    ignore_eos: Annotated[bool, _load("Ask for answers of full length, and check it.")] = True,
    temperature: Annotated[float, _load("0 is greedy.", min=0)] = 0,
    timeout: Annotated[float, Option(min=0.001, help="Silence that fails a request.")] = 600,
    name: Annotated[
        str | None, Option(help="A label for plots.", show_default="its file's")
    ] = None,
    output: Annotated[Path | None, Option(help="A file for the JSON, after each run.")] = None,
    plot: Annotated[Path | None, Option(help="A file for a plot, such as runs.png.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Load a server and report throughput and latency. Exits with 1 if any request fails."""
    import uvloop

    from splitserve.bench import report
    from splitserve.bench.load import Server, run_load
    from splitserve.bench.plot import check_drawable, draw

    if plot:
        check_drawable(plot)
    for path in filter(None, [output, plot]):
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"{path} cannot be written: name a file in a folder that exists.")
    allow_many_connections()
    server = Server(url, model, api_key, ignore_eos, temperature, timeout)
    goals, runs = report.Goals(*vars(limits).values()), []
    first_seed = secrets.randbits(31) if seed is None else seed
    for number, each in enumerate(_rates(rate)):
        load = Workload(workload, rate=each, seed=first_seed + number, **vars(shape))
        lanes, console = load.lanes(), Console(stderr=True)
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as bar:
            task = bar.add_task(f"{each:g} a second" if each else "Requests", total=load.count)
            ended = uvloop.run(run_load(server, lanes, load.seconds, lambda: bar.advance(task)))  # noqa: B023
        settings = {"name": name or "", "workload": asdict(load), "goals": asdict(goals)}
        runs.append(settings | report.summarize(*ended, goals))
        if not as_json:
            for part in report.describe(runs[-1]):
                Console().print(part)
        if output:
            output.write_text(report.as_json(runs))
    if as_json:
        print(report.as_json(runs))
    if plot:
        draw(runs, plot)
    if any(run["failed"] for run in runs):
        raise Exit(1)


def plot(
    reports: Annotated[list[Path], Argument(help="Files from `bench serve --output`.")],
    output: Annotated[Path, Option(help="A PNG, SVG or PDF file.")] = Path("runs.png"),
) -> None:
    """Compare saved runs in one plot."""
    from splitserve.bench.plot import draw
    from splitserve.bench.report import read_runs

    draw([run for path in reports for run in read_runs(path)], output)
    print(f"Wrote {output}.")


def _rates(text: str | None) -> list[float] | list[None]:
    if text is None:
        return [None]
    with contextlib.suppress(ValueError):
        rates = list(map(float, text.split(",")))
        if all(0 < rate < math.inf for rate in rates):
            return rates
    raise UserError(f"--rate {text!r} should be a positive number, or several with commas.")
