"""Resolves the MODEL argument."""

from collections.abc import Callable

from splitserve.checkpoint import demo
from splitserve.checkpoint.folder import Checkpoint
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.config import HubConfig
from splitserve.errors import UserError
from splitserve.models.config import ModelConfig


def find_model(
    model: str | None, hub: HubConfig, check: Callable[[ModelConfig], object]
) -> tuple[str, Checkpoint]:
    """The name to serve it under, and its files. No model means the demo."""
    if model is None:
        if hub.revision:
            raise UserError("--revision needs a MODEL.")
        return demo.NAME, demo.demo_checkpoint()
    return model, find_checkpoint(model, check, hub)
