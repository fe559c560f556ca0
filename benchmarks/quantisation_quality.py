"""Compares --quantization with llama.cpp's Q8_0 and Q4_0. See docs/quantisation.md.

It needs the gguf package, which rounds weights as llama.cpp does.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import gguf
import torch

from splitserve.checkpoint.folder import Checkpoint
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.select import select_kernels
from splitserve.kvcache.storage import KvCache
from splitserve.models.build import whole_model
from splitserve.models.tensors import EMBEDDING, LM_HEAD
from splitserve.text.files import TextFiles
from splitserve.text.tokenizer import Tokenizer
from splitserve.worker.host import usable_cores

PIECE_TOKENS = 512
Types = gguf.GGMLQuantizationType


class GgufRounded(CheckpointReader):
    """Gives the values that a GGUF file would hold, but its head in Q8_0 where that has Q6_K."""

    def __init__(self, checkpoint: Checkpoint, main_type: Types) -> None:
        super().__init__(checkpoint)
        self.checkpoint = checkpoint
        self.main_type = main_type

    def type_of(self, name: str) -> Types:
        shape = self.checkpoint.tensors[name].shape
        if len(shape) == 1 or ".gate." in name:
            return Types.F32
        head = EMBEDDING if self.checkpoint.config.tie_word_embeddings else LM_HEAD
        if name != head or self.main_type == Types.Q8_0:
            return self.main_type
        return Types.Q8_0 if shape[1] % gguf.QK_K else Types.Q6_K

    def file_bytes(self) -> int:
        total = 0
        for name, tensor in self.checkpoint.tensors.items():
            block, block_bytes = gguf.GGML_QUANT_SIZES[self.type_of(name)]
            total += math.prod(tensor.shape) // block * block_bytes
        return total

    def _tensor(self, name: str) -> torch.Tensor:
        # The package cannot round to Q6_K.
        kind = Types.Q8_0 if self.type_of(name) == Types.Q6_K else self.type_of(name)
        stored = gguf.quantize(super()._tensor(name).float().numpy(), kind)
        return torch.from_numpy(gguf.dequantize(stored, kind))


def run(checkpoint, reader, tokens, dtype="float32", quantisation=None):
    """Returns the logprobs after each token, and the size of the weights in memory."""
    config = checkpoint.config
    kernels = select_kernels("native", dtype, usable_cores())
    model = whole_model(config, kernels, reader, PIECE_TOKENS, quantisation)
    spec = config.cache_spec("float32", PIECE_TOKENS)
    cache = KvCache(spec, range(config.layer_count), 1, kernels.runtime.allocate)
    runner = ModelRunner(model, cache)
    logits = []
    for start in range(0, len(tokens), PIECE_TOKENS):
        piece = tokens[start : start + PIECE_TOKENS]
        batch = replace(
            runner.make_batch([Chunk(piece, 0, [0])]),
            logit_rows=torch.arange(len(piece)),
            step_shape=StepShape(len(piece), has_prompts=True, wants_logits=True),
        )
        logits.append(model.forward(batch, cache))
    return torch.cat(logits).log_softmax(1), model.weight_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path("LICENSE"))
    options = parser.parse_args()
    checkpoint = find_checkpoint(options.model)
    tokenizer = Tokenizer(TextFiles.read(checkpoint.folder))
    tokens = tokenizer.encode(options.text.read_text(), add_special_tokens=True)
    plain = CheckpointReader(checkpoint)
    exact, _ = run(checkpoint, plain, tokens)

    def report(name: str, logprobs: torch.Tensor, size: int) -> None:
        divergence = (exact.exp() * (exact - logprobs)).sum(1).mean()
        print(f"{name}: KL {divergence:.5f} over {len(tokens)} tokens, {size / 1e6:.1f} MB")

    for quantisation, peer_type in [("int8", Types.Q8_0), ("int4", Types.Q4_0)]:
        report(quantisation, *run(checkpoint, plain, tokens, "bfloat16", quantisation))
        peer = GgufRounded(checkpoint, peer_type)
        report(peer_type.name, run(checkpoint, peer, tokens)[0], peer.file_bytes())


if __name__ == "__main__":
    main()
