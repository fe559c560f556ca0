"""Resolves the MODEL argument."""

from splitserve.model import demo
from splitserve.model.checkpoint import Checkpoint
from splitserve.model.hub import find_checkpoint


def find_model(model: str | None) -> tuple[str, Checkpoint]:
    """The name to serve it under, and its files. No model means the demo."""
    return (demo.NAME, demo.demo_checkpoint()) if model is None else (model, find_checkpoint(model))
