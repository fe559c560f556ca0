"""Runs a rank's model on tensors with no data, so that a backend can compile its kernels ahead."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splitserve.checkpoint.weights import TORCH_TYPES
from splitserve.config import DType, EngineConfig
from splitserve.distributed.all_to_all_exchange import AllToAllExchange
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.exchange_size import ExchangeSize
from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout, shape_of
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.interface import Kernels
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.layout import RankCoords
from splitserve.models.build import make_model
from splitserve.models.build_context import BuildContext
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import Decoder
from splitserve.models.shard import ModelShard
from splitserve.models.tensors import expected_tensors, format_of
from splitserve.models.weight_reader import WeightReader
from splitserve.planner.experts import place_experts, slots_per_group

_META = torch.device("meta")


class EmptyWeights(WeightReader):
    """Has each tensor in the form that the config announces, with no data."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._forms = {
            stored_name: form
            for name, shape in expected_tensors(config).items()
            for stored_name, form in self._format(name).stored_forms(name, shape).items()
        }

    def _format(self, name: str) -> WeightFormat:
        return format_of(self._config, name)

    def _tensor(self, name: str) -> Tensor:
        form = self._forms[name]
        return torch.empty(form.shape, dtype=TORCH_TYPES[form.dtypes[0]], device=_META)


class AbsentCollectives(Collectives):
    """Collectives among ranks that do not exist."""

    def __init__(self, coords: RankCoords) -> None:
        super().__init__(RankCoords(), _META)
        self.coords = coords
        # In an exchange that counts its rows, this rank receives this many.
        self.counted_rows = 1

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        return x.new_empty(len(x), total)

    def all_to_all(
        self,
        received: Tensor,
        sent: Tensor,
        received_rows: list[int] | None = None,
        sent_rows: list[int] | None = None,
    ) -> Tensor:
        return received

    def exchange_counts(self, counts: Tensor) -> tuple[list[int], list[int]]:
        others = [0] * (len(counts) - 1)
        return [0, *others], [self.counted_rows, *others]


def empty_model(
    config: ModelConfig,
    shard: ModelShard,
    engine_config: EngineConfig,
    kernels: Kernels[Any],
    exchange: ExpertExchange | None = None,
) -> Decoder:
    """Builds a model on kernels whose device is torch's `meta`."""
    collectives = Collectives(RankCoords(), _META)
    build = BuildContext(
        config, shard, kernels, collectives, EmptyWeights(config), engine_config.quantization
    )
    return make_model(build, config.context_length(engine_config.max_model_len), exchange)


@dataclass(frozen=True)
class ModelRehearsal:
    """Makes every call that serving can make on one rank."""

    config: ModelConfig
    coords: RankCoords
    engine_config: EngineConfig

    @property
    def dtype(self) -> DType:
        return self.engine_config.weight_dtype(self.config.dtype)

    def run(self, kernels: Kernels[Any], expanded_keys: int) -> None:
        # An MTP layer has the same shapes as the layer before it.
        config = replace(self.config, uses_mtp=False)
        shard = self.one_layer_of_each_kind(config)
        collectives = AbsentCollectives(shard.coords)
        size = self._exchange_size(kernels)
        exchange = AllToAllExchange(collectives, kernels.token_rows, size) if size else None
        model = empty_model(config, shard, self.engine_config, kernels, exchange)
        cache_dtype = self.engine_config.cache_dtype(config.dtype)
        spec = config.cache_spec(cache_dtype, self.engine_config.block_size)
        heads = spec.head_share(self.coords.layout.tp, self.coords.tp_index)
        cache = KvCache(spec, shard.layers, 2, kernels.runtime.allocate, heads)

        for tokens in _sizes_up_to(self.engine_config.step_tokens):
            _run_step(model, cache, tokens, context=tokens, absorbs=True)
        if size:
            # The rows that reach a rank's experts do not depend on its own tokens.
            for rows in _sizes_up_to(size.pass_rows):
                collectives.counted_rows = rows
                _run_step(model, cache, 2, context=2, absorbs=True)
        if model.can_expand:
            for power in range(1, expanded_keys.bit_length() + 1):
                _run_step(model, cache, 2, context=2**power, absorbs=False)

        pair = torch.empty(1, 2, dtype=torch.int64, device=_META)
        for group, pool in cache.pools.items():
            kernels.checksums(pool.view(-1, len(cache.runs(group)[0])), pair[0], 0)
        runtime = kernels.runtime
        if runtime.sampling_kernel and runtime.penalty_kernel:
            scores = torch.empty(1, config.vocab_size, device=_META)
            runtime.sampling_kernel(scores, pair.float(), pair)
            runtime.penalty_kernel(scores, scores.int(), scores, pair, pair.float())

    def one_layer_of_each_kind(self, config: ModelConfig) -> ModelShard:
        """The first short run of layers that has every kind, as a worker with no pipeline."""
        kinds = [config.layer_kind(layer) for layer in range(config.num_hidden_layers)]
        end = max(kinds.index(kind) for kind in kinds) + 1
        start = max(first for first in range(end) if set(kinds[first:end]) == set(kinds))
        layers = range(start, end)

        layout = self.coords.layout
        experts = config.n_routed_experts
        slots = slots_per_group(experts, self.engine_config.redundant_experts, layout.ep)
        placements = {
            layer: place_experts([0] * experts, layout.ep, slots)
            for layer in filter(config.has_experts, layers)
        }
        coords = RankCoords(replace(layout, pp=1), self.coords.rank % layout.stage_ranks)
        return ModelShard(coords, layers, placements)

    def _exchange_size(self, kernels: Kernels[Any]) -> ExchangeSize | None:
        """This has room to replay a whole step, and so for whatever graphs the rank captures."""
        config = self.config
        if self.coords.layout.dp == 1 or not config.expert_layers:
            return None
        return ExchangeSize(
            self.coords.layout,
            config.hidden_size,
            kernels.activation_dtype.itemsize,
            config.num_experts_per_tok,
            step_tokens=self.engine_config.step_tokens,
            decode_rows=self.engine_config.step_tokens,
        )


def _sizes_up_to(most: int) -> set[int]:
    """A variant serves sizes from just past a power of two, or over a factor of two or more."""
    powers = [2**exponent for exponent in range(most.bit_length())]
    return {most, *powers, *(power + 1 for power in powers if power < most)}


def _run_step(model: Decoder, cache: KvCache, tokens: int, context: int, absorbs: bool) -> None:
    blocks = [0] * blocks_for(context, cache.spec.block_size)
    sample = SampleRequest(SamplingParams(max_tokens=1), 0, 0, [])
    chunks = [Chunk([0] * tokens, context - tokens, blocks, sample)]
    with torch.inference_mode():
        batch = BatchLayout(chunks, [absorbs]).batch(shape_of(chunks), cache.spec, _META)
        model.forward(batch, cache)
