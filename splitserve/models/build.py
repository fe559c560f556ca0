"""Builds the model that a config's family calls for."""

import pkgutil
from typing import Any

from splitserve.config import Quantisation
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.interface import Kernels
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import Decoder
from splitserve.models.registry import family_of
from splitserve.models.shard import ModelShard
from splitserve.models.weight_reader import WeightReader


def make_model(
    build: BuildContext,
    context_length: int,
    exchange: ExpertExchange | None = None,
    progress: Progress = lambda fraction: None,
) -> Decoder:
    """Loads one rank's shard. `exchange` is needed when several replicas share the experts."""
    model_class: type[Decoder] = pkgutil.resolve_name(family_of(build.config).model_class)
    return model_class(build, context_length, exchange, progress)


def whole_model(
    config: ModelConfig,
    kernels: Kernels[Any],
    read: WeightReader,
    context_length: int,
    quantisation: Quantisation | None = None,
) -> Decoder:
    """Loads all of a model into this process."""
    shard = ModelShard.whole(config)
    collectives = Collectives(shard.coords, kernels.device)
    build = BuildContext(config, shard, kernels, collectives, read, quantisation)
    return make_model(build, context_length)
