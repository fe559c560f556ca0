"""Loads the models that benchmarks run in their own process, without a worker."""

from dataclasses import dataclass
from pathlib import Path

from splitserve.bench.random_model import BENCH_CONFIG, RandomWeights
from splitserve.checkpoint.find import find_model
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.config import HubConfig
from splitserve.errors import UserError
from splitserve.kernels.select import select_kernels
from splitserve.models.build import whole_model
from splitserve.models.config import ModelConfig
from splitserve.models.decoder import Decoder
from splitserve.models.weight_reader import WeightReader
from splitserve.text.files import TextFiles
from splitserve.text.jsonfile import read_text
from splitserve.text.tokenizer import Tokenizer
from splitserve.worker.host import usable_cores

# Each half of a text needs a token to predict, and one before it.
_FEWEST_TOKENS = 4


@dataclass(frozen=True)
class ModelAndText:
    model: Decoder
    tokens: list[int]
    # The text is scored in pieces of this many tokens.
    context_length: int


def open_weights(model: str | None) -> tuple[ModelConfig, WeightReader]:
    """Opens a checkpoint. Without a name or a folder, it makes the random `bench` model."""
    if model is None:
        return BENCH_CONFIG, RandomWeights(BENCH_CONFIG)
    checkpoint = find_checkpoint(model)
    return checkpoint.config, CheckpointReader(checkpoint)


def load_model_and_text(model: str | None, text_file: Path, context_length: int) -> ModelAndText:
    """Loads a model in float32, or else the demo, and encodes a text with its tokenizer."""
    text = read_text(text_file).replace("\r\n", "\n")
    _, checkpoint = find_model(model, HubConfig(), lambda config: None)
    checkpoint.log_remarks()
    tokenizer = Tokenizer(TextFiles.read(checkpoint.folder))
    tokens = tokenizer.encode(text, add_special_tokens=True)
    if len(tokens) < _FEWEST_TOKENS:
        raise UserError(f"{text_file} has fewer than four tokens.")

    config = checkpoint.config
    kernels = select_kernels("auto", "float32", usable_cores())
    context_length = min(context_length, config.context_length(None))
    decoder = whole_model(config, kernels, CheckpointReader(checkpoint), context_length)
    return ModelAndText(decoder, tokens, context_length)
