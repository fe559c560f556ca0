"""Turns a step's chunks into tensors."""

from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from splitserve.engine.sampling_params import SampleRequest
from splitserve.engine.sequence import Chunk
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kvcache.spec import CacheSpec
from splitserve.models.batch import Batch, StepShape


def make_batch(
    chunks: list[Chunk],
    absorbs: list[bool],
    step_shape: StepShape,
    spec: CacheSpec,
    device: torch.device,
) -> Batch:
    absorbed = [chunk for chunk, is_first in zip(chunks, absorbs, strict=True) if is_first]
    expanded = [chunk for chunk, is_first in zip(chunks, absorbs, strict=True) if not is_first]
    ordered, size, send = absorbed + expanded, spec.block_size, partial(upload, device=device)
    slots = [c.blocks[p // size] * size + p % size for c in ordered for p in _positions(c)]
    windows = None
    if spec.window and chunks:
        own = (chunk.window or (0, chunk.blocks) for chunk in absorbed)
        windows = send(block_tables([[first, *blocks] for first, blocks in own]), np.int32)
    return Batch(
        tokens=send([token for chunk in ordered for token in chunk.tokens], np.int64),
        positions=send([p for chunk in ordered for p in _positions(chunk)], np.int32),
        slots=send(slots, np.int64),
        absorbed=make_attention_metadata(absorbed, device) if absorbed else None,
        expanded=make_attention_metadata(expanded, device) if expanded else None,
        logit_rows=send(logit_rows(chunks, absorbs), np.int64),
        step_shape=step_shape,
        window_tables=windows,
    )


def first_rows(chunks: list[Chunk], absorbs: list[bool]) -> list[int]:
    """Where each chunk begins in its batch."""
    absorbed = sum(len(chunk.tokens) * own for chunk, own in zip(chunks, absorbs, strict=True))
    rows, ends = [], {True: 0, False: absorbed}
    for chunk, own in zip(chunks, absorbs, strict=True):
        rows.append(ends[own])
        ends[own] += len(chunk.tokens)
    return rows


def logit_rows(chunks: list[Chunk], absorbs: list[bool]) -> list[int]:
    rows: list[int] = []
    for chunk, first in zip(chunks, first_rows(chunks, absorbs), strict=True):
        rows += range(first, first + len(chunk.scored))
        rows += [first + len(chunk.tokens) - 1] * bool(chunk.draw)
    return rows


def shape_of(chunks: list[Chunk]) -> StepShape:
    tokens = sum(len(chunk.tokens) for chunk in chunks)
    has_prompts = tokens > sum(1 + chunk.drafted for chunk in chunks)
    return StepShape(tokens, has_prompts, any(c.draw or c.scored for c in chunks))


def draws_of(chunks: list[Chunk]) -> list[SampleRequest]:
    return [draw for chunk in chunks for draw in chunk.draws]


def make_attention_metadata(chunks: list[Chunk], device: torch.device) -> AttentionMetadata:
    counts = tuple(len(chunk.tokens) for chunk in chunks)
    lengths = tuple(chunk.start + len(chunk.tokens) for chunk in chunks)
    send = partial(upload, device=device)
    return AttentionMetadata(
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
