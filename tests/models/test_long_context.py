"""A step's scratch memory does not grow with the context."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.kernels.cpu import library
from tests.support.checkpoints import TOLERANCE, make_checkpoint
from tests.support.cluster import random_prompt
from tests.support.models import BLOCK_SIZE, load

BASELINE_LENGTH = 4096
STEP_TOKENS = 512


class Scratch(NamedTuple):
    # This is the most that the C kernels have ever held.
    kernel_bytes: int
    # This is all that torch allocated in the measured steps, but for their block tables.
    torch_bytes: int


def last_tokens(tokens, count, sample=None):
    """The chunk of the last `count` of these tokens, in blocks that lie in order."""
    blocks = list(range(len(tokens) // BLOCK_SIZE))
    return Chunk(tokens[-count:], len(tokens) - count, blocks, sample)


def sample_after(tokens):
    return SampleRequest(SamplingParams(1, logprobs=0), len(tokens), len(tokens), [])


def measure_scratch(runner, tokens):
    """Runs a prefill step and a decode step at the end of a context that is already cached."""
    with torch.profiler.profile(profile_memory=True) as profile:
        runner.run([last_tokens(tokens, STEP_TOKENS)])
        runner.run([last_tokens(tokens, 1, sample_after(tokens))])
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    table_bytes = len(tokens) // BLOCK_SIZE * torch.int32.itemsize
    kernels = library.load(library.usable_instruction_sets()[-1])
    return Scratch(kernel_bytes=kernels.scratch_bytes(), torch_bytes=allocated - 2 * table_bytes)


def check_long_prompt(folder, length):
    runner = load(folder, blocks=length // BLOCK_SIZE)
    tokens = random_prompt(length, 0)
    scratch = {}
    for end in range(STEP_TOKENS, length + 1, STEP_TOKENS):
        runner.run([last_tokens(tokens[:end], STEP_TOKENS)])
        if end in (BASELINE_LENGTH, length):
            scratch[end] = measure_scratch(runner, tokens[:end])
    baseline = scratch[BASELINE_LENGTH]
    assert 0 < scratch[length].kernel_bytes <= baseline.kernel_bytes, scratch
    assert 0 < scratch[length].torch_bytes <= baseline.torch_bytes, scratch

    # The reference kernels compute the last step again, on the same cache.
    reference = load(folder, "reference", blocks=1)
    reference.cache = runner.cache
    (sampled,) = runner.run([last_tokens(tokens, 1, sample_after(tokens))])
    (expected,) = reference.run([last_tokens(tokens, STEP_TOKENS, sample_after(tokens))])
    assert sampled.id == expected.id
    assert abs(sampled.logprob - expected.logprob) <= TOLERANCE


@pytest.mark.parametrize("length", [8192, pytest.param(65_536, marks=pytest.mark.full)])
def test_a_long_prompt_needs_no_more_scratch_than_one_of_4096_tokens(
    tmp_path, pytestconfig, length
):
    make_checkpoint(tmp_path, num_hidden_layers=2)
    # The check needs a new process, as the kernels keep the scratch that earlier tests needed.
    command = [sys.executable, "-m", "tests.models.test_long_context", tmp_path, str(length)]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)


if __name__ == "__main__":
    check_long_prompt(Path(sys.argv[1]), int(sys.argv[2]))
