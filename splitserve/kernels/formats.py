"""The sizes of stored weights and cache entries. Free of torch, as the planner reads them too."""

FP8_BLOCK = 128  # weights share a scale in squares of this side, and cached latents in runs
FP4_BLOCK = 32  # inputs of one row that share a scale
FP4_BYTES = 0.5
INDEX_SCORES = 1 << 25  # that a GPU holds at once while it selects entries
EXPANDED_WINDOW = 4096  # keys that a GPU expands at once
PLAIN_KEYS = 512  # that plain torch takes at once, and the most that a CPU expands
MOST_SPLITS = 32  # of one context, in a GPU's absorbed attention
_PANEL_COLUMNS = 32  # of the widest instruction set, so that a size is the same on all


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def scale_spans(inputs: int) -> int:
    """The most blocks that a row of this length touches, wherever a shard cuts it."""
    return ceil_div(inputs + FP8_BLOCK - 1, FP8_BLOCK)


def packed_bytes(outputs: int, inputs: int, element_bytes: float, gated: bool) -> int:
    """One matrix in the CPU kernels' panels."""
    rows = ceil_div(outputs * (1 + gated), _PANEL_COLUMNS) * _PANEL_COLUMNS
    return rows * row_bytes(inputs, element_bytes)


def row_bytes(inputs: int, element_bytes: float) -> int:
    """With scales of its own, if it is in FP8 or FP4."""
    scale_bytes = {1: 4 * scale_spans(inputs), FP4_BYTES: inputs // FP4_BLOCK}
    return int(inputs * element_bytes) + scale_bytes.get(element_bytes, 0)


def fp8_entry_bytes(latent: int, rope: int) -> int:
    """Float32 scales, the RoPE key in bf16, and the latent in FP8, padded to whole words."""
    return 4 * ceil_div(latent, FP8_BLOCK) + 2 * rope + 4 * ceil_div(latent, 4)
