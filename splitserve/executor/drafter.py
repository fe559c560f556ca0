"""Multi-token prediction (MTP): after each step, updates the MTP layer's cache and drafts."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import SampleRequest, Samples, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.batches import lay_out, sample_requests_of
from splitserve.executor.sampler import make_sampler
from splitserve.kernels.memory import upload
from splitserve.kvcache.storage import KvCache
from splitserve.models.decoder import Decoder


@dataclass
class _Draft:
    """One sequence's drafts so far, and the MTP layer's next row for it."""

    params: SamplingParams
    blocks: list[int]
    # The next row takes in this token at this position.
    token: int
    position: int
    # Its input state is this row of the states that the pass before gave.
    state_row: int
    # This sample of the step will carry the drafts.
    sample_index: int
    tokens: tuple[int, ...] = ()

    def next_chunk(self) -> Chunk:
        # The row at a position predicts the token two positions on.
        request = SampleRequest(self.params, self.position + 2, 0, [])
        return Chunk([self.token], self.position, self.blocks, request)


class MtpDrafter:
    """It runs on every rank of the last stage. All of them sample, so all have the same tokens."""

    def __init__(self, model: Decoder, cache: KvCache, count: int, step_tokens: int) -> None:
        self._model = model
        self._cache = cache
        self._count = count
        self._states = model.keep_final_states(step_tokens)
        self._sampler = make_sampler(model.kernels.runtime)

    def follow(self, chunks: list[Chunk], samples: Samples, shape: StepShape) -> Samples:
        """Returns a step's samples, with drafts on each sequence's last accepted one."""
        shifted = []
        drafts = []
        end = 0
        for chunk, first_row in zip(chunks, lay_out(chunks, self._model).first_rows, strict=True):
            end += len(chunk.sample_requests)
            first_sample = end - chunk.draft_count - 1
            sampled = samples[first_sample:end] if chunk.sample else []
            shifted.append(_shifted(chunk, sampled))
            draft = _first_draft(chunk, sampled, first_row, first_sample)
            if draft:
                drafts.append(draft)

        rows = sum(len(chunk.tokens) for chunk in shifted)
        self._predict(shifted, self._states[:rows], shape._replace(wants_logits=False))
        if shape.wants_logits:
            self._extend(drafts, shape)

        samples = list(samples)
        for draft in drafts:
            token = samples[draft.sample_index]
            assert token
            samples[draft.sample_index] = replace(token, drafts=draft.tokens)
        return samples

    def _extend(self, drafts: list[_Draft], shape: StepShape) -> None:
        """Adds a token to each draft in each pass, for as long as its blocks have room."""
        states = self._states
        block_size = self._cache.spec.block_size
        for _ in range(self._count):
            drafts = [draft for draft in drafts if draft.position < len(draft.blocks) * block_size]
            # Replicas that share experts make every pass, with or without rows of their own.
            if not drafts and self._model.coords.layout.dp == 1:
                return
            chunks = [draft.next_chunk() for draft in drafts]
            rows = upload([draft.state_row for draft in drafts], np.int64, states.device)
            logits, states = self._predict(chunks, states[rows], shape)
            guesses = self._sample(logits, chunks)
            for row, (draft, guess) in enumerate(zip(drafts, guesses, strict=True)):
                draft.token = guess.id if guess else 0
                draft.position += 1
                draft.state_row = row
                draft.tokens += (draft.token,)

    def _predict(
        self, chunks: list[Chunk], states: Tensor, shape: StepShape
    ) -> tuple[Tensor | None, Tensor]:
        batch = lay_out(chunks, self._model).batch(shape, self._cache.spec, states.device)
        return self._model.predict(batch, self._cache, states)

    def _sample(self, logits: Tensor | None, chunks: list[Chunk]) -> Samples:
        if logits is None:
            return []
        collect = self._sampler.start(logits, sample_requests_of(chunks))
        self._model.kernels.runtime.fence()()
        return collect()


def _shifted(chunk: Chunk, sampled: Samples) -> Chunk:
    """The MTP layer's input for a chunk: at each position, the token that follows it."""
    known = len(chunk.tokens) - chunk.draft_count
    new_tokens = [token.id if token else 0 for token in sampled] or [chunk.next_token]
    return replace(chunk, tokens=chunk.tokens[1:known] + new_tokens, sample=None, inner_samples=())


def _first_draft(
    chunk: Chunk, sampled: Samples, first_row: int, first_sample: int
) -> _Draft | None:
    """Where drafting starts for a chunk: at its last accepted token, unless it has a grammar."""
    if chunk.sample is None or chunk.sample.allowed is not None:
        return None
    accepted = chunk.accepted(sampled)
    last = accepted[-1]
    if last is None:
        return None
    accepted_drafts = len(accepted) - 1
    offset = len(chunk.tokens) - chunk.draft_count - 1 + accepted_drafts
    return _Draft(
        params=_draft_params(chunk.sample.params),
        blocks=chunk.blocks,
        token=last.id,
        position=chunk.start + offset,
        state_row=first_row + offset,
        sample_index=first_sample + accepted_drafts,
    )


def _draft_params(params: SamplingParams) -> SamplingParams:
    """Drafts get the noise that the real sample will have, so more of them are accepted."""
    return SamplingParams(
        max_tokens=1,
        seed=params.seed,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
    )
