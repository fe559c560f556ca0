"""Puts together what `splitserve plan` was asked: memory, layouts that fit, and a sizing."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from splitserve.checkpoint.hub import find_config
from splitserve.config import EngineConfig, LatencyTargets, Role
from splitserve.errors import UserError
from splitserve.kernels.backend import Backend
from splitserve.launch.plan_report import PlanReport, plan_workers
from splitserve.layout import Layout
from splitserve.models.config import ModelConfig
from splitserve.models.registry import read_config
from splitserve.planner.cards import Card
from splitserve.planner.plan import make_plan
from splitserve.simulation.layouts import RankedLayout, rank_layouts
from splitserve.simulation.profiles import WorkerProfile, estimated_profile, measured_profiles
from splitserve.simulation.sizing import Load, Sizing, size_cluster

_MOST_LISTED_LAYOUTS = 10
# Layouts are compared at this share of their peak, since a simulation will ask for some slack.
_USUAL_UTILIZATION = 0.8

Workers = list[tuple[Role, Layout]]


@dataclass(frozen=True)
class PlanQuestion:
    model: str
    engine_config: EngineConfig
    workers: Workers
    # If this is set, `workers` gives only the roles, and the layouts are to be found.
    chooses_layouts: bool
    devices: int | None
    # Without a backend, no memory is planned.
    backend: Backend | None
    card: Card | None
    # A cluster is sized only if this has a rate.
    load: Load
    targets: LatencyTargets
    # This is the status of a running cluster, whose costs replace the card's estimate.
    status: dict[str, Any] | None


@dataclass(frozen=True)
class SizingReport:
    sizing: Sizing
    prefill_layout: str | None
    decode_layout: str
    devices: int
    costs: Literal["measured", "estimated"]


@dataclass(frozen=True)
class PlanAnswer:
    load: Load
    # If there are `layouts`, this has one worker for each.
    memory: PlanReport
    layouts: list[RankedLayout] = field(default_factory=list)
    sizing: SizingReport | None = None

    def as_json(self) -> dict[str, Any]:
        report = self.memory.as_json()
        for worker, ranked in zip(report["clusters"], self.layouts, strict=False):
            worker.update(asdict(ranked), layout=worker["layout"])
        if self.sizing:
            details = asdict(self.sizing)
            report["sizing"] = details.pop("sizing") | details
        return report


def answer(question: PlanQuestion) -> PlanAnswer:
    config = read_config(find_config(question.model))
    workers = question.workers if question.backend else []
    layouts = []
    if question.chooses_layouts and question.backend:
        layouts = _ranked(question, config, "decode")[:_MOST_LISTED_LAYOUTS]
        workers = [("decode", each.layout) for each in layouts]
    memory = plan_workers(config, workers, question.engine_config, question.backend, question.card)
    result = PlanAnswer(question.load, memory, layouts)

    if question.chooses_layouts and question.backend and not layouts:
        return _with_problem(result, _why_none_fits(question, config))
    needed = sum(layout.ranks for _, layout in workers)
    if not layouts and question.devices and needed > question.devices:
        problem = f"These workers need {needed:,} devices, and --gpus is {question.devices:,}."
        return _with_problem(result, problem)
    if memory.problems or not question.load.rate:
        return result

    sizing = _size(question, config)
    result = replace(result, sizing=sizing)
    if question.devices and sizing.devices > question.devices:
        problem = f"This load needs {sizing.devices:,} devices, and --gpus is {question.devices:,}."
        return _with_problem(result, problem)
    return result


def _with_problem(result: PlanAnswer, problem: str) -> PlanAnswer:
    return replace(
        result, memory=replace(result.memory, problems=[*result.memory.problems, problem])
    )


def _ranked(question: PlanQuestion, config: ModelConfig, role: Role) -> list[RankedLayout]:
    assert question.devices and question.backend
    return rank_layouts(
        config,
        question.devices,
        role,
        question.engine_config,
        question.backend,
        question.card,
        question.load,
        question.targets,
    )


def _why_none_fits(question: PlanQuestion, config: ModelConfig) -> str:
    """Gives the refusal of the widest tensor-parallel layout, which names causes and remedies."""
    assert question.devices and question.backend
    tp = min(8, 1 << (question.devices.bit_length() - 1))
    pp = min(question.devices // tp, config.num_hidden_layers)
    widest: Workers = [("decode", Layout(tp=tp, pp=pp, ep=tp))]
    refusals = plan_workers(config, widest, question.engine_config, question.backend).problems
    return " ".join([f"No usual layout fits --gpus {question.devices}.", *refusals])


def _size(question: PlanQuestion, config: ModelConfig) -> SizingReport:
    if question.status:
        profiles = measured_profiles(question.status)
    else:
        profiles = _estimated_profiles(question, config)
    if all(role == "decode" for role, _ in question.workers):
        profiles.pop("prefill", None)
    sizing = size_cluster(profiles, question.load, question.targets)
    prefill = profiles.get("prefill")
    devices = sizing.decode_workers * profiles["decode"].devices
    if prefill:
        devices += sizing.prefill_workers * prefill.devices
    return SizingReport(
        sizing=sizing,
        prefill_layout=prefill.layout if prefill else None,
        decode_layout=profiles["decode"].layout,
        devices=devices,
        costs="measured" if question.status else "estimated",
    )


def _estimated_profiles(question: PlanQuestion, config: ModelConfig) -> dict[Role, WorkerProfile]:
    if not (question.card and question.backend):
        raise UserError(
            "Sizing needs to know the workers' speed. Name a card, as in --device-memory H200, or "
            "give the --url of a running cluster."
        )
    layouts = dict(question.workers)
    if "decode" not in layouts or len(set(question.workers)) > len(layouts):
        raise UserError("Sizing needs one --decode layout, and at most one --prefill layout.")
    if question.chooses_layouts:
        layouts = {role: _cheapest_layout(question, config, role) for role in layouts}
    context = question.load.input_len + question.load.output_len
    profiles = {}
    for role, layout in layouts.items():
        plan = make_plan(config, layout, question.engine_config.for_role(role), question.backend)
        profiles[role] = estimated_profile(plan, question.card, context)
    return profiles


def _cheapest_layout(question: PlanQuestion, config: ModelConfig, role: Role) -> Layout:
    """The layout whose whole workers carry a role's load on the fewest devices."""
    load = question.load
    tokens_per_s = load.rate * (load.output_len if role == "decode" else load.input_len)

    def devices_needed(ranked: RankedLayout) -> float:
        each_worker = _USUAL_UTILIZATION * ranked.tokens_per_s(role) / ranked.workers
        if not each_worker:
            return math.inf
        return math.ceil(tokens_per_s / each_worker) * ranked.layout.ranks

    ranked = _ranked(question, config, role)
    if not ranked:
        raise UserError(f"No {role} worker fits --gpus {question.devices}. Try --prefill none.")
    return min(ranked, key=devices_needed).layout
