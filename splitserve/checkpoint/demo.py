"""The demo model: SmolLM2-135M-Instruct, kept on disk rewritten as an MLA checkpoint."""

import logging
import os
import shutil
from pathlib import Path

from filelock import FileLock

from splitserve.checkpoint.folder import Checkpoint, open_checkpoint
from splitserve.checkpoint.hub import download
from splitserve.config import user_cache
from splitserve.errors import UserError
from splitserve.text.files import TextFiles
from splitserve.text.own_templates import DEMO_VERSION_KEY

log = logging.getLogger(__name__)

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "SmolLM2-135M-Instruct-MLA"
FORMAT_VERSION = 1


def demo_checkpoint() -> Checkpoint:
    """Makes the demo at first use. A lock lets several processes ask for it at once."""
    cache = user_cache()
    folder = cache / f"{NAME}-v{FORMAT_VERSION}"
    try:
        if not _is_complete(folder):
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "demo.lock"):
                if not _is_complete(folder):
                    _create(folder)
    except OSError as error:
        raise UserError(
            f"The demo model cannot be written to {cache}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to a folder with 400 MB free."
        ) from None
    return open_checkpoint(folder)


def _is_complete(folder: Path) -> bool:
    try:
        open_checkpoint(folder)
        TextFiles.read(folder)
    except UserError:
        return False
    return True


def _create(folder: Path) -> None:
    log.info("Downloading %s (270 MB) and rewriting it, once, as MLA in %s", SOURCE, folder)
    source = download(SOURCE)
    # This imports torch, which a process that finds the demo ready does not need.
    from splitserve.checkpoint.llama_as_mla import rewrite

    # The finished name appears in one rename, so an interrupted rewrite is never taken for it.
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    rewrite(source, partial, {DEMO_VERSION_KEY: FORMAT_VERSION})
    for path in partial.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
