"""Rotary position embeddings (RoPE): plain, linear, YaRN, longrope and Llama 3's."""

import math

import torch
from torch import Tensor

from splitserve.models.config import ModelConfig
from splitserve.models.rope_config import RopeConfig

# A ramp whose two ends coincide gets this width, to avoid a division by zero.
_NARROWEST_RAMP = 0.001


class Rope:
    """The angles are float32, as in training, so that far positions round as they did there."""

    def __init__(
        self,
        config: ModelConfig,
        context_length: int,
        device: torch.device,
        rope: RopeConfig | None = None,
    ) -> None:
        """`rope` replaces the config's own `rope_parameters`."""
        rope = rope or config.rope_parameters
        self._frequencies = _frequencies(config, rope, context_length).to(device)
        self._magnitude = _magnitude(rope)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Turns [T] positions into the cosine and sine of each pair's angle, [T, pairs, 2]."""
        angles = positions[:, None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1) * self._magnitude


def interleaving_order(rows: int, heads: int, width: int) -> Tensor:
    """An order of a projection's rows that interleaves the halves of each head's last `width`.

    The kernels rotate neighbouring values together. Checkpoints in Llama's style pair value i with
    value i + width / 2, so their rows are put in this order as they load.
    """
    order = torch.arange(rows).view(heads, -1)
    halves = order[:, -width:].reshape(heads, 2, -1)
    order[:, -width:] = halves.transpose(1, 2).flatten(1).clone()
    return order.flatten()


def _frequencies(config: ModelConfig, rope: RopeConfig, context_length: int) -> Tensor:
    """Each pair's angle for one position, in radians."""
    width = config.rope_width
    periods: Tensor = rope.rope_theta ** (torch.arange(0, width, 2).float() / width)
    frequencies: Tensor
    if rope.rope_type == "default":
        frequencies = 1 / periods
    elif rope.rope_type == "linear":
        frequencies = 1 / periods / rope.factor
    elif rope.rope_type == "longrope":
        frequencies = 1 / (torch.tensor(config.longrope_factors(context_length)) * periods)
    else:
        # The ramp blends each pair's own frequency with one that is `factor` times slower.
        ramp = _yarn_ramp(rope, width) if rope.rope_type == "yarn" else _llama3_ramp(rope, periods)
        frequencies = ramp / (rope.factor * periods) + (1 - ramp) / periods
    return frequencies


def _yarn_ramp(rope: RopeConfig, width: int) -> Tensor:
    """It is 0 for pairs that rotate often within the trained length, and 1 for slow ones."""

    def pair_that_rotates(times: float) -> float:
        period = rope.original_max_position_embeddings / (times * 2 * math.pi)
        return width * math.log(period) / (2 * math.log(rope.rope_theta))

    low = pair_that_rotates(rope.beta_fast)
    high = pair_that_rotates(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, width - 1)
    span = (high - low) or _NARROWEST_RAMP
    return ((torch.arange(width // 2) - low) / span).clamp(0, 1)


def _llama3_ramp(rope: RopeConfig, periods: Tensor) -> Tensor:
    rotations = rope.original_max_position_embeddings / (2 * math.pi * periods)
    span = (rope.high_freq_factor - rope.low_freq_factor) or _NARROWEST_RAMP
    ramp: Tensor = (rope.high_freq_factor - rotations) / span
    return ramp.clamp(0, 1)


def _magnitude(rope: RopeConfig) -> float:
    """The factor on the cosines and sines, which transformers calls the attention factor."""
    if rope.rope_type in ("default", "linear", "llama3"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        growth = math.log(max(rope.factor, 1)) / math.log(rope.original_max_position_embeddings)
        return math.sqrt(1 + growth)
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_gain(rope.mscale) / rope.yarn_gain(rope.mscale_all_dim)
    return rope.yarn_gain(1.0)
