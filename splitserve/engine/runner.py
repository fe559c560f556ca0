"""Runs a step's chunks through the model on this process's device."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from splitserve.engine.sampler import sample
from splitserve.engine.sampling import Draw, Token
from splitserve.engine.sequence import Chunk
from splitserve.kernels.interface import Pages
from splitserve.model.batch import Batch, Round
from splitserve.model.cache import KvCache
from splitserve.model.deepseek import DeepSeek

Collect = Callable[[], list[Token | None]]


class Runner:
    is_asynchronous = False
    late_compiles = 0

    def __init__(self, model: DeepSeek, cache: KvCache) -> None:
        self.model = model
        self.cache = cache
        self.device = model.kernels.device

    def run(self, chunks: list[Chunk], round: Round | None = None) -> list[Token | None]:
        """On the rank that samples, one answer for each draw, in order."""
        return self.start(chunks, round)()

    def start(self, chunks: list[Chunk], round: Round | None = None) -> Collect:
        with torch.inference_mode():
            logits = self.model.forward(self.make_batch(chunks, round), self.cache)
        if logits is None:
            return list
        draws = draws_of(chunks)
        return lambda: [sample(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]

    def enter_thread(self) -> None:
        """Each thread that uses the runner calls this first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def checksums(self, blocks: list[int]) -> list[int]:
        """This rank's terms of the blocks' checksums."""
        indices, cache = upload(blocks, np.int64, self.device), self.cache
        return self.model.kernels.checksums(cache.memory, indices, cache.piece.start // 4).tolist()

    def make_batch(
        self,
        chunks: list[Chunk],
        round: Round | None = None,
        absorbs: Callable[[int, int], bool] | None = None,
    ) -> Batch:
        absorbs = absorbs or self.model.absorbs
        absorbed: list[Chunk] = []
        expanded: list[Chunk] = []
        for chunk in chunks:
            is_absorbed = absorbs(len(chunk.tokens), chunk.start + len(chunk.tokens))
            (absorbed if is_absorbed else expanded).append(chunk)
        ordered = absorbed + expanded
        ends = accumulate(len(chunk.tokens) for chunk in ordered)
        end_of = {id(chunk): end for chunk, end in zip(ordered, ends, strict=True)}
        size = self.cache.spec.block_size
        slots = [c.blocks[p // size] * size + p % size for c in ordered for p in _positions(c)]
        logit_rows: list[int] = []
        for chunk in chunks:
            first = end_of[id(chunk)] - len(chunk.tokens)
            logit_rows += range(first, first + len(chunk.scored))
            logit_rows += [end_of[id(chunk)] - 1] * bool(chunk.draw)
        send = partial(upload, device=self.device)
        return Batch(
            tokens=send([token for chunk in ordered for token in chunk.tokens], np.int64),
            positions=send([p for chunk in ordered for p in _positions(chunk)], np.int32),
            slots=send(slots, np.int64),
            absorbed=make_pages(absorbed, self.device) if absorbed else None,
            expanded=make_pages(expanded, self.device) if expanded else None,
            logit_rows=send(logit_rows, np.int64),
            round=round or round_of(chunks),
        )


def round_of(chunks: list[Chunk]) -> Round:
    tokens = sum(len(chunk.tokens) for chunk in chunks)
    return Round(tokens, tokens > len(chunks), any(c.draw or c.scored for c in chunks))


def draws_of(chunks: list[Chunk]) -> list[Draw]:
    return [draw for chunk in chunks for draw in chunk.draws]


def make_pages(chunks: list[Chunk], device: torch.device) -> Pages:
    counts = tuple(len(chunk.tokens) for chunk in chunks)
    lengths = tuple(chunk.start + len(chunk.tokens) for chunk in chunks)
    send = partial(upload, device=device)
    return Pages(
        block_tables=send(block_tables([chunk.blocks for chunk in chunks]), np.int32),
        query_starts=send([0, *accumulate(counts)], np.int32),
        sequence_of=send([i for i, chunk in enumerate(chunks) for _ in chunk.tokens], np.int32),
        positions=send([p for chunk in chunks for p in _positions(chunk)], np.int32),
        key_starts=send([0, *accumulate(lengths)], np.int64),
        lengths=lengths,
        query_counts=counts,
    )


def block_tables(rows: list[list[int]]) -> NDArray[np.int32]:
    tables = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for table, blocks in zip(tables, rows, strict=True):
        table[: len(blocks)] = blocks
    return tables


def _positions(chunk: Chunk) -> range:
    return range(chunk.start, chunk.start + len(chunk.tokens))


def upload(values: ArrayLike, dtype: type[np.number], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))  # quicker than torch.tensor on a list
    if device.type == "cuda":  # a copy from ordinary memory would wait for the device
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
