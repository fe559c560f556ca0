"""Multi-token prediction (MTP): after each step, updates the MTP layer's cache and drafts.

The step's samples stay on the device. Which drafts they accept, and so where drafting goes on, is
worked out there too, so the host waits for nothing until it collects the step.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import SampleRequest, Samples
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout
from splitserve.executor.block_tables import BlockTables, slots_at
from splitserve.executor.graphs import DecodeGraphs, DraftPass
from splitserve.executor.sampler import Sampler
from splitserve.kernels.memory import upload
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.decoder import Decoder

# No sample equals this, so a draft that a sequence does not have is never accepted.
_NO_DRAFT = -1
# The row at a position predicts the token this many positions on.
_PREDICTED_DISTANCE = 2


class QueuedStep(NamedTuple):
    """A step whose model pass and sampling have been queued."""

    layout: BatchLayout
    shape: StepShape
    # A step that was replayed has none, as its inputs are in the graphs' static buffers.
    batch: Batch | None


class _Drafting(NamedTuple):
    """A chunk that gets drafts."""

    chunk: Chunk
    request: SampleRequest
    # These are the row, the position and the sample of its last token that is not a draft.
    row: int
    position: int
    sample_index: int
    # Its blocks have no room after this position.
    last_position: int


class MtpDrafter:
    """It runs on every rank of the last stage. All of them sample, so all have the same tokens."""

    def __init__(self, model: Decoder, cache: KvCache, count: int, step_tokens: int) -> None:
        self._model = model
        self._cache = cache
        self._count = count
        self._device = model.kernels.device
        self._states = model.keep_final_states(step_tokens)
        self._draft_numbers = torch.arange(count, device=self._device)

    def follow(
        self, step: QueuedStep, sampler: Sampler, tables: BlockTables, graphs: DecodeGraphs | None
    ) -> Callable[[Samples], Samples]:
        """Queues the MTP layer's passes. The result puts drafts on the step's finished samples."""
        successors, drafting = self._plan(step.layout, sampler)
        self._catch_up(step, successors, graphs)
        # Replicas that share experts make every pass, with or without rows of their own.
        is_needed = bool(drafting) or self._model.coords.layout.dp > 1
        if not (step.shape.wants_logits and is_needed):
            return lambda samples: samples

        chunks = [_one_row(each) for each in drafting]
        run_pass = graphs.load_drafting(chunks, step.shape) if graphs else None
        if run_pass is None:
            batch = BatchLayout(chunks).batch(step.shape, self._cache.spec, self._device, tables)
            run_pass = partial(self._run_eagerly, batch)
        guesses = self._draft(drafting, successors, run_pass, sampler)
        return partial(_with_drafts, drafting, guesses.to("cpu", non_blocking=True))

    def _plan(self, layout: BatchLayout, sampler: Sampler) -> tuple[Tensor, list[_Drafting]]:
        """The token that follows each of the step's rows, and the chunks that get drafts."""
        successors = [0] * sum(len(chunk.tokens) for chunk in layout.chunks)
        sample_of_row = {}
        drafting = []
        sample_count = 0
        for chunk, first_row in zip(layout.chunks, layout.first_rows, strict=True):
            known = len(chunk.tokens) - chunk.draft_count
            successors[first_row : first_row + known] = [*chunk.tokens[1:known], chunk.next_token]
            sample_count += len(chunk.sample_requests)
            if chunk.sample is None:
                continue
            row = first_row + known - 1
            sample_index = sample_count - chunk.draft_count - 1
            for offset in range(chunk.draft_count + 1):
                sample_of_row[row + offset] = sample_index + offset
            # A sequence with a grammar verifies no drafts.
            if chunk.sample.allowed is None:
                position = chunk.start + known - 1
                last = len(chunk.blocks) * self._cache.spec.block_size - 1
                drafting.append(_Drafting(chunk, chunk.sample, row, position, sample_index, last))
        uploaded = upload(successors, np.int64, self._device)
        sampler.fill_pending(uploaded, sample_of_row)
        return uploaded, drafting

    def _catch_up(self, step: QueuedStep, successors: Tensor, graphs: DecodeGraphs | None) -> None:
        """Caches the MTP layer's entries for all of the step's rows."""
        if step.batch is None:
            assert graphs
            graphs.replay_catch_up(successors, step.shape)
            return
        batch = replace(
            step.batch,
            tokens=successors,
            logit_rows=step.batch.logit_rows[:0],
            step_shape=step.shape._replace(wants_logits=False),
        )
        self._model.predict(batch, self._cache, self._states[: len(successors)])

    def _draft(
        self, drafting: list[_Drafting], successors: Tensor, run_pass: DraftPass, sampler: Sampler
    ) -> Tensor:
        """Returns [sequences, count] drafts. Those past the end of the blocks mean nothing."""
        rows, positions, last_positions = self._last_accepted(drafting, successors)
        tokens = successors[rows]
        states = self._states[rows]
        choose = sampler.chooser([each.request.params for each in drafting])
        guesses = []
        for _ in range(self._count):
            logits, next_states = run_pass(tokens, positions, states)
            guess = tokens
            if drafting:
                assert logits is not None
                guess = choose(logits, positions + _PREDICTED_DISTANCE)
            guesses.append(guess)
            # A row with no room left repeats its pass, which writes the same entry again.
            has_room = positions < last_positions
            tokens = torch.where(has_room, guess, tokens)
            states = torch.where(has_room[:, None], next_states, states)
            positions = torch.minimum(positions + 1, last_positions)
        return torch.stack(guesses, 1)

    def _last_accepted(
        self, drafting: list[_Drafting], successors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each sequence's row and position of its last accepted token, and its last position."""
        facts: list[int] = []
        for each in drafting:
            chunk = each.chunk
            facts += (each.row, each.position, each.last_position)
            facts += chunk.tokens[len(chunk.tokens) - chunk.draft_count :]
            facts += [_NO_DRAFT] * (self._count - chunk.draft_count)
        uploaded = upload(facts, np.int64, self._device).view(len(drafting), 3 + self._count)
        rows, positions, last_positions = uploaded[:, :3].unbind(1)
        checked_rows = (rows[:, None] + self._draft_numbers).clamp(max=len(successors) - 1)
        is_right = successors[checked_rows] == uploaded[:, 3:]
        accepted = is_right.long().cumprod(1).sum(1)
        return rows + accepted, positions + accepted, last_positions

    def _run_eagerly(
        self, batch: Batch, tokens: Tensor, positions: Tensor, states: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        # An idle replica's batch has no rows to move.
        if batch.absorbed:
            metadata = replace(batch.absorbed, positions=positions.int())
            batch = replace(
                batch,
                tokens=tokens,
                positions=metadata.positions,
                slots=slots_at(metadata.block_tables, positions, self._cache.spec.block_size),
                absorbed=metadata,
            )
        return self._model.predict(batch, self._cache, states)


def _one_row(drafting: _Drafting) -> Chunk:
    """A sequence's row in a drafting pass. Each pass sets its token and its position."""
    chunk = drafting.chunk
    return Chunk([0], drafting.position, chunk.blocks, drafting.request, admission=chunk.admission)


def _with_drafts(drafting: list[_Drafting], guesses: Tensor, samples: Samples) -> Samples:
    """Puts each sequence's drafts on its last accepted sample."""
    samples = list(samples)
    for each, drafts in zip(drafting, guesses.tolist(), strict=True):
        first = each.sample_index
        accepted = each.chunk.accepted(samples[first : first + each.chunk.draft_count + 1])
        accepted_drafts = len(accepted) - 1
        room = each.last_position + 1 - (each.position + accepted_drafts)
        if token := accepted[-1]:
            samples[first + accepted_drafts] = replace(token, drafts=tuple(drafts[:room]))
    return samples
