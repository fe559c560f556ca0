"""Plans the memory of workers for a machine that need not be this one. It imports no torch.

The field names here are the keys that `splitserve plan --json` prints.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from splitserve.config import EngineConfig, Role
from splitserve.kernels.backend import Backend
from splitserve.kvcache.spec import FULL
from splitserve.layout import Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.models.tensors import count_parameters
from splitserve.planner.advice import refusal
from splitserve.planner.cards import Card
from splitserve.planner.plan import Plan, make_plan, why_illegal
from splitserve.planner.step_time import estimate_step

# A decode worker's step is estimated at this context, for these streams and for the most that fit.
_ESTIMATED_CONTEXT = 4096
_ESTIMATED_STREAMS = (1, 16)


@dataclass(frozen=True)
class RankReport:
    # The rank's first and last layer.
    layers: tuple[int, int]
    weight_bytes: int
    workspace_bytes: int
    # The captured graphs are a part of the workspace.
    graph_bytes: int
    communication_bytes: int
    kv_bytes: int


@dataclass(frozen=True)
class StepEstimate:
    # These are the streams in a step of one replica, and the tokens in each.
    streams: int
    context: int
    ms: float
    # One replica's ranks could each hold a slice of every expert, and then none would be busiest.
    ms_with_ep_1: float | None


@dataclass(frozen=True)
class WorkerReport:
    role: Role
    layout: str
    # This is zero if the worker does not fit.
    kv_tokens: int
    redundant_experts: int
    ranks: list[RankReport]
    # Only a decode worker that fits on a named GPU has these.
    estimated_steps: list[StepEstimate]
    # What each rank may use of its device's memory. Only the tables show it.
    usable_bytes: int


@dataclass(frozen=True)
class PlanReport:
    parameters: int
    kv_bytes_per_token: int
    problems: list[str]
    # A worker whose layout cannot work at all has a problem and no report.
    workers: list[WorkerReport]

    def as_json(self) -> dict[str, Any]:
        workers = [asdict(worker) for worker in self.workers]
        for worker in workers:
            del worker["usable_bytes"]
        return {
            "parameters": self.parameters,
            "kv_bytes_per_token": self.kv_bytes_per_token,
            "fits": not self.problems,
            "problems": self.problems,
            # The workers are under this key in the released format.
            "clusters": workers,
        }


def plan_workers(
    config: ModelConfig,
    workers: list[tuple[Role, Layout]],
    engine_config: EngineConfig,
    backend: Backend | None,
    card: Card | None = None,
) -> PlanReport:
    """Without a backend, only the model is described."""
    reports = []
    problems = []
    if backend:
        for role, layout in workers:
            report, problem = _plan_worker(config, role, layout, engine_config, backend, card)
            if report:
                reports.append(report)
            if problem and problem not in problems:
                problems.append(problem)
        # The cache's type is the same under every layout.
        engine_config = backend.with_defaults(engine_config, Layout())
    cache = config.with_speculation(engine_config).cache_spec(
        engine_config.cache_dtype(config.dtype), engine_config.block_size
    )
    return PlanReport(count_parameters(config), cache.token_bytes, problems, reports)


def _plan_worker(
    config: ModelConfig,
    role: Role,
    layout: Layout,
    engine_config: EngineConfig,
    backend: Backend,
    card: Card | None,
) -> tuple[WorkerReport | None, str | None]:
    """An illegal layout has only a refusal, and one that is too large has a report as well."""
    role_config = engine_config.for_role(role)
    report = None
    problem = why_illegal(config, layout)
    if not problem:
        plan = make_plan(config, layout, role_config, backend)
        report = _describe_worker(role, plan, card)
        problem = plan.problem
    if not problem:
        return report, None
    return report, refusal(config, layout, role_config, lambda _: backend, problem)


def _describe_worker(role: Role, plan: Plan, card: Card | None) -> WorkerReport:
    blocks = plan.blocks[FULL]
    ranks = [
        RankReport(
            layers=(rank.layers[0], rank.layers[-1]),
            weight_bytes=rank.weight_bytes,
            workspace_bytes=rank.workspace_bytes,
            graph_bytes=plan.footprint.graphs(RankCoords(plan.layout, index)),
            communication_bytes=rank.communication_bytes,
            kv_bytes=rank.block_bytes * blocks + rank.window_bytes,
        )
        for index, rank in enumerate(plan.ranks)
    ]
    return WorkerReport(
        role=role,
        layout=str(plan.layout),
        kv_tokens=blocks * plan.cache.block_size * plan.layout.dp,
        redundant_experts=plan.footprint.redundant_experts,
        ranks=ranks,
        estimated_steps=_estimate_steps(plan, card) if card and blocks and role == "decode" else [],
        usable_bytes=plan.usable_bytes,
    )


def _estimate_steps(plan: Plan, card: Card) -> list[StepEstimate]:
    cached_tokens = plan.blocks[FULL] * plan.cache.block_size
    context = min(_ESTIMATED_CONTEXT, plan.context_length, cached_tokens)
    running = min(plan.engine_config.max_num_seqs, cached_tokens // context)
    # A pipeline divides the streams among the steps that are in flight.
    most = max(1, running // plan.layout.pp)

    layout = plan.layout
    sliced = replace(layout, ep=1)
    has_choice = layout.dp == 1 and layout.ep > 1 and bool(plan.config.expert_layers)
    can_slice = has_choice and not why_illegal(plan.config, sliced)

    def step_ms(other: Layout, streams: int) -> float:
        footprint = replace(plan.footprint, layout=other)
        return round(estimate_step(footprint, card, streams, context).total, 1)

    estimates = []
    for streams in sorted({min(each, most) for each in (*_ESTIMATED_STREAMS, most)}):
        sliced_ms = step_ms(sliced, streams) if can_slice else None
        estimates.append(StepEstimate(streams, context, step_ms(layout, streams), sliced_ms))
    return estimates
