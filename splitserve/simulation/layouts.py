"""Ranks the layouts that fit a number of devices."""

from dataclasses import dataclass

from splitserve.config import EngineConfig, LatencyTargets, Role
from splitserve.kernels.backend import Backend
from splitserve.kvcache.spec import FULL
from splitserve.layout import Layout
from splitserve.models.config import ModelConfig
from splitserve.planner.advice import fitting_plans
from splitserve.planner.cards import Card
from splitserve.planner.plan import Plan
from splitserve.simulation.profiles import estimated_profile
from splitserve.simulation.sizing import Load, decode_capacity


@dataclass(frozen=True)
class RankedLayout:
    layout: Layout
    # This many workers of the layout fit on the devices. The other figures are for all of them.
    workers: int
    total_kv_tokens: int
    # These are estimates, and None unless the card is known. They are 0 if the targets are missed.
    output_tokens_per_s: int | None = None
    prompt_tokens_per_s: int | None = None

    def tokens_per_s(self, role: Role) -> int:
        return (self.output_tokens_per_s if role == "decode" else self.prompt_tokens_per_s) or 0


def rank_layouts(
    config: ModelConfig,
    devices: int,
    role: Role,
    engine_config: EngineConfig,
    backend: Backend,
    card: Card | None,
    load: Load,
    targets: LatencyTargets,
) -> list[RankedLayout]:
    """Best is the highest estimated throughput in this role or, with no card, the largest cache."""
    plans = fitting_plans(config, devices, engine_config.for_role(role), backend)
    ranked = [_rate(plan, devices // plan.layout.ranks, card, load, targets) for plan in plans]
    ranked.sort(key=lambda each: (each.tokens_per_s(role), each.total_kv_tokens), reverse=True)
    return ranked


def _rate(
    plan: Plan, workers: int, card: Card | None, load: Load, targets: LatencyTargets
) -> RankedLayout:
    kv_tokens = workers * plan.layout.dp * plan.blocks[FULL] * plan.cache.block_size
    if card is None:
        return RankedLayout(plan.layout, workers, kv_tokens)
    profile = estimated_profile(plan, card, load.input_len + load.output_len)
    prompt_seconds = profile.replica.costs.prompt_seconds(0, load.input_len)
    prompt_rate = workers * profile.replicas * load.input_len / prompt_seconds
    # A lone prompt keeps only one stage of a pipeline busy, unless it is cut into many chunks.
    is_too_slow = plan.layout.pp * prompt_seconds > targets.ttft_seconds
    if is_too_slow or load.input_len > profile.max_model_len:
        prompt_rate = 0
    output_rate = workers * decode_capacity(profile, load, targets)
    return RankedLayout(plan.layout, workers, kv_tokens, round(output_rate), round(prompt_rate))
