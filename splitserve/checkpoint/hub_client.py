"""The calls to Hugging Face's hub, with its errors put into words. Importing its client is slow."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from splitserve.checkpoint.safetensors_header import MAX_HEADER_BYTES, Tensors, parse_header
from splitserve.config import HubConfig
from splitserve.errors import UserError

_ANSWER_SECONDS = 10
_FORBIDDEN = 403


class Repo(NamedTuple):
    name: str
    hub: HubConfig = HubConfig()


def snapshot(
    repo: Repo,
    files: Sequence[str],
    commit: str | None = None,
    offline: bool = False,
    show_progress: bool = False,
) -> Path:
    """Fetches those of the files that the model has. The folder is named after their commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if show_progress:
        enable_progress_bars()
    else:
        disable_progress_bars()
    with _explaining_errors(repo):
        folder = snapshot_download(
            repo.name,
            revision=commit or repo.hub.revision,
            cache_dir=repo.hub.download_dir,
            allow_patterns=list(files),
            local_files_only=offline,
        )
    return Path(folder)


def cached_listing(repo: Repo, commit: str) -> list[str]:
    """The names of a commit's files, as a snapshot recorded them. Other programs record none."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        tree = get_cached_repo_tree(repo.name, revision=commit, cache_dir=repo.hub.download_dir)
        return [file.path for file in tree]
    except CachedRepoTreeNotFoundError:
        return []


def fetch_listing(repo: Repo, commit: str) -> list[str]:
    """Unlike a snapshot, this fails if the hub does not answer, and does so within seconds."""
    from huggingface_hub import model_info

    with _explaining_errors(repo):
        info = model_info(repo.name, revision=commit, timeout=_ANSWER_SECONDS)
    return [file.rfilename for file in info.siblings or []]


def fetch_header(repo: Repo, folder: Path, path: Path) -> Tensors:
    """Reads the header of the file that a snapshot would put at `path`, and hangs up.

    The client's own function for this would take the whole file from a mirror that ignores Range.
    """
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url = hf_hub_url(repo.name, path.relative_to(folder).as_posix(), revision=folder.name)
    headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES}"}
    with (
        _explaining_errors(repo),
        get_session().stream("GET", url, headers=headers, timeout=_ANSWER_SECONDS) as response,
    ):
        hf_raise_for_status(response)
        return parse_header(path, response.iter_bytes(), modified_ns=0)


@contextlib.contextmanager
def _explaining_errors(repo: Repo) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The hub's client lets its HTTP library's own errors through, so all are caught.
        if _is_forbidden(error):
            raise UserError(
                f"{repo.name} is gated, or closed to this token. Accept its terms at "
                f"https://huggingface.co/{repo.name}, and set HF_TOKEN to a token of that account "
                "that may read gated models."
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{repo.name} is not a folder here and could not be fetched from Hugging Face: "
            f"{reason} Check the name, any --revision and the network, and set HF_TOKEN for a "
            "private model. Files that were finished are kept."
        ) from None


def _is_forbidden(error: BaseException | None) -> bool:
    """The client may report a refusal only as the cause of a miss in its cache."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    if error is None:
        return False
    if isinstance(error, HfHubHTTPError):
        return isinstance(error, GatedRepoError) or error.response.status_code == _FORBIDDEN
    return _is_forbidden(error.__cause__)
