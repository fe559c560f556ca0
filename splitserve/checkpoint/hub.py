"""Turns MODEL, a folder or a Hugging Face name, into a checked checkpoint on disk.

Only files that are read as data are fetched. The weights come last, after every check that can do
without them, and all the files come from one commit.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from splitserve.checkpoint.adapters import ADAPTER_CONFIG
from splitserve.checkpoint.folder import (
    Checkpoint,
    match_headers,
    open_checkpoint,
    read_folder_config,
)
from splitserve.checkpoint.hub_client import (
    Repo,
    cached_listing,
    fetch_header,
    fetch_listing,
    snapshot,
)
from splitserve.checkpoint.safetensors_header import Tensors, read_header
from splitserve.checkpoint.weight_files import INDEX_FILE, WeightFiles, find_weight_files
from splitserve.config import HubConfig
from splitserve.errors import UserError
from splitserve.models.config import ModelConfig
from splitserve.models.quantisation import MODELOPT_CONFIG
from splitserve.text.files import TEXT_FILES, TextFiles
from splitserve.text.tokenizer import Tokenizer

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONFIG_FILES = ("config.json", MODELOPT_CONFIG, ADAPTER_CONFIG)
_SMALL_FILES = (*_CONFIG_FILES, INDEX_FILE, *TEXT_FILES)
_HEADERS_AT_ONCE = 8
_PLAIN_HUB = HubConfig()


def find_config(model: str) -> Path:
    """The path of a model's config.json. Here MODEL may also be the config file itself."""
    path = Path(model).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    _check_is_hub_name(model)
    return snapshot(Repo(model), _CONFIG_FILES) / "config.json"


def _check_is_hub_name(model: str) -> None:
    if not _HUB_NAME.fullmatch(model) or model.endswith(".json"):
        raise UserError(f"{model} is neither a folder nor a Hugging Face name such as org/model.")


def find_checkpoint(
    model: str, check: Callable[[ModelConfig], object] | None = None, hub: HubConfig = _PLAIN_HUB
) -> Checkpoint:
    """`check` may refuse a model's config before its weights are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return open_checkpoint(folder)
    if folder.exists():
        raise UserError(f"{model} is a file. Give the folder with config.json and the weights.")
    _check_is_hub_name(model)
    repo = Repo(model, hub)
    cached = _cached_checkpoint(repo)
    if cached:
        return _completed(repo, cached)

    folder = snapshot(repo, _CONFIG_FILES)
    config = read_folder_config(folder)
    if check:
        check(config)
    files = _fetch_small_files(repo, folder.name)
    Tokenizer(TextFiles.read(folder))
    _check_headers(repo, config, files)
    return open_checkpoint(_fetch_weights(repo, files))


def download(name: str) -> Path:
    """Fetches a model without checking that it can be served."""
    repo = Repo(name)
    commit = snapshot(repo, _CONFIG_FILES).name
    return _fetch_weights(repo, _fetch_small_files(repo, commit))


def _cached_checkpoint(repo: Repo) -> Checkpoint | None:
    try:
        return open_checkpoint(snapshot(repo, ["config.json"], offline=True))
    except UserError:
        return None


def _completed(repo: Repo, cached: Checkpoint) -> Checkpoint:
    """Another program may have cached the weights without the tokenizer or the chat template."""
    folder = cached.folder
    listing = cached_listing(repo, folder.name)
    missing = _missing_small_files(folder, listing)
    if listing and not missing:
        return cached
    try:
        missing = _missing_small_files(folder, listing or fetch_listing(repo, folder.name))
        # A snapshot also keeps the list of files, so the next start need not ask for it.
        files = _fetch_small_files(repo, folder.name)
    except UserError:
        _check_cached_tokenizer(repo, folder)
        lack = f"lacks {', '.join(missing)}" if missing else "may lack files, such as a template"
        return cached.with_remarks(
            f"The cached copy {lack}, and is served as it is, because Hugging Face did not answer "
            "for it. One start with the network completes it."
        )
    return open_checkpoint(_fetch_weights(repo, files)) if missing else cached


def _missing_small_files(folder: Path, listing: list[str]) -> list[str]:
    return [file for file in _SMALL_FILES if file in listing and not (folder / file).exists()]


def _check_cached_tokenizer(repo: Repo, folder: Path) -> None:
    try:
        TextFiles.read(folder)
    except UserError:
        raise UserError(
            f"The cached copy of {repo.name} has no usable tokenizer, and Hugging Face did not "
            "supply one. Start once with the network, without HF_HUB_OFFLINE, and with HF_TOKEN "
            "if the model is gated or private."
        ) from None


def _fetch_small_files(repo: Repo, commit: str) -> WeightFiles:
    folder = snapshot(repo, _SMALL_FILES, commit)
    return find_weight_files(folder, cached_listing(repo, commit) or fetch_listing(repo, commit))


def _check_headers(repo: Repo, config: ModelConfig, files: WeightFiles) -> None:
    """Checks the tensors' names, shapes and types, which takes a few kilobytes of each file."""

    def header_of(path: Path) -> Tensors:
        return read_header(path) if path.exists() else fetch_header(repo, files.folder, path)

    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        headers = dict(zip(files.paths, pool.map(header_of, files.paths), strict=True))
    match_headers(config, files, headers)


def _fetch_weights(repo: Repo, files: WeightFiles) -> Path:
    """The hub's client gives a file its name only once it is whole."""
    weights = [path.relative_to(files.folder).as_posix() for path in files.paths]
    return snapshot(repo, weights, files.folder.name, show_progress=True)
