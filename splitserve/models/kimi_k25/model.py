"""Kimi-K2.5's text model."""

from splitserve.models.deepseek_v3.model import DeepseekV3Model


class KimiK25Model(DeepseekV3Model):
    """It computes as V3 does. Only its config and its tensors' names differ."""
