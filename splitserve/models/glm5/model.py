"""GLM-5: its indexer's RoPE, and the selection that one pipeline stage passes to the next."""

import torch
from torch import Tensor

from splitserve.models.deepseek_v32.indexer import Indexer
from splitserve.models.deepseek_v32.model import (
    DeepseekV32Model,
    SparseMetadata,
    SparseMlaAttention,
)


class InterleavedIndexer(Indexer):
    def _in_pairs(self, x: Tensor) -> Tensor:
        """RoPE's pairs are neighbours already."""
        return x


class Glm5Attention(SparseMlaAttention):
    indexer_class = InterleavedIndexer


class Glm5Model(DeepseekV32Model):
    """A block has the same id on every stage, so a selection's slots hold on all of them."""

    attention_class = Glm5Attention

    def stage_output(self, residual: Tensor, metadata: SparseMetadata) -> Tensor:
        if not self.config.carried_words:
            return residual
        sent = self.new_stage_buffer(len(residual))
        sent[:, : self.config.residual_width] = residual
        self._selection_in(sent, metadata).copy_(metadata.slots)
        return sent

    def stage_input(self, received: Tensor, metadata: SparseMetadata) -> Tensor:
        if not self.config.carried_words:
            return received
        metadata.slots.copy_(self._selection_in(received, metadata))
        return received[:, : self.config.residual_width].contiguous()

    def _selection_in(self, buffer: Tensor, metadata: SparseMetadata) -> Tensor:
        """The slots travel as their bits, after each token's residual."""
        return buffer.view(torch.int32)[: len(metadata.slots), -self.config.carried_words :]
