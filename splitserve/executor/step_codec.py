"""Carries a step's chunks to a replica's other ranks, with only what is new of each sequence.

A sequence's blocks, its tokens and its sampling parameters are sent once. The decoder must be
given every encoded step, in order.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.row_cache import RowCache

# These are plain tuples, which pickle several times faster than any class.
EncodedChunk = tuple[Any, ...]
_EncodedRequest = tuple[Any, ...] | SampleRequest | None


class _Sampling(NamedTuple):
    """What all of a sequence's sample requests have in common."""

    params: SamplingParams
    prompt_length: int
    # The logit bias is left out of `params` if this row's sequence has the same one.
    bias_row: int | None = None


@dataclass(slots=True)
class _Sent:
    blocks: int = 0
    history: int = 0
    params: SamplingParams | None = None


@dataclass(slots=True)
class _Received:
    blocks: list[int] = field(default_factory=list)
    history: list[int] = field(default_factory=list)
    sampling: _Sampling | None = None


class StepEncoder:
    def __init__(self, sequences: int) -> None:
        self._rows = RowCache(sequences)
        self._sent: dict[int, _Sent] = {}

    def encode(self, chunks: list[Chunk]) -> list[EncodedChunk]:
        rows, new_rows = self._rows.assign([chunk.admission for chunk in chunks])
        pairs = zip(chunks, rows, strict=True)
        return [self._encode(chunk, row, is_new=row in new_rows) for chunk, row in pairs]

    def _encode(self, chunk: Chunk, row: int, is_new: bool) -> EncodedChunk:
        if is_new:
            self._sent[row] = _Sent()
        sent = self._sent[row]
        new_blocks = chunk.blocks[sent.blocks :]
        sent.blocks = len(chunk.blocks)
        sample = chunk.sample
        sampling = None
        new_history: list[int] = []
        if sample and sample.admission is not None:
            if sent.params is not sample.params:
                sampling = self._sampling_of(sample)
                sent.params = sample.params
            new_history = sample.history[sent.history : sample.known_tokens]
            sent.history += len(new_history)
        return (
            (row, is_new, new_blocks, new_history, sampling),
            _encode_request(sample),
            tuple(map(_encode_request, chunk.inner_samples)),
            chunk.tokens,
            chunk.start,
            chunk.draft_count,
            chunk.next_token,
            chunk.windows,
            chunk.pending_sample,
            chunk.admission,
        )

    def _sampling_of(self, request: SampleRequest) -> _Sampling:
        params = request.params
        if params.logit_bias:
            for row, sent in self._sent.items():
                if sent.params and sent.params.logit_bias is params.logit_bias:
                    return _Sampling(replace(params, logit_bias=None), request.prompt_length, row)
        return _Sampling(params, request.prompt_length)


class StepDecoder:
    def __init__(self) -> None:
        self._received: dict[int, _Received] = {}

    def decode(self, encoded: list[EncodedChunk]) -> list[Chunk]:
        chunks = []
        for news, sample, inner_samples, tokens, start, *rest, admission in encoded:
            sequence = self._update(*news)
            sample = _decode_request(sample, sequence, admission)
            if inner_samples:
                inner_samples = tuple(
                    _decode_request(each, sequence, admission) for each in inner_samples
                )
            chunk = Chunk(tokens, start, sequence.blocks, sample, inner_samples, *rest)
            chunk.admission = admission
            chunks.append(chunk)
        return chunks

    def _update(
        self,
        row: int,
        is_new: bool,
        new_blocks: list[int],
        new_history: list[int],
        sampling: _Sampling | None,
    ) -> _Received:
        if is_new:
            self._received[row] = _Received()
        sequence = self._received[row]
        if new_blocks:
            # The list is replaced, because an earlier step may still be reading it.
            sequence.blocks = sequence.blocks + new_blocks
        sequence.history += new_history
        if sampling:
            sequence.sampling = self._with_bias(sampling)
        return sequence

    def _with_bias(self, sampling: _Sampling) -> _Sampling:
        if sampling.bias_row is None:
            return sampling
        donor = self._received[sampling.bias_row].sampling
        assert donor
        params = replace(sampling.params, logit_bias=donor.params.logit_bias)
        return _Sampling(params, sampling.prompt_length)


def _encode_request(request: SampleRequest | None) -> _EncodedRequest:
    """A request that has no admission, such as one that scores a prompt, is sent whole."""
    if request is None or request.admission is None:
        return request
    return request.position, request.allowed, request.given, request.tail, request.pending_sample


def _decode_request(
    encoded: _EncodedRequest, sequence: _Received, admission: int | None
) -> SampleRequest | None:
    if not isinstance(encoded, tuple):
        return encoded
    assert sequence.sampling
    params, prompt_length, _ = sequence.sampling
    position, allowed, given, tail, pending = encoded
    return SampleRequest(
        params, position, prompt_length, sequence.history, allowed, given, tail, pending, admission
    )
