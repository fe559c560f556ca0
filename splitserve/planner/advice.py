"""Refuses a layout that cannot work, naming the cause and the nearest layouts that do."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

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
# These settings cost memory, and no advice takes them below these values.
_LEANEST: dict[str, Any] = {
    "max_num_seqs": 1,
    "max_num_batched_tokens": 16,
    "redundant_experts": 0,
    "speculative_tokens": 0,
}
_TP_SIZES = (1, 2, 4, 8, 16)
_PP_SIZES = (1, 2, 3, 4, 8)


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
    if not why_illegal(config, layout):
        settings = _settings_that_fit(config, layout, engine_config, backend_for(layout))
        if settings:
            advice = f"It fits with {', or with '.join(settings)}. {advice}"
    return f"The layout {layout} cannot work: {problem}. {advice}."


def _settings_that_fit(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend: Backend
) -> list[str]:
    """Halves each setting that costs memory until the layout fits, and then both sizes together."""
    if not _weights_could_fit(config, layout, replace(engine_config, **_LEANEST), backend):
        return []
    given = make_plan(config, layout, engine_config, backend).engine_config
    given = replace(given, max_num_batched_tokens=given.step_tokens)

    def halved_until_it_fits(*names: str) -> str | None:
        values: dict[str, Any] = {name: getattr(given, name) for name in names}
        while any(values[name] > _LEANEST[name] for name in names):
            values = {name: max(_LEANEST[name], value // 2) for name, value in values.items()}
            if not make_plan(config, layout, replace(given, **values), backend).problem:
                return " ".join(f"--{name.replace('_', '-')} {values[name]}" for name in names)
        return None

    alone = [flag for name in _LEANEST if (flag := halved_until_it_fits(name))]
    if alone:
        return alone
    together = halved_until_it_fits("max_num_seqs", "max_num_batched_tokens")
    return [together] if together else []


def fitting_plans(
    config: ModelConfig, devices: int, engine_config: EngineConfig, backend: Backend
) -> list[Plan]:
    """The plans of all the usual layouts that need at most this many devices."""
    layouts = []
    for tp in _TP_SIZES:
        for pp in _PP_SIZES:
            most_replicas = devices // (tp * pp)
            powers = (2**power for power in range(most_replicas.bit_length()))
            # Replicas of a dense model share nothing, so they might as well be separate workers.
            dp_sizes = {most_replicas, *powers} if config.expert_layers else {min(1, most_replicas)}
            layouts += [Layout(dp, tp, pp, dp * tp) for dp in sorted(dp_sizes) if dp]
    layouts += [
        replace(layout, ep=1)
        for layout in layouts
        if layout.dp == 1 and layout.ep > 1 and config.expert_layers
    ]
    plans = (
        make_plan(config, layout, engine_config, backend)
        for layout in layouts
        if not why_illegal(config, layout)
        and _weights_could_fit(config, layout, engine_config, backend)
    )
    return [plan for plan in plans if not plan.problem]


def _weights_could_fit(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend: Backend
) -> bool:
    """A quick test that spares most of the full plans."""
    footprint = Footprint(config, layout, backend.with_defaults(engine_config, layout), backend)
    all_layers = footprint.weights(RankCoords(layout, 0), range(config.num_hidden_layers))
    return all_layers / layout.pp < backend.usable_bytes(engine_config)


def nearest_layouts(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend_for: BackendFor
) -> list[Layout]:
    def weights_could_fit(other: Layout) -> bool:
        return _weights_could_fit(config, other, engine_config, backend_for(other))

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
