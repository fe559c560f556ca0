"""DeepSeek-V3.2: MLA that reads only the tokens that an indexer selects."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Attention
from splitserve.models.deepseek_v3.model import DeepseekV3Model, MlaAttention
from splitserve.models.deepseek_v32.config import DeepseekV32Config
from splitserve.models.deepseek_v32.indexer import Indexer


@dataclass
class SparseMetadata:
    cos_sin: Tensor
    # These are the slots that each absorbed query reads. Each indexer replaces them.
    slots: Tensor  # [absorbed T, top k] int32
    # This many of a query's slots are valid.
    counts: Tensor  # [absorbed T] int32


class SparseMlaAttention(MlaAttention):
    """A layer with no indexer reads the tokens that the last indexer selected."""

    indexer_class: ClassVar[type[Indexer]] = Indexer

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__(build, layer)
        assert isinstance(build.config, DeepseekV32Config)
        has_indexer = layer in build.config.indexer_layers
        self.indexer = self.indexer_class(build, layer) if has_indexer else None

    def write_cache(
        self, x: Activations, metadata: SparseMetadata, cache: KvCache, batch: Batch
    ) -> Any:
        """Returns the queries together with what the indexer needs to make its own."""
        if self.indexer:
            self.indexer.write_keys(x, metadata.cos_sin, cache, batch)
        q, q_low_rank = self._project_and_cache(x, metadata.cos_sin, cache, batch)
        return q, unquantised(q_low_rank), unquantised(x), metadata

    def attend(self, queries: Any, cache: KvCache, batch: Batch) -> Tensor:
        q, q_low_rank, x, metadata = queries
        if self.indexer and batch.absorbed:
            cos_sin = metadata.cos_sin
            metadata.slots = self.indexer.select(q_low_rank, x, cos_sin, cache, batch.absorbed)
        return self._attend(q, cache, batch, selection=(metadata.slots, metadata.counts))


class DeepseekV32Model(DeepseekV3Model):
    attention_class: ClassVar[type[Attention]] = SparseMlaAttention
    config: DeepseekV32Config

    def absorbs(self, queries: int, context: int) -> bool:
        """Only the absorbed form selects. In a short context, all tokens would be selected."""
        return context > self.config.index_topk or super().absorbs(queries, context)

    def attention_metadata(self, batch: Batch, cache: KvCache) -> SparseMetadata:
        top_k = self.config.index_topk
        positions = batch.absorbed.positions if batch.absorbed else batch.positions[:0]
        return SparseMetadata(
            cos_sin=self.rope.cos_sin(batch.positions),
            slots=positions.new_empty(len(positions), top_k, dtype=torch.int32),
            counts=(positions + 1).clamp(max=top_k),
        )
