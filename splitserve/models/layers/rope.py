"""Rotary positions: plain, YaRN, longrope and Llama 3's."""

import math

import torch
from torch import Tensor

from splitserve.models.config import ModelConfig, RopeConfig


class Rope:
    """Angles are float32, as in training: far positions round the same way here as there."""

    def __init__(
        self,
        config: ModelConfig,
        context_length: int,
        device: torch.device,
        rope: RopeConfig | None = None,
    ) -> None:
        rope, width = rope or config.rope_parameters, config.rope_width
        periods = rope.rope_theta ** (torch.arange(0, width, 2).float() / width)
        if rope.rope_type in ("yarn", "llama3"):
            is_yarn = rope.rope_type == "yarn"
            stretched = _yarn_ramp(rope, width) if is_yarn else _llama_ramp(rope, periods)
            self._frequencies = stretched / (rope.factor * periods) + (1 - stretched) / periods
        elif rope.rope_type == "longrope":
            self._frequencies = 1 / (
                torch.tensor(config.longrope_factors(context_length)) * periods
            )
        else:
            self._frequencies = 1 / periods
        self._frequencies = self._frequencies.to(device)
        self._magnitude = _magnitude(rope)

    def cos_sin(self, positions: Tensor) -> Tensor:  # [T] to [T, pairs, 2]: cosine and sine
        angles = positions[:, None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1) * self._magnitude


def _yarn_ramp(rope: RopeConfig, width: int) -> Tensor:
    """0 for pairs that turn often within the trained length, rising to 1 for slow ones."""

    def pair_that_turns(times: float) -> float:
        period = rope.original_max_position_embeddings / (times * 2 * math.pi)
        return width * math.log(period) / (2 * math.log(rope.rope_theta))

    low, high = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return ((torch.arange(width // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _llama_ramp(rope: RopeConfig, periods: Tensor) -> Tensor:
    cos_sin = rope.original_max_position_embeddings / (2 * math.pi * periods)
    span = rope.high_freq_factor - rope.low_freq_factor or 0.001
    ramp: Tensor = (rope.high_freq_factor - cos_sin) / span
    return ramp.clamp(0, 1)


def interleaving(rows: int, heads: int, width: int) -> Tensor:
    """An order that makes neighbours of the halves of each head's last `width` rows."""
    order = torch.arange(rows).view(heads, -1)
    order[:, -width:] = order[:, -width:].reshape(heads, 2, -1).transpose(1, 2).flatten(1).clone()
    return order.flatten()


def _magnitude(rope: RopeConfig) -> float:
    if rope.rope_type in ("default", "llama3"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        growth = math.log(max(rope.factor, 1)) / math.log(rope.original_max_position_embeddings)
        return math.sqrt(1 + growth)
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_gain(rope.mscale) / rope.yarn_gain(rope.mscale_all_dim)
    return rope.yarn_gain(1.0)
