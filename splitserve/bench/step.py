"""Counts what one decode step costs on a GPU, by running the model on tensors with no data."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.bench.step_stubs import META, StubCollectives, Trace, Tracer, replaying
from splitserve.config import EngineConfig
from splitserve.distributed.all_to_all_exchange import AllToAllExchange
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.errors import UserError
from splitserve.executor.rehearsal import EmptyWeights, ModelRehearsal
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.source import matmul
from splitserve.kernels.gpu.targets import Target
from splitserve.kernels.gpu.weight import GpuWeight
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.layout import Layout, RankCoords
from splitserve.models.batch import Batch
from splitserve.models.build import make_model
from splitserve.models.build_context import BuildContext
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import DecoderLayer
from splitserve.planner.footprint import Footprint
from splitserve.planner.plan import why_illegal

_TIMED_STEPS = 7
# A pass over the experts multiplies by their gate and up matrices, and then by their down matrices.
_PRODUCTS_PER_EXPERT_PASS = 2


class Launches(NamedTuple):
    triton: int
    torch: int
    collective: int


class Product(NamedTuple):
    # This is the weight's attribute in its layer.
    name: str
    programs: int


@dataclass(frozen=True)
class StepCounts:
    """The figures for a layer are those of an MoE layer, and zero in a model that has none."""

    layer_launches: Launches
    # A rank sends this many bytes to the experts, and this many of their results back.
    dispatch_bytes_per_layer: int
    combine_bytes_per_layer: int
    expert_passes: int
    products: list[Product]

    @property
    def exchange_bytes_per_layer(self) -> int:
        return max(self.dispatch_bytes_per_layer, self.combine_bytes_per_layer)


class StubbedRank:
    """A layout's first rank, with one layer of each kind. It stands for all pipeline stages."""

    def __init__(
        self, config: ModelConfig, target: Target, layout: Layout, engine_config: EngineConfig
    ) -> None:
        problem = why_illegal(config, layout)
        if problem:
            raise UserError(f"The layout {layout} cannot work: {problem}.")
        backend = TritonBackend(memory=0)
        engine_config = backend.with_defaults(engine_config, layout)
        rehearsal = ModelRehearsal(config, RankCoords(layout), engine_config)
        shard = rehearsal.one_layer_of_each_kind(config)

        self._tracer = Tracer()
        launcher = KernelLauncher(self._tracer.prepare)
        kernels = TritonKernels(target, getattr(torch, rehearsal.dtype), META, launcher)
        collectives = StubCollectives(shard.coords, self._tracer)
        self.footprint = Footprint(config, layout, engine_config, backend)
        size = self.footprint.exchange
        exchange = AllToAllExchange(collectives, kernels.token_rows, size) if size else None
        read = EmptyWeights(config)
        build = BuildContext(config, shard, kernels, collectives, read, engine_config.quantization)
        self._model = make_model(build, config.max_position_embeddings, exchange)
        spec = config.cache_spec(engine_config.cache_dtype(config.dtype), engine_config.block_size)
        heads = spec.head_share(shard.coords.layout.tp, shard.coords.tp_index)
        self._cache = KvCache(spec, shard.layers, 2, kernels.runtime.allocate, heads)

        self._config = config
        self._layer_of_kind = {config.layer_kind(each.index): each for each in self._model.layers}

    def count(self, streams: int, context: int) -> StepCounts:
        """Counts a step as a graph runs it, which is with padding rows."""
        is_padding = torch.empty(streams, dtype=torch.bool, device=META)
        batch = replace(self._batch(streams, context), is_padding=is_padding, is_replayed=True)
        layers = list(self._layer_of_kind.values())
        trace = self._trace(layers, batch)
        moe_layers = [layer for layer in layers if self._config.has_experts(layer.index)]
        launches = [self._layer_launches(layer, batch) for layer in moe_layers]
        # All MoE layers exchange alike, and each has as many all-to-alls out as back.
        exchanged = self._trace(moe_layers[:1], batch).exchanged
        hops = len(exchanged) // 2
        expert_products = [each for each in trace.triton if each.kernel is matmul.expert_matmul]
        passes = len(expert_products) // _PRODUCTS_PER_EXPERT_PASS
        return StepCounts(
            layer_launches=max(launches, key=sum, default=Launches(0, 0, 0)),
            dispatch_bytes_per_layer=sum(exchanged[:hops]),
            combine_bytes_per_layer=sum(exchanged[hops:]),
            expert_passes=passes // max(1, len(moe_layers)),
            products=_dense_products(trace, layers),
        )

    def eager_host_ms(self, streams: int, context: int) -> float:
        """The least CPU time that it takes to queue a step through all of the model's layers."""
        kinds = map(self._config.layer_kind, range(self._config.num_hidden_layers))
        layers = [self._layer_of_kind[kind] for kind in kinds]
        batch = self._batch(streams, context)
        seconds = []
        with replaying(self._trace(layers, batch).torch), torch.inference_mode():
            for _ in range(_TIMED_STEPS):
                start = time.thread_time()
                self._model.forward(batch, self._cache)
                seconds.append(time.thread_time() - start)
        return 1000 * min(seconds)

    def _batch(self, streams: int, context: int) -> Batch:
        blocks = [0] * blocks_for(context, self._cache.spec.block_size)
        sample = SampleRequest(SamplingParams(max_tokens=1), 0, 0, [])
        chunks = [Chunk([0], context - 1, blocks, sample)] * streams
        return ModelRunner(self._model, self._cache).make_batch(chunks)

    def _trace(self, layers: list[DecoderLayer], batch: Batch) -> Trace:
        self._model.layers = layers
        # The first step may set things up that later steps reuse.
        with torch.no_grad():
            self._model.forward(batch, self._cache)
        with self._tracer.tracing() as trace:
            self._model.forward(batch, self._cache)
        return trace

    def _layer_launches(self, layer: DecoderLayer, batch: Batch) -> Launches:
        """What one more such layer adds to a step."""
        once = _launches(self._trace([layer], batch))
        twice = _launches(self._trace([layer, layer], batch))
        return Launches(*(more - fewer for more, fewer in zip(twice, once, strict=True)))


def _launches(trace: Trace) -> Launches:
    by_torch = [call for call in trace.torch if call.is_launch]
    return Launches(len(trace.triton), len(by_torch), trace.collectives)


def _dense_products(trace: Trace, layers: list[DecoderLayer]) -> list[Product]:
    names = {
        weight.values.untyped_storage(): name
        for layer in layers
        for name, weight in _named_weights(layer)
    }
    products = []
    for launch in trace.triton:
        if launch.kernel is matmul.matmul:
            tensors = [each for each in launch.arguments if isinstance(each, Tensor)]
            found = filter(None, (names.get(each.untyped_storage()) for each in tensors))
            products.append(Product(next(found, launch.kernel.__name__), launch.programs))
    return list(dict.fromkeys(products))


def _named_weights(part: object, prefix: str = "") -> Iterator[tuple[str, GpuWeight]]:
    for name, value in getattr(part, "__dict__", {}).items():
        if isinstance(value, GpuWeight):
            yield prefix + name, value
        elif type(value).__module__.startswith("splitserve.models."):
            yield from _named_weights(value, f"{prefix}{name}.")
