"""Translates the scheduler's settings and costs to and from the messages of common.proto."""

import math

from splitserve.config import EngineConfig
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.sequence import Precedence
from splitserve.errors import InvalidRequestError
from splitserve.v1 import common_pb2


def precedence_to_message(precedence: Precedence) -> common_pb2.Precedence:
    return common_pb2.Precedence(**precedence._asdict())


def precedence_from_message(message: common_pb2.Precedence) -> Precedence:
    if not 0 <= message.weight < math.inf:
        raise InvalidRequestError(f"A tenant's weight cannot be {message.weight}.")
    return Precedence(message.priority, message.tenant, message.weight or 1)


def costs_to_message(costs: StepCosts) -> common_pb2.StepCosts:
    return common_pb2.StepCosts(**costs._asdict())


def costs_from_message(message: common_pb2.StepCosts) -> StepCosts:
    return StepCosts(*(getattr(message, name) for name in StepCosts._fields))


def step_settings(config: EngineConfig, traits: ExecutorTraits) -> common_pb2.StepSettings:
    return common_pb2.StepSettings(
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.step_tokens,
        block_size=config.block_size,
        pipeline_stages=traits.pipeline_stages,
        overlaps_steps=traits.supports_overlap,
        plans_early=traits.plans_early,
        shares_cores=traits.shares_cores,
    )
