"""Keeps each sequence's token counts and logit bias on the device, and sends only new tokens."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.engine.sampling_params import LogitBias, SampleRequest
from splitserve.executor.row_cache import RowCache
from splitserve.kernels.memory import upload
from splitserve.kernels.runtime import GENERATED, IN_PROMPT, IS_STOP, PenaltyKernel

# A request for the kernel begins with its sequence's row and whether stop tokens are banned.
_TAIL_COLUMN = 2
_NOTHING = -1


class _Tables(NamedTuple):
    marks: Tensor  # [sequences, vocabulary] int32
    biases: Tensor  # [sequences, vocabulary] float32


class DevicePenalties:
    """The counts cover only a sequence's known tokens, so a rejected draft needs no undoing.

    The kernel adds each request's tail: its drafts, or the token that is still being sampled.
    """

    def __init__(
        self, kernel: PenaltyKernel, device: torch.device, sequences: int, vocab_size: int
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._vocab_size = vocab_size
        self._rows = RowCache(sequences)
        # Each row has counted this many leading tokens of its sequence.
        self._counted = [0] * sequences

    @cached_property
    def _tables(self) -> _Tables:
        shape = (self._rows.capacity, self._vocab_size)
        marks = torch.zeros(shape, dtype=torch.int32, device=self._device)
        return _Tables(marks, torch.zeros(shape, dtype=torch.float32, device=self._device))

    def apply(self, logits: Tensor, requests: list[SampleRequest], latest: Tensor) -> Tensor:
        """Applies biases, penalties and min_tokens. `latest` has the previous step's samples."""
        adjusting = {place: each for place, each in enumerate(requests) if each.adjusts_logits}
        if not adjusting:
            return logits
        rows, new_rows = self._rows.assign([request.admission for request in adjusting.values()])
        by_row = dict(zip(rows, adjusting.values(), strict=True))
        if new_rows:
            self._open({row: by_row[row] for row in new_rows})
        self._count_new_tokens(by_row)
        described = self._describe(len(requests), adjusting, rows, latest)
        penalties = [each for request in requests for each in request.params.penalties]
        uploaded = upload(penalties, np.float32, self._device).view(len(requests), -1)
        return self._kernel(logits, *self._tables, described, uploaded)

    def _open(self, by_row: dict[int, SampleRequest]) -> None:
        """Fills rows with all that is known of their new sequences."""
        rows = upload(list(by_row), np.int64, self._device)
        for table in self._tables:
            table.index_fill_(0, rows, 0)
        indices = []
        amounts = []
        # The answers to one request share their bias, which is then uploaded once.
        rows_by_bias: dict[LogitBias, list[int]] = defaultdict(list)
        for row, request in by_row.items():
            for tokens, amount in _first_marks(request):
                indices.append(tokens + row * self._vocab_size)
                amounts.append(np.full(len(tokens), amount))
            self._counted[row] = request.known_tokens
            if request.params.logit_bias:
                rows_by_bias[request.params.logit_bias].append(row)
        self._add_marks(np.concatenate(indices), np.concatenate(amounts))
        for bias, rows_of_bias in rows_by_bias.items():
            self._store_bias(bias, rows_of_bias)

    def _store_bias(self, bias: LogitBias, rows: list[int]) -> None:
        dense = np.zeros(self._vocab_size, np.float32)
        dense[bias.tokens] = bias.values
        copies = upload(dense, np.float32, self._device).expand(len(rows), -1)
        self._tables.biases.index_copy_(0, upload(rows, np.int64, self._device), copies)

    def _count_new_tokens(self, by_row: dict[int, SampleRequest]) -> None:
        indices = []
        for row, request in by_row.items():
            known = request.known_tokens
            for token in request.history[self._counted[row] : known]:
                indices.append(row * self._vocab_size + token)
            self._counted[row] = known
        self._add_marks(np.array(indices, np.int64), np.full(len(indices), GENERATED))

    def _add_marks(self, indices: NDArray[np.int64], amounts: NDArray[np.int64]) -> None:
        if len(indices):
            self._tables.marks.view(-1).index_add_(
                0, upload(indices, np.int64, self._device), upload(amounts, np.int32, self._device)
            )

    def _describe(
        self, count: int, adjusting: dict[int, SampleRequest], rows: list[int], latest: Tensor
    ) -> Tensor:
        """The kernel's `count` requests. `adjusting` has, by place, those that do anything."""
        width = _TAIL_COLUMN + max(len(request.tail) for request in adjusting.values())
        described = np.full((count, width), _NOTHING, np.int64)
        places = np.array(list(adjusting))
        described[places, 0] = rows
        described[places, 1] = [request.is_before_min_tokens for request in adjusting.values()]
        pending = {}
        for place, request in adjusting.items():
            if request.pending_sample is not None:
                pending[place * width + _TAIL_COLUMN] = request.pending_sample
            elif request.tail:
                described[place, _TAIL_COLUMN : _TAIL_COLUMN + len(request.tail)] = request.tail
        uploaded = upload(described, np.int64, self._device)
        copy_samples(uploaded.view(-1), pending, latest)
        return uploaded


def copy_samples(tokens: Tensor, rows: dict[int, int], samples: Tensor) -> None:
    """Sets each of these rows of `tokens` to that one of the samples."""
    if rows:
        targets, sources = upload([list(rows), list(rows.values())], np.int64, tokens.device)
        tokens.index_copy_(0, targets, samples.index_select(0, sources))


def _first_marks(request: SampleRequest) -> list[tuple[NDArray[np.int64], int]]:
    """Lists of tokens, each with the amount that it adds to a token's mark."""
    history = np.array(request.history[: request.known_tokens], np.int64)
    return [
        (np.unique(history[: request.prompt_length]), IN_PROMPT),
        (history[request.prompt_length :], GENERATED),
        (np.fromiter(request.params.stop_tokens, np.int64), IS_STOP),
    ]
