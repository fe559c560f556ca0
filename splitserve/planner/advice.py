"""Refuses a layout that cannot work, naming the cause and the nearest layouts that do."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.layout import MAX_RANKS, Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.planner.devices import Device
from splitserve.planner.footprint import Footprint
from splitserve.planner.plan import Plan, make_plan, why_illegal

# Ranks on one host divide its memory, so a rank's device depends on the layout.
DeviceFor = Callable[[Layout], Device]

_MOST_PLANS_TRIED = 40


def checked_plan(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, device_for: DeviceFor
) -> Plan:
    if not (problem := why_illegal(config, layout)):
        plan = make_plan(config, layout, engine_config, device_for(layout))
        if not (problem := plan.problem):
            return plan
    raise UserError(refusal(config, layout, engine_config, device_for, problem))


def refusal(
    config: ModelConfig,
    layout: Layout,
    engine_config: EngineConfig,
    device_for: DeviceFor,
    problem: str,
) -> str:
    nearest = nearest_layouts(config, layout, engine_config, device_for)
    listed = "; ".join(map(str, nearest))
    advice = f"Nearest layouts that work: {listed}" if nearest else "No nearby layout does"
    return f"The layout {layout} cannot work: {problem}. {advice}."


def nearest_layouts(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, device_for: DeviceFor
) -> list[Layout]:
    def weights_could_fit(other: Layout) -> bool:
        footprint = Footprint(config, other, engine_config, device_for(other))
        all_layers = footprint.weights(RankCoords(other, 0), range(config.num_hidden_layers))
        share = engine_config.gpu_memory_utilization if footprint.device.is_gpu else 1
        return all_layers / other.pp < footprint.device.memory * share

    def fits(other: Layout) -> bool:
        return not make_plan(config, other, engine_config, device_for(other)).problem

    by_distance = sorted(_candidates(config, layout), key=lambda other: _distance(layout, other))
    hopeful = islice(filter(weights_could_fit, by_distance), _MOST_PLANS_TRIED)
    return list(islice(filter(fits, hopeful), 3))


def _candidates(config: ModelConfig, layout: Layout) -> list[Layout]:
    heads = config.num_attention_heads
    powers = [2**power for power in range(9)]
    found = {
        Layout(dp, tp, pp, dp * tp): None
        for dp in sorted({layout.dp, layout.stage_ranks, *powers})
        for tp in range(1, heads + 1)
        if heads % tp == 0
        for pp in sorted({min(layout.pp, config.num_hidden_layers), 3, *powers[:5]})
    }
    found |= {replace(layout, ep=ep): None for ep in range(1, layout.stage_ranks + 1)}
    return [
        other
        for other in found
        if other != layout and other.ranks <= MAX_RANKS and not why_illegal(config, other)
    ]


def _distance(one: Layout, other: Layout) -> float:
    """The number of devices matters most to whoever has to find them."""
    weighted = {"ranks": 2, "dp": 1, "tp": 1, "pp": 1, "expert_slices": 0.5}
    return sum(
        weight * abs(math.log(max(1, getattr(one, name)) / getattr(other, name)))
        for name, weight in weighted.items()
    )
