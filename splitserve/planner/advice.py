"""Refuses a layout that cannot work, naming the cause and the nearest layouts that do."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.backend import Backend
from splitserve.layout import MAX_RANKS, Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.planner.footprint import Footprint
from splitserve.planner.plan import Plan, make_plan, why_illegal

# Ranks on one host divide its memory, so a rank's backend depends on the layout.
BackendFor = Callable[[Layout], Backend]

_MOST_PLANS_TRIED = 40
_MOST_SUGGESTIONS = 3
# The number of devices matters most to whoever has to find them.
_DISTANCE_WEIGHTS = {"ranks": 2, "dp": 1, "tp": 1, "pp": 1, "expert_slices": 0.5}


def checked_plan(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend_for: BackendFor
) -> Plan:
    """Returns a plan that fits, or raises UserError."""
    problem = why_illegal(config, layout)
    if problem is None:
        plan = make_plan(config, layout, engine_config, backend_for(layout))
        if plan.problem is None:
            return plan
        problem = plan.problem
    raise UserError(refusal(config, layout, engine_config, backend_for, problem))


def refusal(
    config: ModelConfig,
    layout: Layout,
    engine_config: EngineConfig,
    backend_for: BackendFor,
    problem: str,
) -> str:
    nearest = nearest_layouts(config, layout, engine_config, backend_for)
    listed = "; ".join(map(str, nearest))
    advice = f"Nearest layouts that work: {listed}" if nearest else "No nearby layout does"
    return f"The layout {layout} cannot work: {problem}. {advice}."


def nearest_layouts(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend_for: BackendFor
) -> list[Layout]:
    def weights_could_fit(other: Layout) -> bool:
        """A quick test that spares most of the full plans."""
        backend = backend_for(other)
        footprint = Footprint(config, other, backend.with_defaults(engine_config, other), backend)
        all_layers = footprint.weights(RankCoords(other, 0), range(config.num_hidden_layers))
        return all_layers / other.pp < backend.usable_bytes(engine_config)

    def fits(other: Layout) -> bool:
        return make_plan(config, other, engine_config, backend_for(other)).problem is None

    by_distance = sorted(_candidates(config, layout), key=lambda other: _distance(layout, other))
    hopeful = islice(filter(weights_could_fit, by_distance), _MOST_PLANS_TRIED)
    return list(islice(filter(fits, hopeful), _MOST_SUGGESTIONS))


def _candidates(config: ModelConfig, layout: Layout) -> list[Layout]:
    """Legal layouts of the usual sizes, and the given one with other expert groups."""
    heads = config.num_attention_heads
    dp_sizes = sorted({layout.dp, layout.stage_ranks, *(2**power for power in range(9))})
    tp_sizes = [tp for tp in range(1, heads + 1) if heads % tp == 0]
    pp_sizes = sorted({min(layout.pp, config.num_hidden_layers), 1, 2, 3, 4, 8, 16})
    found = [Layout(dp, tp, pp, dp * tp) for dp in dp_sizes for tp in tp_sizes for pp in pp_sizes]
    found += [replace(layout, ep=ep) for ep in range(1, layout.stage_ranks + 1)]
    return [
        other
        for other in dict.fromkeys(found)
        if other != layout and other.ranks <= MAX_RANKS and not why_illegal(config, other)
    ]


def _distance(one: Layout, other: Layout) -> float:
    return sum(
        weight * abs(math.log(max(1, getattr(one, name)) / getattr(other, name)))
        for name, weight in _DISTANCE_WEIGHTS.items()
    )
