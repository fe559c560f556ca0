"""Gives a model's packed weights their memory: this process's own, or a file that ranks share.

The first rank to need some weights packs them as usual, and then moves them into a file. Others
wait for it, and map that file in place of reading the checkpoint. Whatever goes wrong with the
folder, a rank still has its weights.
"""

import hashlib
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from splitserve.kernels.cpu.weight import Memory, PackedWeight
from splitserve.kernels.cpu.weight_file import (
    FORMAT_VERSION,
    DamagedFileError,
    StoredWeight,
    file_size,
    read_weights,
    write_weights,
)
from splitserve.kernels.memory import Arena
from splitserve.kernels.runtime import SharedWeights
from splitserve.kernels.sizes import readable

log = logging.getLogger(__name__)

_SUFFIX = ".splitserve-weights"
_PARTIAL_SUFFIX = f"{_SUFFIX}-partial"
# A rank that packs more slowly than this, after a grace period, is no longer waited for.
_SLOWEST_BYTES_PER_SECOND = 10e6
_GRACE_SECONDS = 30


class WeightStore:
    def __init__(self, packing: str) -> None:
        """`packing` names the way in which this processor's kernels lay weights out."""
        self._packing = packing
        self._arena = Arena()
        self._stored: deque[StoredWeight] = deque()
        # While weights are being shared, this has those that this rank has packed.
        self._packed: list[PackedWeight] | None = None

    def next_stored(self) -> StoredWeight | None:
        return self._stored.popleft() if self._stored else None

    def allocate(self, size: int) -> Memory:
        return self._arena.take(size).numpy()

    def add(self, weight: PackedWeight) -> PackedWeight:
        if self._packed is not None:
            self._packed.append(weight)
        return weight

    @contextmanager
    def sharing(self, shared: SharedWeights) -> Iterator[None]:
        digest = hashlib.sha256(f"{self._packing} {shared.identity}".encode()).hexdigest()
        path = shared.folder / f"v{FORMAT_VERSION}-{digest[:32]}{_SUFFIX}"
        seconds = _GRACE_SECONDS + shared.planned_bytes / _SLOWEST_BYTES_PER_SECOND
        with ExitStack() as lock:
            with _or_else_unshared(shared):
                self._stored = _open(path)
                if not self._stored:
                    _check_fits(shared.planned_bytes, shared)
                    shared.folder.mkdir(parents=True, exist_ok=True)
                    lock.enter_context(FileLock(path.with_suffix(".lock"), timeout=seconds))
                    self._stored = _open(path)
                    self._packed = []
            yield
            if self._packed:
                with _or_else_unshared(shared):
                    _publish(path, self._packed, shared)
                self._arena = Arena()
            self._packed = None


@contextmanager
def _or_else_unshared(shared: SharedWeights) -> Iterator[None]:
    try:
        yield
    except (OSError, DamagedFileError) as error:
        log.warning(
            "This worker keeps its own copy of the weights, as %s cannot hold them (%s). Change "
            "--weight-cache, or set it to none.",
            shared.folder,
            getattr(error, "strerror", None) or error,
        )


def _check_fits(size: int, shared: SharedWeights) -> None:
    if size > shared.limit:
        limit = readable(shared.limit)
        raise OSError(f"they take {readable(size)}, and --weight-cache-size is {limit}")


def _open(path: Path) -> deque[StoredWeight]:
    """The result is empty if there is no usable file."""
    try:
        stored = deque(read_weights(path))
    except FileNotFoundError:
        return deque()
    except DamagedFileError as error:
        log.warning("%s is made again, as %s.", path, error)
        path.unlink(missing_ok=True)
        return deque()
    # The least recently used files are the first to go.
    with suppress(OSError):
        os.utime(path)
    return stored


def _publish(path: Path, weights: list[PackedWeight], shared: SharedWeights) -> None:
    size = file_size(weights)
    _check_fits(size, shared)
    partial = path.with_suffix(_PARTIAL_SUFFIX)
    partial.unlink(missing_ok=True)
    try:
        with partial.open("x+b") as file:
            with FileLock(shared.folder / "folder.lock", timeout=_GRACE_SECONDS):
                _evict(shared.folder, shared.limit - size, keep=partial)
                # Writing to a mapping of a full disk would end the process.
                _reserve(file.fileno(), size)
            write_weights(file, weights)
        # Changing a file that is in use would change the model, or end the process.
        partial.chmod(0o444 & partial.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for weight, stored in zip(weights, read_weights(path), strict=True):
        weight.use(stored.memory)


def _reserve(descriptor: int, size: int) -> None:
    if not hasattr(os, "posix_fallocate"):
        raise OSError("this system cannot reserve room for a file")
    os.posix_fallocate(descriptor, 0, size)


def _evict(folder: Path, most: int, keep: Path) -> None:
    """Ranks that have a removed file mapped go on using it."""
    files = {}
    for path in folder.glob(f"*{_SUFFIX}*"):
        with suppress(FileNotFoundError):
            files[path] = path.stat()
    files.pop(keep, None)
    total = sum(status.st_size for status in files.values())
    for path in sorted(files, key=lambda path: files[path].st_mtime):
        if total <= most:
            return
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
        total -= files[path].st_size
