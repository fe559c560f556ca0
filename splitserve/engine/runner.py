"""Runs a step's chunks through the model on this process's device."""

from itertools import accumulate

import numpy as np
import torch

from splitserve.engine.sampler import sample
from splitserve.engine.sampling import Token
from splitserve.engine.sequence import Chunk
from splitserve.kernels.interface import Pages
from splitserve.model.batch import Batch, Round
from splitserve.model.cache import KvCache
from splitserve.model.deepseek import DeepSeek


class Runner:
    def __init__(self, model: DeepSeek, cache: KvCache) -> None:
        self.model = model
        self.cache = cache

    def run(self, chunks: list[Chunk], round: Round | None = None) -> list[Token | None]:
        """On the rank that samples, one answer for each chunk that has a draw, in order."""
        with torch.inference_mode():
            logits = self.model.forward(self.make_batch(chunks, round), self.cache)
        if logits is None:
            return []
        draws = [chunk.draw for chunk in chunks if chunk.draw]
        return [sample(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]

    def checksums(self, blocks: list[int]) -> list[int]:
        """This rank's terms of the blocks' checksums."""
        indices, cache = torch.tensor(blocks, dtype=torch.int64), self.cache
        return self.model.kernels.checksums(cache.memory, indices, cache.piece.start // 4).tolist()

    def make_batch(self, chunks: list[Chunk], round: Round | None = None) -> Batch:
        absorbed: list[Chunk] = []
        expanded: list[Chunk] = []
        for chunk in chunks:
            absorbs = self.model.absorbs(len(chunk.tokens), chunk.start + len(chunk.tokens))
            (absorbed if absorbs else expanded).append(chunk)
        ordered = absorbed + expanded
        ends = accumulate(len(chunk.tokens) for chunk in ordered)
        last_row = {id(chunk): end - 1 for chunk, end in zip(ordered, ends, strict=True)}
        size = self.cache.spec.block_size
        slots = [c.blocks[p // size] * size + p % size for c in ordered for p in _positions(c)]
        return Batch(
            tokens=_tensor([token for chunk in ordered for token in chunk.tokens], np.int64),
            positions=_tensor([p for chunk in ordered for p in _positions(chunk)], np.int32),
            slots=_tensor(slots, np.int64),
            absorbed=make_pages(absorbed) if absorbed else None,
            expanded=make_pages(expanded) if expanded else None,
            logit_rows=_tensor([last_row[id(chunk)] for chunk in chunks if chunk.draw], np.int64),
            round=round or round_of(chunks),
        )


def round_of(chunks: list[Chunk]) -> Round:
    tokens = sum(len(chunk.tokens) for chunk in chunks)
    return Round(tokens, tokens > len(chunks), any(chunk.draw for chunk in chunks))


def make_pages(chunks: list[Chunk]) -> Pages:
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for table, chunk in zip(tables, chunks, strict=True):
        table[: len(chunk.blocks)] = chunk.blocks
    return Pages(
        block_tables=torch.from_numpy(tables),
        query_starts=_tensor([0, *accumulate(len(chunk.tokens) for chunk in chunks)], np.int32),
        sequence_of=_tensor([i for i, chunk in enumerate(chunks) for _ in chunk.tokens], np.int32),
        positions=_tensor([p for chunk in chunks for p in _positions(chunk)], np.int32),
    )


def _positions(chunk: Chunk) -> range:
    return range(chunk.start, chunk.start + len(chunk.tokens))


def _tensor(values: list[int], dtype: type[np.integer]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype))  # quicker than torch.tensor on a list
