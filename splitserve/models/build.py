"""Builds the model that a config's family calls for."""

from typing import Any

from splitserve.distributed.collectives import Collectives
from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.interface import Kernels
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import Decoder
from splitserve.models.deepseek_v3.config import DeepseekV3Config
from splitserve.models.deepseek_v3.model import DeepseekV3Model
from splitserve.models.deepseek_v4.config import DeepseekV4Config
from splitserve.models.deepseek_v4.model import DeepseekV4Model
from splitserve.models.deepseek_v32.config import DeepseekV32Config
from splitserve.models.deepseek_v32.model import DeepseekV32Model
from splitserve.models.llama.config import LlamaConfig
from splitserve.models.llama.model import LlamaModel
from splitserve.models.shard import ModelShard
from splitserve.models.weight_reader import WeightReader

_MODELS: dict[type[ModelConfig], type[Decoder]] = {
    DeepseekV3Config: DeepseekV3Model,
    DeepseekV32Config: DeepseekV32Model,
    DeepseekV4Config: DeepseekV4Model,
    LlamaConfig: LlamaModel,
}


def make_model(
    build: BuildContext,
    context_length: int,
    exchange: ExpertExchange | None = None,
    progress: Progress = lambda fraction: None,
) -> Decoder:
    return _MODELS[type(build.config)](build, context_length, exchange, progress)


def whole_model(
    config: ModelConfig, kernels: Kernels[Any], read: WeightReader, context_length: int
) -> Decoder:
    shard = ModelShard.whole(config)
    collectives = Collectives(shard.coords, kernels.device)
    return make_model(BuildContext(config, shard, kernels, collectives, read), context_length)
