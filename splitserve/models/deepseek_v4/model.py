"""DeepSeek-V4's decoder: its attention metadata, and the two ends of its wide residual."""

import torch
from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kvcache.spec import WINDOW
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext, Progress
from splitserve.models.decoder import Decoder
from splitserve.models.deepseek_v4.attention import (
    CompressedAttention,
    CompressionTarget,
    DeepseekV4Metadata,
)
from splitserve.models.deepseek_v4.config import DeepseekV4Config
from splitserve.models.deepseek_v4.hyper_connections import HyperConnectedLayer, HyperConnection
from splitserve.models.layers.rope import Rope


class DeepseekV4Model(Decoder):
    attention_class = CompressedAttention
    layer_class = HyperConnectedLayer
    config: DeepseekV4Config

    def __init__(
        self,
        build: BuildContext,
        context_length: int,
        exchange: ExpertExchange | None,
        progress: Progress,
    ) -> None:
        super().__init__(build, context_length, exchange, progress)
        config = self.config
        device = self.kernels.device
        self._compress_rope = Rope(config, context_length, device, config.compress_rope)
        self._distances = torch.arange(config.window_tokens, dtype=torch.int32, device=device)
        if self.coords.is_last_stage:
            self._head_hc = HyperConnection(build, "model.hc_head.hc_")

    def attention_metadata(self, batch: Batch, cache: KvCache) -> DeepseekV4Metadata | None:
        """An idle replica has none."""
        paged = batch.absorbed
        window_tables = batch.window_tables.get(WINDOW)
        if paged is None or window_tables is None:
            return None
        config = self.config
        block_size = cache.spec.block_size
        positions = paged.positions
        window_slots = self._window_slots(paged, window_tables, block_size)
        targets = {
            ratio: CompressionTarget(
                cos_sin=self._compress_rope.cos_sin(positions - positions % ratio),
                slots=paged.slots(positions[:, None] // ratio, ratio, block_size)[:, 0],
            )
            for ratio in (config.indexed_ratio, config.heavy_ratio)
        }
        hca_count = max(1, paged.block_tables.shape[1] * block_size // config.heavy_ratio)
        hca_indices = torch.arange(hca_count, dtype=torch.int32, device=positions.device)
        return DeepseekV4Metadata(
            paged=paged,
            window_slots=window_slots,
            cos_sin=self.rope.cos_sin(positions),
            compress_cos_sin=self._compress_rope.cos_sin(positions),
            targets=targets,
            hca_slots=paged.slots(hca_indices[None], config.heavy_ratio, block_size),
        )

    def _window_slots(self, paged: AttentionMetadata, tables: Tensor, block_size: int) -> Tensor:
        """The slots of each token and of those before it. `Batch` describes the tables."""
        sequences = paged.sequence_of[:, None]
        positions = (paged.positions[:, None] - self._distances).clamp(min=0)
        columns = 1 + positions // block_size - tables[sequences, 0]
        return tables[sequences, columns] * block_size + positions % block_size

    def embed(self, tokens: Tensor) -> Tensor:
        """Every stream of the residual starts as a copy of the embedding."""
        return super().embed(tokens).repeat(1, self.config.hc_mult)

    def apply_final_norm(self, residual: Tensor, update: Tensor | None) -> Tensor:
        x, _ = self._head_hc.read(residual)
        return super().apply_final_norm(x, None)
