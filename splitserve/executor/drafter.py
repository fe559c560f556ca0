"""After each step, brings the MTP layer's cache up to date and drafts with it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from splitserve.engine.sampling_params import SampleRequest, SamplingParams, Token
from splitserve.engine.sequence import Chunk
from splitserve.executor.batches import upload
from splitserve.models.batch import StepShape

if TYPE_CHECKING:
    from splitserve.executor.runner import ModelRunner


@dataclass
class _Stream:
    """The MTP layer's next row for one sequence."""

    chunk: Chunk
    state: int  # its row in the states of the pass before
    answer: int  # the index of the token that will carry the drafts
    drafts: tuple[int, ...] = ()


class MtpDrafter:
    """It runs on every rank of the last stage. All of them sample, so all have the same tokens."""

    def __init__(self, runner: "ModelRunner", count: int, step_tokens: int) -> None:
        self._runner, self._count = runner, count
        self._states = runner.model.final_states = runner.model.new_hidden(step_tokens)
        runner.model.collectives.shares_logits = True

    def follow(
        self, chunks: list[Chunk], answers: list[Token | None], step_shape: StepShape
    ) -> list[Token | None]:
        """Returns the answers, with drafts on each sequence's last good one."""
        runner, answers = self._runner, list(answers)
        shifted, streams, taken = [], [], 0
        for chunk, first_row in zip(chunks, runner.first_rows(chunks), strict=True):
            taken += len(chunk.draws)
            own = answers[taken - chunk.drafted - 1 : taken] if chunk.draw else []
            known = len(chunk.tokens) - chunk.drafted
            made = [token.id if token else 0 for token in own] or [chunk.successor]
            successors = chunk.tokens[1:known] + made
            shifted.append(replace(chunk, tokens=successors, draw=None, scored=()))
            if chunk.draw and chunk.draw.allowed is None and (kept := chunk.accepted(own))[-1]:
                row = known + len(kept) - 2
                last = Chunk([successors[row]], chunk.start + row, chunk.blocks, chunk.draw)
                streams.append(_Stream(last, first_row + row, taken - len(own) + len(kept) - 1))
        batch = runner.make_batch(shifted, step_shape._replace(wants_logits=False))
        runner.model.predict(batch, runner.cache, self._states[: len(batch.tokens)])
        if step_shape.wants_logits:
            self._draft(streams, step_shape)
        for stream in streams:
            token = answers[stream.answer]
            answers[stream.answer] = token and replace(token, drafts=stream.drafts)
        return answers

    def _draft(self, streams: list[_Stream], step_shape: StepShape) -> None:
        """Replicas that share experts make every pass, with or without rows of their own."""
        runner, states, size = self._runner, self._states, self._runner.cache.spec.block_size
        for _ in range(self._count):
            streams = [s for s in streams if s.chunk.start < len(s.chunk.blocks) * size]
            if not streams and runner.model.coords.layout.dp == 1:
                return
            chunks = [replace(s.chunk, draw=_guess(s.chunk)) for s in streams]
            states = states[upload([s.state for s in streams], np.int64, runner.device)]
            logits, states = runner.model.predict(
                runner.make_batch(chunks, step_shape), runner.cache, states
            )
            guesses = runner.sample(logits, chunks)()
            for row, (stream, guess) in enumerate(zip(streams, guesses, strict=True)):
                token = guess.id if guess else 0
                stream.chunk = replace(stream.chunk, tokens=[token], start=stream.chunk.start + 1)
                stream.state, stream.drafts = row, (*stream.drafts, token)


def _guess(chunk: Chunk) -> SampleRequest:
    """With the noise that the real draw will have, so that sampled drafts are right more often."""
    assert chunk.draw
    asked = chunk.draw.sampling
    plain = SamplingParams(
        1,
        seed=asked.seed,
        temperature=asked.temperature,
        top_k=asked.top_k,
        top_p=asked.top_p,
        min_p=asked.min_p,
    )
    return SampleRequest(plain, chunk.start + 2, 0, [])
