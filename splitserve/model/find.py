"""Resolves the MODEL argument."""

from collections.abc import Callable

from splitserve.model import demo
from splitserve.model.checkpoint import Checkpoint
from splitserve.model.config import ModelConfig
from splitserve.model.hub import find_checkpoint


def find_model(model: str | None, check: Callable[[ModelConfig], object]) -> tuple[str, Checkpoint]:
    """The name to serve it under, and its files. No model means the demo."""
    if model is None:
        return demo.NAME, demo.demo_checkpoint()
    return model, find_checkpoint(model, check)
