"""Steps of a few fixed sizes, which read static buffers so that they can be replayed.

On a GPU they are CUDA graphs. The native CPU backend records its calls in the same way.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout
from splitserve.executor.overflow import OverflowGuard
from splitserve.executor.static_rows import StaticRows
from splitserve.kernels.memory import upload
from splitserve.kernels.runtime import Work
from splitserve.kvcache.storage import KvCache
from splitserve.models.decoder import Decoder

# This runs the MTP layer on a token, a position and a state for each sequence. It returns logits
# and the layer's own states, both of which the next pass may overwrite.
DraftPass = Callable[[Tensor, Tensor, Tensor], tuple[Tensor | None, Tensor]]


class DecodeGraphs:
    """Each token has a row of its own, so a draft or a short prompt's token is like any other.

    A step is padded to the next size. If the model keeps its final states for a drafter, the MTP
    layer's two kinds of pass are captured too. Every graph copies its results to static buffers,
    so the graphs can share their working memory and still be replayed in any order.
    """

    def __init__(self, model: Decoder, cache: KvCache, sizes: list[int], context: int) -> None:
        self._model = model
        self._cache = cache
        self._sizes = sizes
        self._device = model.kernels.device
        largest = sizes[-1]
        # An idle replica pads too, because it must replay the same size as the others.
        has_padding = len(sizes) < largest or model.coords.layout.dp > 1
        self._rows = StaticRows(cache, largest, context, has_padding)
        self._received = model.new_stage_buffer(largest).zero_()
        self._output = self._received
        if model.coords.is_last_stage:
            self._output = torch.empty(largest, model.config.vocab_size, device=self._device)

        self._step_guard = OverflowGuard(model.exchange)
        self._draft_guard = OverflowGuard(model.exchange)
        self._steps = self._capture(self._step)
        if model.final_states is not None:
            self._states = model.new_hidden(largest).zero_()
            self._catch_ups = self._capture(partial(self._catch_up, model.final_states))
            self._drafts = self._capture(self._draft)
        model.reset_expert_counts()

    def can_run(self, shape: StepShape) -> bool:
        """The answer depends only on the shape, so replicas that share experts all agree."""
        return shape.wants_logits and not shape.has_long_prompts and shape.tokens <= self._sizes[-1]

    def load(self, chunks: list[Chunk], shape: StepShape) -> Tensor:
        """Writes a step's inputs to the static buffers, and returns the one for its tokens."""
        size = self._size_for(shape.tokens)
        self._rows.load(chunks, size)
        return self._rows.tokens[:size]

    def replay(self, layout: BatchLayout, shape: StepShape) -> Tensor | None:
        """Runs the loaded step. The last stage gets logits, which the next graph may overwrite."""
        size = self._size_for(shape.tokens)
        coords = self._model.coords
        if not coords.is_first_stage:
            self._model.collectives.receive_from_previous_stage(self._received[:size])
        run_eagerly = partial(self._step, size, is_replayed=False)
        self._step_guard.run(self._steps[size], run_eagerly, self._received[:size])
        if not coords.is_last_stage:
            self._model.collectives.send_to_next_stage(self._output[:size].clone())
            return None
        rows = layout.logit_rows()
        if rows == list(range(len(rows))):
            return self._output[: len(rows)]
        return self._output[upload(rows, np.int64, self._device)]

    def replay_catch_up(self, successors: Tensor, shape: StepShape) -> None:
        """Caches the MTP layer's entries for the step that was just replayed."""
        self._rows.tokens[: len(successors)] = successors
        self._catch_ups[self._size_for(shape.tokens)]()

    def load_drafting(self, chunks: list[Chunk], shape: StepShape) -> DraftPass | None:
        """Takes a chunk of one token for each sequence. None means that no graph is so large."""
        rows = len(chunks)
        if self._model.coords.layout.dp > 1:
            # No replica has more sequences than the step has tokens, or than the largest has rows.
            rows = min(shape.tokens, self._sizes[-1])
        if rows > self._sizes[-1]:
            return None
        size = self._size_for(rows)
        self._rows.load(chunks, size)
        return partial(self._replay_draft, size)

    def _replay_draft(
        self, size: int, tokens: Tensor, positions: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = len(tokens)
        self._rows.move(tokens, positions)
        self._states[:rows] = states
        run_eagerly = partial(self._draft, size, is_replayed=False)
        self._draft_guard.run(self._drafts[size], run_eagerly, self._states[:size])
        return self._output[:rows], self._states[:rows]

    def _size_for(self, rows: int) -> int:
        return self._sizes[bisect_left(self._sizes, rows)]

    def _capture(self, work: Callable[[int], None]) -> dict[int, Work]:
        capture = self._model.kernels.runtime.capture
        with torch.inference_mode():
            # The largest is captured first, so that the others can reuse its memory.
            return {size: capture(partial(work, size)) for size in reversed(self._sizes)}

    def _step(self, size: int, is_replayed: bool = True) -> None:
        received = None if self._model.coords.is_first_stage else self._received[:size]
        batch = self._rows.batch(size, is_replayed=is_replayed)
        output = self._model.compute(batch, self._cache, received)
        if output is not None:
            self._output[:size] = output

    def _catch_up(self, final_states: Tensor, size: int) -> None:
        batch = self._rows.batch(size, wants_logits=False)
        self._model.predict(batch, self._cache, final_states[:size])

    def _draft(self, size: int, is_replayed: bool = True) -> None:
        batch = self._rows.batch(size, is_replayed=is_replayed)
        logits, states = self._model.predict(batch, self._cache, self._states[:size])
        assert logits is not None
        self._output[:size] = logits
        self._states[:size] = states
