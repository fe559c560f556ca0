"""Resolves the MODEL argument."""

from collections.abc import Callable

from splitserve.checkpoint import demo
from splitserve.checkpoint.folder import Checkpoint
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.models.config import ModelConfig


def find_model(model: str | None, check: Callable[[ModelConfig], object]) -> tuple[str, Checkpoint]:
    """The name to serve it under, and its files. No model means the demo."""
    if model is None:
        return demo.NAME, demo.demo_checkpoint()
    return model, find_checkpoint(model, check)
