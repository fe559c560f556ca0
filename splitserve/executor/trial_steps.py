"""The steps that a rank tries before it serves. Every chunk uses only block 0."""

from dataclasses import replace

from splitserve.config import EngineConfig
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.kvcache.blocks import blocks_for
from splitserve.layout import split

_STREAMS = 8
_SHORT_CONTEXT = 16
# A full step has this many typical chunks.
_CHUNKS_IN_A_STEP = 16


def worst_case_step(config: EngineConfig) -> list[Chunk]:
    """The most tokens and logits, in short chunks behind a prefix, as absorbing needs most room."""
    chunks = []
    for row in range(config.max_decode_rows):
        length = len(split(config.step_tokens, config.max_decode_rows, row))
        chunks.append(_chunk(config, start=2 * length, length=length))
    # One penalty is enough to make the sampler take the memory that all would need.
    end = chunks[0].end
    chunks[0].sample = SampleRequest(SamplingParams(1, presence_penalty=1), end, 1, [0] * end)
    return chunks


def typical_steps(config: EngineConfig, context_length: int) -> list[list[Chunk]]:
    """A few small steps that tell the cost model's terms apart."""
    streams = min(_STREAMS, config.max_num_seqs, config.step_tokens)
    length = max(1, min(config.step_tokens // _CHUNKS_IN_A_STEP, context_length // 2))
    short = min(_SHORT_CONTEXT, context_length - 1)
    long = min(config.step_tokens, context_length - length)
    return [
        [_chunk(config, short, 1) for _ in range(streams)],
        [_chunk(config, short, 1)],
        [_chunk(config, long, 1)],
        # Most chunks of a prompt sample nothing.
        [replace(_chunk(config, 0, 1), sample=None)],
        [replace(_chunk(config, 0, length), sample=None)],
        [replace(_chunk(config, long, length), sample=None)],
    ]


def _chunk(config: EngineConfig, start: int, length: int) -> Chunk:
    end = start + length
    blocks = [0] * blocks_for(end, config.block_size)
    return Chunk([0] * length, start, blocks, SampleRequest(SamplingParams(1), end, 1, []))
