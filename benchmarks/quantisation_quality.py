"""Compares --quantization with llama.cpp's Q8_0 and Q4_0. See docs/quantisation.md.

It needs a llama.cpp folder in whose build/bin llama-quantize and llama-perplexity were built.
Each product is compared with its own 16-bit model, on the same tokens.
"""

import argparse
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from servers import make_gguf

from splitserve.checkpoint.folder import Checkpoint
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.select import select_kernels
from splitserve.kvcache.storage import KvCache
from splitserve.models.build import whole_model
from splitserve.worker.host import usable_cores

PIECES = 8
PIECE_TOKENS = 512
# llama-perplexity scores the tokens that have half a piece before them.
SCORED_ROWS = range(PIECE_TOKENS // 2, PIECE_TOKENS - 1)
# Its file of logits has a magic string and three sizes, and then the tokens.
TOKENS_OFFSET = 20


def run(checkpoint: Checkpoint, pieces: list[list[int]], quantisation: str | None):
    """Returns the logprobs at the scored positions, and the size of the weights in memory."""
    config = checkpoint.config
    kernels = select_kernels("native", "bfloat16", usable_cores())
    model = whole_model(config, kernels, CheckpointReader(checkpoint), PIECE_TOKENS, quantisation)
    spec = config.cache_spec("bfloat16", PIECE_TOKENS)
    cache = KvCache(spec, range(config.layer_count), 1, kernels.runtime.allocate)
    runner = ModelRunner(model, cache)
    logits = []
    for piece in pieces:
        batch = replace(
            runner.make_batch([Chunk(piece, 0, [0])]),
            logit_rows=torch.tensor(SCORED_ROWS),
            step_shape=StepShape(len(piece), has_prompts=True, wants_logits=True),
        )
        logits.append(model.forward(batch, cache))
    return torch.cat(logits).log_softmax(1), model.weight_bytes


def perplexity(llama_cpp: Path, gguf: Path, report: Path, *flags: object) -> str:
    """Runs llama-perplexity, unless its report is there from an earlier run."""
    if not report.exists():
        sizes = ["-c", PIECE_TOKENS, "-b", PIECE_TOKENS, "--chunks", PIECES, "-t", usable_cores()]
        command = [llama_cpp / "build/bin/llama-perplexity", "-m", gguf, *sizes, *flags]
        done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
        report.write_text(done.stdout + done.stderr)
    return report.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("folder", type=Path, help="for llama.cpp's files and results")
    parser.add_argument("model", help="a name or a folder")
    options = parser.parse_args()
    llama_cpp = options.llama_cpp
    checkpoint = find_checkpoint(options.model)
    stem = options.folder / Path(options.model).name
    base = Path(f"{stem}.logits")
    flags = ["-f", llama_cpp / "docs/build.md", "--kl-divergence-base", base]
    wide = make_gguf(llama_cpp, checkpoint.folder, stem, "f16")
    perplexity(llama_cpp, wide, wide.with_suffix(".txt"), *flags)
    tokens = np.fromfile(base, np.int32, PIECES * PIECE_TOKENS, offset=TOKENS_OFFSET)
    pieces = tokens.reshape(PIECES, PIECE_TOKENS).tolist()
    exact, _ = run(checkpoint, pieces, None)

    for quantisation, peer_type in [("int8", "Q8_0"), ("int4", "Q4_0")]:
        logprobs, size = run(checkpoint, pieces, quantisation)
        divergences = (exact.exp() * (exact - logprobs)).sum(1)
        error = divergences.std() / len(divergences) ** 0.5
        print(f"{quantisation}: KL {divergences.mean():.6f} ± {error:.6f}, {size / 1e6:.1f} MB")
        gguf = make_gguf(llama_cpp, checkpoint.folder, stem, peer_type)
        report = perplexity(llama_cpp, gguf, gguf.with_suffix(".txt"), *flags, "--kl-divergence")
        divergence = " ".join(re.search(r"Mean +KLD:(.*)", report)[1].split())
        print(f"{peer_type}: KL {divergence}, {gguf.stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
