"""Compiled kernels on disk: a folder for each variant, which can be copied to another host.

Triton's own cache takes no lock, holds absolute paths and trusts what it finds. Here one process
compiles a variant while the others wait, a folder appears whole or not at all, and its manifest
has each file's hash, so a damaged one is compiled again.
"""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from splitserve.errors import UserError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "manifest"
_LOCK_SECONDS = 600
_REMEDY = "Name another folder with --kernel-cache."

Files = dict[str, bytes]


class KernelStore:
    def __init__(self, folder: Path | None = None) -> None:
        # The default is not under the home folder, which many hosts share over a slow network.
        self.folder = folder or Path(f"/var/tmp/splitserve-kernels-{os.getuid()}")
        # This counts the entries that this store has had to compile.
        self.compiled = 0
        # The default folder is private, as others could otherwise put code in it.
        mode = 0o777 if folder else 0o700
        try:
            self.folder.mkdir(mode, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make {self.folder}: {error.strerror}. {_REMEDY}") from None
        if folder is None and self.folder.lstat().st_uid != os.getuid():
            raise UserError(f"{self.folder} belongs to another user. {_REMEDY}")

    def get(self, key: str, compile: Callable[[], Files]) -> Path:
        """Returns an entry's folder, which is filled by `compile` if it is missing or damaged."""
        entry = self.folder / f"v{FORMAT_VERSION}-{key}"
        # This check takes no lock, so that a filled cache may be read-only.
        if _is_whole(entry):
            return entry
        try:
            with FileLock(f"{entry}.lock", _LOCK_SECONDS):
                if not _is_whole(entry):
                    self._write(entry, compile())
        except Timeout:
            raise UserError(f"A process has held {entry}.lock for {_LOCK_SECONDS} s.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error}. {_REMEDY}") from None
        return entry

    def survey(self) -> tuple[int, int]:
        """The numbers of whole and of damaged entries."""
        # Locks and partial entries have a suffix.
        entries = [path for path in self.folder.glob(f"v{FORMAT_VERSION}-*") if not path.suffix]
        whole = [entry for entry in entries if _is_whole(entry)]
        return len(whole), len(entries) - len(whole)

    def _write(self, entry: Path, files: Files) -> None:
        if entry.exists():
            log.warning("The compiled kernel in %s was damaged, and is replaced.", entry)
        for leftover in [entry, *self.folder.glob(f"{entry.name}.*.partial")]:
            shutil.rmtree(leftover, ignore_errors=True)
        partial = Path(
            tempfile.mkdtemp(suffix=".partial", prefix=f"{entry.name}.", dir=self.folder)
        )
        hashes = {name: _hash(data) for name, data in files.items()}
        manifest = json.dumps({"format_version": FORMAT_VERSION, "sha256": hashes})
        for name, data in (files | {_MANIFEST: manifest.encode()}).items():
            (partial / name).write_bytes(data)
        partial.chmod(0o755)
        partial.rename(entry)
        self.compiled += 1


def _is_whole(entry: Path) -> bool:
    try:
        hashes = json.loads((entry / _MANIFEST).read_bytes())["sha256"]
        return all(_hash((entry / name).read_bytes()) == value for name, value in hashes.items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
