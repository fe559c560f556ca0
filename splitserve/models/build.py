"""Builds the model that a config's family calls for."""

from typing import Any

from splitserve.checkpoint.weights import Progress, WeightReader
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.interface import Kernels
from splitserve.models.build_context import Parts
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import Decoder
from splitserve.models.deepseek_v3.config import LatentConfig
from splitserve.models.deepseek_v3.model import LatentModel
from splitserve.models.deepseek_v4.config import CompressedConfig
from splitserve.models.deepseek_v4.model import CompressedModel
from splitserve.models.deepseek_v32.config import SparseConfig
from splitserve.models.deepseek_v32.model import SparseModel
from splitserve.models.llama.config import GroupedConfig
from splitserve.models.llama.model import GroupedModel
from splitserve.models.shard import Share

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
