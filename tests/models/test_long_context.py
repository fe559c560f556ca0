"""s4: a step's memory does not grow with the context."""

import subprocess
import sys
from pathlib import Path

import torch

from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.kernels.cpu import library
from tests.support.checkpoints import TOLERANCE, make_checkpoint
from tests.support.cluster import random_prompt
from tests.support.models import load

LENGTH, STEP = 65_536, 512


def scratch_bytes(runner, chunks):
    """What the C kernels have ever held, and all that torch allocates in these steps."""
    with torch.profiler.profile(profile_memory=True) as profile:
        for chunk in chunks:
            runner.run([chunk])
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    return library.load(library.usable_instruction_sets()[-1]).scratch_bytes(), allocated


def run_long_prompt(folder):
    runner, tokens = load(folder, blocks=LENGTH // 16), random_prompt(LENGTH, 0)
    blocks, scratch = list(range(LENGTH // 16)), {}
    for start in range(0, LENGTH, STEP):
        end = start + STEP
        chunk = Chunk(tokens[start:end], start, blocks[: end // 16], None)
        runner.run([chunk])
        if end in (4096, LENGTH):
            draw = SampleRequest(SamplingParams(1, logprobs=0), end, end, [])
            last = Chunk(tokens[end - 1 : end], end - 1, chunk.blocks, draw)
            scratch[end] = scratch_bytes(runner, [chunk, last])
    assert 0 < scratch[LENGTH][0] <= scratch[4096][0], scratch
    assert 0 < scratch[LENGTH][1] <= scratch[4096][1], scratch

    reference = load(folder, "reference", blocks=1)
    reference.cache = runner.cache
    final = Chunk(chunk.tokens, chunk.start, blocks, draw)
    (ours,), (theirs,) = runner.run([last]), reference.run([final])
    assert ours.id == theirs.id and abs(ours.logprob - theirs.logprob) <= TOLERANCE


def test_s4_a_65536_token_prompt_needs_no_more_scratch_than_one_of_4096(tmp_path, pytestconfig):
    make_checkpoint(tmp_path, num_hidden_layers=2)
    # In a new process, as the kernels keep the scratch memory that earlier tests needed.
    command = [sys.executable, "-m", "tests.models.test_long_context", tmp_path]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)


if __name__ == "__main__":
    run_long_prompt(Path(sys.argv[1]))
