"""`splitserve plan`."""

import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from splitserve.cli import flags
from splitserve.config import ApiKey, CaCerts, EngineConfig, LatencyTargets, Role
from splitserve.errors import UserError
from splitserve.layout import MAX_RANKS, Layout
from splitserve.planner.cards import card_named, parse_memory

if TYPE_CHECKING:
    from splitserve.simulation.sizing import Load

# Layouts are ranked for requests of these lengths, unless flags give others.
_USUAL_INPUT_LEN = 2048
_USUAL_OUTPUT_LEN = 512


def _sizing_option(help_text: str, **settings: Any) -> Any:
    return Option(help=help_text, rich_help_panel="Sizing", **settings)


def _length_option(help_text: str) -> Any:
    return _sizing_option(help_text, parser=flags.parse_count, metavar="COUNT")


@dataclass(frozen=True)
class SizingFlags:
    rate: Annotated[float | None, _sizing_option("Requests a second to size a cluster for.")] = None
    input_len: Annotated[int | None, _length_option("Uncached tokens in a prompt.")] = None
    output_len: Annotated[int | None, _length_option("Tokens in an answer.")] = None
    url: Annotated[str | None, _sizing_option("A gateway whose workers' costs to use.")] = None
    api_key: ApiKey = None
    ssl_ca_certs: CaCerts = None

    def load(self) -> "Load":
        """Its rate is 0 if there is nothing to size."""
        from splitserve.simulation.sizing import Load

        if self.rate is not None and not 0 < self.rate < math.inf:
            raise UserError(f"--rate should be a positive number, not {self.rate}.")
        if self.rate and not (self.input_len and self.output_len):
            raise UserError("--rate needs --input-len and --output-len.")
        lengths = (self.input_len or _USUAL_INPUT_LEN, self.output_len or _USUAL_OUTPUT_LEN)
        return Load(self.rate or 0, *lengths)

    def status(self) -> dict[str, Any] | None:
        from splitserve.cli.gateway_client import ask_gateway

        if not (self.url and self.rate):
            return None
        gateway = flags.GatewayFlags(self.url, self.api_key, self.ssl_ca_certs)
        return ask_gateway(gateway, "/status", "workers")


@flags.with_flag_groups
def plan(
    model: Annotated[str, Argument(help="A Hugging Face name, a folder or a config file.")],
    engine_config: EngineConfig,
    sizing: SizingFlags,
    targets: LatencyTargets,
    device_memory: Annotated[
        str | None, Option(help="For each rank: a size such as 141GiB, or H200.")
    ] = None,
    prefill: Annotated[list[str] | None, Option(help="A prefill worker's layout.")] = None,
    decode: Annotated[list[str] | None, Option(help="A decode worker's layout.")] = None,
    gpus: Annotated[
        int | None, Option(min=1, max=MAX_RANKS, help="List the layouts that fit this many.")
    ] = None,
    devices: Annotated[Literal["gpu", "cpu"], Option(help="What the ranks compute on.")] = "gpu",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show each rank's memory under a layout, find layouts, or size a cluster for a load."""
    from splitserve.cli.plan_tables import print_answer
    from splitserve.kernels.select import backend_to_plan_for
    from splitserve.simulation.answer import PlanQuestion, answer

    load = sizing.load()
    status = sizing.status()
    if device_memory is None and status is None:
        raise UserError(
            "Give --device-memory, such as 80GiB or H200. To size a cluster by a running one, give "
            "--url and --rate instead."
        )
    has_layouts = bool(decode or [layout for layout in prefill or [] if layout != "none"])
    question = PlanQuestion(
        model=model,
        engine_config=engine_config,
        workers=_workers(prefill or [], decode or []),
        chooses_layouts=bool(gpus) and not has_layouts,
        devices=gpus,
        backend=backend_to_plan_for(devices, parse_memory(device_memory))
        if device_memory
        else None,
        card=card_named(device_memory) if device_memory and devices == "gpu" else None,
        load=load,
        targets=targets,
        status=status,
    )
    result = answer(question)
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        print_answer(result)
    if result.memory.problems:
        raise UserError("\n".join(result.memory.problems))


def _workers(prefill: list[str], decode: list[str]) -> list[tuple[Role, Layout]]:
    """Reads --prefill and --decode. If they name no worker, these are the ones that `up` starts."""
    if not prefill and not decode:
        return [("prefill", Layout()), ("decode", Layout())]
    if prefill == ["none"] and not decode:
        return [("decode", Layout())]
    workers: list[tuple[Role, Layout]] = []
    workers += [("prefill", Layout.parse(text)) for text in prefill if text != "none"]
    workers += [("decode", Layout.parse(text)) for text in decode]
    return workers
