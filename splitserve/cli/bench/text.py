"""`splitserve bench perplexity` and `bench experts`, which run a model over a text."""

from pathlib import Path
from typing import Annotated

from typer import Option

from splitserve.cli import flags

TextFile = Annotated[Path, Option(help="A text file.")]
Window = Annotated[int, Option(min=2, help="Tokens of context.")]


def perplexity(text: TextFile, model: flags.Model = None, window: Window = 2048) -> None:
    """Compare a text's perplexity with float32, bfloat16 and FP8 caches."""
    from splitserve.bench.models import load_model_and_text
    from splitserve.bench.perplexity import compare_cache_types

    loaded = load_model_and_text(model, text, window)
    print(f"Perplexity of {len(loaded.tokens):,} tokens, in windows of {loaded.context_length:,}")
    for row in compare_cache_types(loaded):
        print(
            f"  {row.cache_dtype:9} {row.token_bytes:7,} bytes a token  {row.perplexity:.3f}",
            flush=True,
        )


def experts(
    text: TextFile,
    model: flags.Model = None,
    window: Window = 2048,
    redundant_experts: Annotated[int, Option(min=0, help="Extra copies in each layer.")] = 8,
) -> None:
    """Place experts by half of a text, and show how evenly the other half loads the ranks."""
    from splitserve.bench.experts import compare_placements, count_expert_loads
    from splitserve.bench.models import load_model_and_text

    loads = count_expert_loads(load_model_and_text(model, text, window))
    print(f"Busiest rank over the mean, averaged over layers, on {loads.test_tokens:,} tokens")
    print(f"ranks  stored order  placed  with {redundant_experts} redundant")
    for row in compare_placements(loads, redundant_experts):
        print(f"{row.ranks:5}  {row.stored_order:12.2f}  {row.placed:6.2f}  {row.redundant:6.2f}")
