"""Turns MODEL, a folder or a Hugging Face name, into a checked checkpoint on disk."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from splitserve.checkpoint.folder import INDEX_FILE, Checkpoint, open_checkpoint, weight_files
from splitserve.errors import UserError
from splitserve.models.config import ModelConfig
from splitserve.models.registry import read_config
from splitserve.text.files import TEXT_FILES

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_config(model: str) -> Path:
    """The path of a model's config.json. Here MODEL may also be the config file itself."""
    path = Path(model).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    _check_is_hub_name(model)
    return _snapshot(model, ["config.json"]) / "config.json"


def _check_is_hub_name(model: str) -> None:
    if not _HUB_NAME.fullmatch(model) or model.endswith(".json"):
        raise UserError(f"{model} is neither a folder nor a Hugging Face name such as org/model.")


def find_checkpoint(model: str, check: Callable[[ModelConfig], object] | None = None) -> Checkpoint:
    """`check` may refuse a model's config before its weights are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return open_checkpoint(folder)
    if folder.exists():
        raise UserError(f"{model} is a file. Give the folder with config.json and the weights.")
    _check_is_hub_name(model)
    # Weights are fetched last, so a copy with whole weights needs no network.
    with contextlib.suppress(UserError):
        return open_checkpoint(_snapshot(model, ["config.json"], offline=True))
    config = read_config(find_config(model))
    if check:
        check(config)
    return open_checkpoint(download(model))


def download(name: str) -> Path:
    """Fetches data files only, never code. The hub's client renames a file once it is whole."""
    folder = _snapshot(name, ["config.json", INDEX_FILE, *TEXT_FILES])
    weights = [str(path.relative_to(folder)) for path in weight_files(folder)]
    return _snapshot(name, weights, show_progress=True)


def _snapshot(
    name: str, files: list[str], offline: bool = False, show_progress: bool = False
) -> Path:
    """Fetches these files into the hub's cache, and returns the folder that holds them."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if show_progress:
        enable_progress_bars()
    else:
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=files, local_files_only=offline))
    except Exception as error:
        # The hub's client lets its HTTP library's own errors through, so all are caught.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{name} is not a folder here and could not be fetched from Hugging Face: {reason} "
            "Check the name and the network, and set HF_TOKEN for a private model. "
            "Files that were finished are kept."
        ) from None
