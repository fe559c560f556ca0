"""`splitserve bench perplexity` and `bench experts`, which run a model over a text."""

import contextlib
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.errors import UserError
from splitserve.text.jsonfile import read_text

if TYPE_CHECKING:
    from splitserve.models.decoder import Decoder

Text = Annotated[Path, Option(help="A text file.")]
Window = Annotated[int, Option(min=2, help="Tokens of context.")]


def perplexity(text: Text, model: flags.Model = None, window: Window = 2048) -> None:
    """Compare a text's perplexity with float32, bfloat16 and FP8 caches."""
    from splitserve.bench.perplexity import perplexity

    loaded, tokens, window = _load(text, model, window)
    print(f"Perplexity of {len(tokens):,} tokens, in windows of {window:,}")
    for dtype in ("float32", "bfloat16", "fp8"):
        with contextlib.suppress(UserError):  # not every family has an FP8 cache
            size = loaded.config.cache_spec(dtype, 16).token_bytes
            value = perplexity(loaded, dtype, tokens, window)
            print(f"  {dtype:9} {size:7,} bytes a token  {value:.3f}", flush=True)


def experts(
    text: Text,
    model: flags.Model = None,
    window: Window = 2048,
    redundant_experts: Annotated[int, Option(min=0, help="Extra copies in each layer.")] = 8,
) -> None:
    """Place experts by half of a text, and show how evenly the other half loads the ranks."""
    from splitserve.bench.perplexity import perplexity
    from splitserve.planner.experts import group_loads, place_experts, slots_per_group

    loaded, tokens, window = _load(text, model, window)
    if not (count := loaded.config.n_routed_experts):
        raise UserError("This model has no experts.")
    halves = []
    for half in (tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]):
        perplexity(loaded, "float32", half, window)
        halves.append([counts.tolist() for counts in loaded.expert_counts().values()])
        for counts in loaded.expert_counts().values():
            counts.zero_()

    def imbalance(ranks: int, redundant: int, is_placed: bool) -> float:
        slots = slots_per_group(count, redundant, ranks)
        loads = (
            group_loads(place_experts(seen if is_placed else [0] * count, ranks, slots), later)
            for seen, later in zip(*halves, strict=True)
        )
        return statistics.fmean(max(own) / statistics.fmean(own) for own in loads)

    print(f"Busiest rank over the mean, averaged over layers, on {len(half):,} tokens")
    print(f"ranks  stored order  placed  with {redundant_experts} redundant")
    for ranks in (2**power for power in range(1, max(2, count.bit_length() - 2))):
        ways = [(0, False), (0, True), (redundant_experts, True)]
        print(
            "{:5}  {:12.2f}  {:6.2f}  {:6.2f}".format(ranks, *(imbalance(ranks, *w) for w in ways))
        )


def _load(text: Path, model: str | None, window: int) -> tuple["Decoder", list[int], int]:

    from splitserve.checkpoint.find import find_model
    from splitserve.checkpoint.weights import CheckpointReader
    from splitserve.kernels.select import select_kernels
    from splitserve.models.build import whole_model
    from splitserve.text.files import TextFiles
    from splitserve.text.tokenizer import Tokenizer
    from splitserve.worker.host import usable_cores

    content = read_text(text).replace("\r\n", "\n")
    _, checkpoint = find_model(model, lambda config: None)
    tokens = Tokenizer(TextFiles.read(checkpoint.folder)).encode(content, add_special_tokens=True)
    if len(tokens) < 4:
        raise UserError(f"{text} has fewer than four tokens.")
    config, backend = checkpoint.config, select_kernels("auto", "float32", usable_cores())
    window = min(window, config.context_length(None))
    return whole_model(config, backend, CheckpointReader(checkpoint), window), tokens, window
