"""Lists the kernel variants that a rank can need, by running its model on tensors with no data."""

from dataclasses import replace

import torch
from torch import Tensor

from splitserve.checkpoint.weights import WeightReader
from splitserve.config import EngineConfig
from splitserve.distributed.collectives import Collectives
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.sequence import Chunk
from splitserve.executor.batches import make_batch, shape_of
from splitserve.kernels.formats import FP4_BLOCK, FP8_BLOCK, ceil_div
from splitserve.kernels.fp8 import FP8
from splitserve.kernels.gpu.backend import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher, Variant
from splitserve.kernels.gpu.targets import Target
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.layout import RankCoords
from splitserve.models.build import make_model
from splitserve.models.build_context import BuildContext
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import Decoder
from splitserve.models.shard import ModelShard
from splitserve.models.tensors import expected_tensors, may_be_fp4, may_be_fp8
from splitserve.planner.experts import place_experts, slots_per_group

_META = torch.device("meta")


class _NoWeights(WeightReader):
    def __init__(self, config: ModelConfig) -> None:
        self._shapes, self._config = expected_tensors(config), config

    def _tensor(self, name: str) -> Tensor:
        shape, is_scale = self._shapes[name.removesuffix("_scale_inv")], name.endswith("_scale_inv")
        if self._config.has_fp4_experts and may_be_fp4(name):
            columns = shape[1] // (FP4_BLOCK if is_scale else 2)
            return torch.empty(shape[0], columns, dtype=torch.uint8, device=_META)
        if is_scale:
            return torch.empty([ceil_div(size, FP8_BLOCK) for size in shape], device=_META)
        dtype = FP8 if self._config.is_fp8 and may_be_fp8(name) else torch.bfloat16
        return torch.empty(shape, dtype=dtype, device=_META)


def empty_model(
    config: ModelConfig, shard: ModelShard, engine_config: EngineConfig, target: Target
) -> Decoder:
    kernels = TritonKernels(
        target, getattr(torch, engine_config.weight_dtype(config)), _META, KernelLauncher()
    )
    build = BuildContext(
        config, shard, kernels, Collectives(RankCoords(), _META), _NoWeights(config)
    )
    return make_model(build, config.context_length(engine_config.max_model_len))


def list_variants(
    config: ModelConfig, coords: RankCoords, engine_config: EngineConfig, target: Target
) -> list[Variant]:
    """Tiles change at powers of two or further apart, so those step sizes meet them all."""
    config = replace(config, uses_mtp=False)  # that layer is like the one before it
    shard = _one_layer_of_each_kind(config, coords, engine_config)
    model = empty_model(config, shard, engine_config, target)
    spec = config.cache_spec(engine_config.cache_dtype(config), engine_config.block_size)
    cache, kernels = KvCache(spec, shard.layers, 2, _META), model.kernels
    assert isinstance(kernels, TritonKernels)
    most, draw = engine_config.max_num_batched_tokens, SampleRequest(SamplingParams(1), 0, 0, [])
    sizes = {most, *(2**power for power in range(most.bit_length()))}
    longest = max(tile.m for tile in kernels.target.tiles.products)
    steps = [(size, 0, True) for size in sizes]
    if model.can_expand:
        steps += [(2, 2**power - 2, False) for power in range(1, longest.bit_length() + 1)]
    with torch.inference_mode():
        for size, start, absorbs in steps:
            chunk = Chunk([0] * size, start, [0] * blocks_for(start + size, spec.block_size), draw)
            model.forward(make_batch([chunk], [absorbs], shape_of([chunk]), spec, _META), cache)
    numbers = torch.empty(1, 2, dtype=torch.int64, device=_META)
    for pool in cache.pools:
        kernels.checksums(pool, numbers[0], 0)
    kernels.sample(torch.empty(1, config.vocab_size, device=_META), numbers.float(), numbers)
    return list(kernels.launch.variants)


def _one_layer_of_each_kind(
    config: ModelConfig, coords: RankCoords, engine_config: EngineConfig
) -> ModelShard:
    layout, count = coords.layout, config.num_hidden_layers
    kinds = list(map(config.layer_kind, range(count)))
    end = max(map(kinds.index, kinds)) + 1
    layers = range(max(i for i in range(end) if set(kinds[i:end]) == set(kinds)), end)
    experts = config.n_routed_experts
    slots = slots_per_group(experts, engine_config.redundant_experts, layout.ep)
    placed = {
        layer: place_experts([0] * experts, layout.ep, slots)
        for layer in filter(config.has_experts, layers)
    }
    return ModelShard(
        RankCoords(replace(layout, pp=1), coords.rank % layout.stage_ranks), layers, placed
    )
