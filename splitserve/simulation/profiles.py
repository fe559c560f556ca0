"""Where the simulator's costs come from: a running cluster, or an estimate for a card."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitserve.config import EngineConfig, Role
from splitserve.engine.cost_model import fit_costs
from splitserve.engine.costs import NO_WORK, StepCosts, Work
from splitserve.engine.executor import ExecutorTraits
from splitserve.errors import UserError
from splitserve.kvcache.spec import FULL
from splitserve.planner.cards import Card
from splitserve.planner.plan import Plan
from splitserve.planner.step_time import estimate_prompt_step, estimate_step
from splitserve.simulation.replica import ReplicaProfile


@dataclass(frozen=True)
class WorkerProfile:
    layout: str
    devices: int
    replicas: int
    replica: ReplicaProfile
    # A prompt and its answer together may have at most this many tokens.
    max_model_len: int


def measured_profiles(status: dict[str, Any]) -> dict[Role, WorkerProfile]:
    """Each role's profile is the median of its workers that have the first one's layout."""
    profiles: dict[Role, WorkerProfile] = {}
    roles: tuple[Role, ...] = ("prefill", "decode")
    for role in roles:
        workers = [worker for worker in status["workers"] if worker["role"] == role]
        alike = [worker for worker in workers if worker["layout"] == workers[0]["layout"]]
        if alike:
            profiles[role] = _measured_profile(alike, status["model"]["max_model_len"])
    if "decode" not in profiles:
        raise UserError("The cluster at --url has no decode worker. Wait until it is ready.")
    return profiles


def _measured_profile(workers: list[dict[str, Any]], max_model_len: int) -> WorkerProfile:
    first = workers[0]
    if not all(worker.get("costs") and any(worker["costs"].values()) for worker in workers):
        raise UserError(f"{first['id']} at --url reports no costs. Upgrade it to this release.")
    prices = {
        name: statistics.median(worker["costs"][name] for worker in workers)
        for name in StepCosts._fields
    }
    settings = first["step_settings"]
    config = EngineConfig(
        block_size=settings["block_size"],
        max_num_seqs=settings["max_num_seqs"],
        max_num_batched_tokens=settings["max_num_batched_tokens"],
    )
    traits = ExecutorTraits(
        pipeline_stages=settings["pipeline_stages"],
        supports_overlap=settings["overlaps_steps"],
        plans_early=settings["plans_early"],
        shares_cores=settings.get("shares_cores", False),
    )
    cache_tokens = first["kv_blocks"]["total"] // first["replicas"] * config.block_size
    replica = ReplicaProfile(StepCosts(**prices), cache_tokens, config, traits)
    longest = min(max_model_len, cache_tokens)
    return WorkerProfile(first["layout"], len(first["ranks"]), first["replicas"], replica, longest)


def estimated_profile(plan: Plan, card: Card, context: int) -> WorkerProfile:
    """The costs are fitted to estimates of steps with up to `context` tokens of context."""
    layout = plan.layout
    cache_tokens = plan.blocks[FULL] * plan.cache.block_size
    config = EngineConfig(
        block_size=plan.cache.block_size,
        max_num_seqs=plan.engine_config.max_num_seqs,
        max_num_batched_tokens=plan.engine_config.step_tokens,
        prompt_tokens_beside_decodes=plan.engine_config.prompt_tokens_beside_decodes,
    )
    # An estimate is for all the stages of a pipeline, and costs are for one.
    costs = _estimated_costs(plan, card, context).scaled(1 / layout.pp)
    traits = ExecutorTraits(layout.pp, supports_overlap=True)
    replica = ReplicaProfile(costs, cache_tokens, config, traits)
    longest = min(plan.context_length, cache_tokens)
    return WorkerProfile(str(layout), layout.ranks, layout.dp, replica, longest)


def _estimated_costs(plan: Plan, card: Card, context: int) -> StepCosts:
    footprint = plan.footprint
    estimates: dict[Work, float] = {}
    for position in (0, context // 2, context):
        for streams in _doublings(1, plan.engine_config.max_decode_rows):
            work = Work(stream_rows=streams, stream_keys=streams * position)
            estimates[work] = estimate_step(footprint, card, streams, position).total
        for tokens in _doublings(16, plan.engine_config.step_tokens):
            work = NO_WORK.with_chunk(position, tokens)
            estimates[work] = estimate_prompt_step(footprint, card, tokens, position)
    terms = np.array([work.terms for work in estimates])
    seconds = np.array(list(estimates.values())) / 1000
    return fit_costs(terms, seconds, np.ones(len(seconds)))


def _doublings(least: int, most: int) -> list[int]:
    return [size for power in range(most.bit_length()) if (size := least << power) < most] + [most]
