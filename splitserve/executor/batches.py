"""Turns a step's chunks into the tensors that a model takes."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import SampleRequest
from splitserve.engine.step import Chunk
from splitserve.executor.block_tables import BlockTables, padded_rows
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.memory import upload
from splitserve.kvcache.blocks import BlockTable
from splitserve.kvcache.spec import CacheSpec
from splitserve.models.batch import Batch
from splitserve.models.decoder import Decoder

# In a graph, each token of a prompt reads its context by itself. With more pairs of a query and a
# key than this, the attention that an eager step has for prompts saves more than the graph would.
_MOST_REPLAYED_PAIRS = 1 << 22


class BatchLayout:
    """The rows of a batch: chunks that attend in absorbed form first, then the expanded ones."""

    def __init__(self, chunks: list[Chunk], absorbs: Sequence[bool] | None = None) -> None:
        """`absorbs` has each chunk's form. Without it, all are absorbed."""
        self.chunks = chunks
        self.absorbed: list[Chunk] = []
        self.expanded: list[Chunk] = []
        # The row of each chunk's first token, in the order of `chunks`.
        self.first_rows: list[int] = []
        forms = list(zip(chunks, absorbs or [True] * len(chunks), strict=True))
        absorbed_row = 0
        expanded_row = sum(len(chunk.tokens) for chunk, is_absorbed in forms if is_absorbed)
        for chunk, is_absorbed in forms:
            if is_absorbed:
                self.absorbed.append(chunk)
                self.first_rows.append(absorbed_row)
                absorbed_row += len(chunk.tokens)
            else:
                self.expanded.append(chunk)
                self.first_rows.append(expanded_row)
                expanded_row += len(chunk.tokens)

    def logit_rows(self) -> list[int]:
        """The row that answers each of the chunks' sample requests."""
        rows: list[int] = []
        for chunk, first in zip(self.chunks, self.first_rows, strict=True):
            rows += range(first, first + len(chunk.inner_samples))
            if chunk.sample:
                rows.append(first + len(chunk.tokens) - 1)
        return rows

    def pending_rows(self) -> dict[int, int]:
        """Maps each row whose token is not known yet to that sample of the previous step."""
        return {
            row: chunk.pending_sample
            for chunk, row in zip(self.chunks, self.first_rows, strict=True)
            if chunk.pending_sample is not None
        }

    def batch(
        self,
        shape: StepShape,
        spec: CacheSpec,
        device: torch.device,
        tables: BlockTables | None = None,
    ) -> Batch:
        """Without `tables`, the block tables are uploaded whole."""
        ordered = self.absorbed + self.expanded
        size = spec.block_size
        tokens = [token for chunk in ordered for token in chunk.tokens]
        slots = [
            chunk.blocks[position // size] * size + position % size
            for chunk in ordered
            for position in range(chunk.start, chunk.end)
        ]
        window_tables = {}
        if self.absorbed:
            for group in spec.sliding:
                rows = window_rows([chunk.window(group.name) for chunk in self.absorbed])
                window_tables[group.name] = upload(rows, np.int32, device)
        metadata_of = partial(make_attention_metadata, device=device, tables=tables)
        return Batch(
            tokens=upload(tokens, np.int64, device),
            positions=upload(_positions(ordered), np.int32, device),
            slots=upload(slots, np.int64, device),
            absorbed=metadata_of(self.absorbed) if self.absorbed else None,
            expanded=metadata_of(self.expanded) if self.expanded else None,
            logit_rows=upload(self.logit_rows(), np.int64, device),
            step_shape=shape,
            window_tables=window_tables,
        )


def lay_out(chunks: list[Chunk], model: Decoder) -> BatchLayout:
    """Gives each chunk the cheaper form. Drafts do not count, as a graph absorbs them too."""
    absorbs = [model.absorbs(len(chunk.tokens) - chunk.draft_count, chunk.end) for chunk in chunks]
    return BatchLayout(chunks, absorbs)


def shape_of(chunks: list[Chunk]) -> StepShape:
    prompts = [chunk for chunk in chunks if len(chunk.tokens) > 1 + chunk.draft_count]
    pairs = sum(len(chunk.tokens) * chunk.end for chunk in prompts)
    return StepShape(
        tokens=sum(len(chunk.tokens) for chunk in chunks),
        has_prompts=bool(prompts),
        wants_logits=any(chunk.sample or chunk.inner_samples for chunk in chunks),
        has_long_prompts=pairs > _MOST_REPLAYED_PAIRS,
    )


def sample_requests_of(chunks: list[Chunk]) -> list[SampleRequest]:
    return [request for chunk in chunks for request in chunk.sample_requests]


def make_attention_metadata(
    chunks: list[Chunk], device: torch.device, tables: BlockTables | None = None
) -> AttentionMetadata:
    query_counts = tuple(len(chunk.tokens) for chunk in chunks)
    lengths = tuple(chunk.end for chunk in chunks)
    sequence_of = [index for index, chunk in enumerate(chunks) for _ in chunk.tokens]
    return AttentionMetadata(
        block_tables=(tables or BlockTables(device)).gather(chunks),
        query_starts=upload([0, *accumulate(query_counts)], np.int32, device),
        sequence_of=upload(sequence_of, np.int32, device),
        positions=upload(_positions(chunks), np.int32, device),
        key_starts=upload([0, *accumulate(lengths)], np.int64, device),
        lengths=lengths,
        query_counts=query_counts,
    )


def window_rows(tables: list[BlockTable]) -> NDArray[np.int32]:
    """Sliding-window tables in the form that `Batch.window_tables` describes."""
    return padded_rows([[table.first, *table.blocks] for table in tables])


def _positions(chunks: list[Chunk]) -> list[int]:
    return [position for chunk in chunks for position in range(chunk.start, chunk.end)]
