"""Builds the model that a config's family calls for."""

from typing import Any

from splitserve.kernels.interface import Kernels
from splitserve.model.collectives import Collectives
from splitserve.model.compressed import CompressedModel
from splitserve.model.config import ModelConfig
from splitserve.model.decoder import Decoder
from splitserve.model.expert_exchange import ExpertExchange
from splitserve.model.families.compressed import CompressedConfig
from splitserve.model.families.grouped import GroupedConfig
from splitserve.model.families.latent import LatentConfig
from splitserve.model.families.sparse import SparseConfig
from splitserve.model.grouped import GroupedModel
from splitserve.model.latent import LatentModel
from splitserve.model.parts import Parts
from splitserve.model.share import Share
from splitserve.model.sparse import SparseModel
from splitserve.model.weights import Progress, WeightReader

_MODELS: dict[type[ModelConfig], type[Decoder]] = {
    LatentConfig: LatentModel,
    SparseConfig: SparseModel,
    CompressedConfig: CompressedModel,
    GroupedConfig: GroupedModel,
}


def make_model(
    parts: Parts,
    context_length: int,
    exchange: ExpertExchange | None = None,
    progress: Progress = lambda fraction: None,
) -> Decoder:
    return _MODELS[type(parts.config)](parts, context_length, exchange, progress)


def whole_model(
    config: ModelConfig, kernels: Kernels[Any], read: WeightReader, context_length: int
) -> Decoder:
    share = Share.whole(config)
    collectives = Collectives(share.place, kernels.device)
    return make_model(Parts(config, share, kernels, collectives, read), context_length)
