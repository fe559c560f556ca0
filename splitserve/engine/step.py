"""The plan of one step: a chunk of tokens for each sequence that takes part."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from splitserve.engine.costs import NO_WORK, Work
from splitserve.engine.sampling_params import SampleRequest, Samples, SamplingParams
from splitserve.engine.sequence import Sequence
from splitserve.kvcache.blocks import BlockTable
from splitserve.kvcache.manager import CacheManager

# This stands in for a token that is still being sampled. The executor puts the real one in.
_PLACEHOLDER_TOKEN = 0


# Every step makes one of these for each sequence, and a frozen class is much slower to make.
@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, with all that a rank needs to compute them.

    `executor/step_codec.py` lists its fields and those of its requests, to send them to ranks.
    """

    tokens: list[int]
    # The position of the first token.
    start: int
    # The sequence's blocks in the full cache group.
    blocks: list[int]
    # A request for the token after the chunk's last.
    sample: SampleRequest | None = None
    # Requests at the chunk's first tokens, which score a prompt or verify drafts.
    inner_samples: tuple[SampleRequest, ...] = ()
    # This many of the chunk's last tokens are drafts.
    draft_count: int = 0
    # An MTP layer needs the token after the last of a chunk that samples none.
    next_token: int = 0
    # The sequence's blocks in each sliding-window group.
    windows: Mapping[str, BlockTable] = field(default_factory=dict)
    # With overlap scheduling, the chunk's one token is this sample of the previous step.
    pending_sample: int | None = None
    # Chunks with the same number are of one sequence, whose `blocks` have only grown in between.
    # That lets a rank keep what it has of the sequence. Without a number, nothing is kept.
    admission: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def sample_requests(self) -> tuple[SampleRequest, ...]:
        return (*self.inner_samples, self.sample) if self.sample else self.inner_samples

    def window(self, group: str) -> BlockTable:
        """A chunk that has no table for a group uses the same block ids as in the full one."""
        return self.windows.get(group) or BlockTable(0, self.blocks)

    def accepted(self, sampled: Samples) -> Samples:
        """Cuts the tokens sampled after the last known one at the first that rejects a draft."""
        drafts = self.tokens[len(self.tokens) - self.draft_count :]
        for index, (draft, token) in enumerate(zip(drafts, sampled, strict=False)):
            if token is None or token.id != draft:
                return sampled[: index + 1]
        return sampled


def work_of(chunks: list[Chunk]) -> Work:
    prompts = NO_WORK
    rows = 0
    keys = 0
    for chunk in chunks:
        length = len(chunk.tokens)
        if chunk.sample and length == chunk.draft_count + 1:
            rows += length
            keys += chunk.start
        else:
            prompts = prompts.with_chunk(chunk.start, length)
    return prompts._replace(stream_rows=rows, stream_keys=keys)


class Step:
    """Collects the chunks of one step. Each chunk's tokens count as in flight from then on."""

    def __init__(self, cache: CacheManager) -> None:
        self.sequences: list[Sequence] = []
        self.chunks: list[Chunk] = []
        self.token_count = 0
        self.sample_count = 0
        self._cache = cache

    def add_decode(self, sequence: Sequence, drafts: list[int]) -> None:
        """Adds a sequence's last token, and any drafts to verify after it."""
        checks = tuple(_sample_request(sequence, drafts[:count]) for count in range(len(drafts)))
        tokens = [sequence.tokens[-1], *drafts]
        self._add(sequence, tokens, _sample_request(sequence, drafts), checks, len(drafts))

    def add_pending(self, sequence: Sequence) -> None:
        """Adds the token that the step in flight is sampling for a sequence."""
        tokens = [_PLACEHOLDER_TOKEN]
        sample = _sample_request(sequence, tokens, sequence.sample_index)
        self._add(sequence, tokens, sample, pending_sample=sequence.sample_index)

    def add_prompt(self, sequence: Sequence, max_tokens: int) -> None:
        """Adds the next chunk of a prompt, if any of it is not in flight yet.

        It may follow the previous chunk down a pipeline, because stages keep steps in order.
        """
        start = sequence.computed + sequence.in_flight
        # The last token is the one that samples, so it alone needs the mask.
        ready_tokens = sequence.input_tokens if sequence.awaits_mask else len(sequence.tokens)
        end = min(start + max_tokens, ready_tokens)
        if end <= start:
            return
        sample = None
        next_token = sequence.next_token
        if end < len(sequence.tokens):
            next_token = sequence.tokens[end]
        elif not sequence.is_prefill_only:
            sample = _sample_request(sequence, [])
        scores = _score_requests(sequence, start, end) if sequence.is_scoring_prompt else ()
        self._add(sequence, sequence.tokens[start:end], sample, scores, next_token=next_token)

    def _add(
        self,
        sequence: Sequence,
        tokens: list[int],
        sample: SampleRequest | None,
        inner_samples: tuple[SampleRequest, ...] = (),
        draft_count: int = 0,
        next_token: int = 0,
        pending_sample: int | None = None,
    ) -> None:
        allocation = sequence.allocation
        assert allocation
        start = sequence.computed + sequence.in_flight
        self._cache.cover(allocation, start + len(tokens))
        chunk = Chunk(
            tokens=tokens,
            start=start,
            blocks=allocation.blocks,
            sample=sample,
            inner_samples=inner_samples,
            draft_count=draft_count,
            next_token=next_token,
            windows=allocation.windows,
            pending_sample=pending_sample,
            admission=sequence.admission,
        )
        self.sequences.append(sequence)
        self.chunks.append(chunk)
        self.token_count += len(tokens)
        self.sample_count += len(chunk.sample_requests)
        sequence.in_flight += len(tokens)
        sequence.sample_index = self.sample_count - 1


def _sample_request(
    sequence: Sequence, tail: list[int], pending_sample: int | None = None
) -> SampleRequest:
    """A request for the token that follows a sequence and a tail of drafts, or a pending token."""
    params = sequence.sampling
    assert params
    position = len(sequence.tokens) + len(tail)
    request = SampleRequest(params, position, sequence.prompt_length, [], sequence.mask)
    request.admission = sequence.admission
    if params.has_penalties:
        request.history = sequence.tokens
        request.tail = tuple(tail)
        request.pending_sample = pending_sample
    return request


def _score_requests(sequence: Sequence, start: int, end: int) -> tuple[SampleRequest, ...]:
    """Requests for the logprob of the prompt token after each position from `start` to `end`."""
    assert sequence.sampling
    params = SamplingParams(max_tokens=1, logprobs=sequence.sampling.logprobs or 0)
    scored = sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)]
    return tuple(SampleRequest(params, 0, 0, [], given=token) for token in scored)
