"""A cache folder's files and its size limit. Every call blocks, and one thread makes them all.

    DIR/splitserve-kv-v1/index.sqlite
    DIR/splitserve-kv-v1/MODEL/GROUP-FIRST-HASH.kv

Files are added and removed only within a transaction of the index, so the limit holds for all the
processes together. A file gets its name once it is whole, so a kill leaves none half written.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.tiers import block_file
from splitserve.kvcache.tiers.block_file import FORMAT_VERSION, BadFileError, Header
from splitserve.kvcache.tiers.disk_index import DiskIndex, Position, open_index
from splitserve.kvcache.tiers.tier import Bytes, Run

ROOT_PREFIX = "splitserve-kv-v"

# File systems give out space in pages of this size.
_PAGE_BYTES = 4096
# Without a limit, the cache takes this share of its file system.
_DEFAULT_SHARE = 0.1


def default_limit(directory: Path) -> int:
    """A folder that is yet to be made will be on the file system of its nearest parent."""
    for path in (directory, *directory.parents):
        with suppress(OSError):
            return int(shutil.disk_usage(path).total * _DEFAULT_SHARE)
    return 0


class DiskFolder:
    """Its calls raise OSError or sqlite3.Error when the folder cannot be used."""

    def __init__(self, directory: Path, model: str, limit: int) -> None:
        """`model` names the folder of this worker's files. The limit covers every model's."""
        self.root = directory / f"{ROOT_PREFIX}{FORMAT_VERSION}"
        self._model = model
        self._limit = limit
        self._index_path = self.root / "index.sqlite"
        self._position = Position()
        # These are the files that `take_changes` has told of.
        self._known: set[str] = set()
        self._needs_scan = True

    def check(self) -> None:
        """Brings the index into line with the files, and the files within the limit."""
        self._needs_scan = True
        self.touch([])

    def touch(self, names: Iterable[str]) -> None:
        with self._changing() as index:
            index.touch(names)

    def write(self, header: Header, blocks: Bytes, used: Iterable[str]) -> bool:
        """Adds a file if there is room for it without evicting those in `used`."""
        name = block_file.name_of(self._model, header.run)
        encoded = block_file.encode_header(self._model, header)
        size = _space_for(len(encoded) + blocks.nbytes)
        with self._changing() as index:
            index.touch(used)
            if name in index and name not in self._known:
                # Another worker has just written the same blocks.
                return True
            self._remove(index, name)
            # The row comes first, so that the room that is made covers the index's growth too.
            index.add(name, header.run, size)
            is_written = False
            try:
                if self._evict_to_the_limit(index):
                    self._write_file(name, encoded, blocks)
                    is_written = True
            finally:
                if not is_written:
                    index.remove(name)
            return is_written

    def remove(self, name: str) -> bool:
        """Returns whether the file was listed. If not, another worker has evicted it."""
        with self._changing() as index:
            self._known.discard(name)
            return self._remove(index, name)

    def clear(self) -> None:
        """Removes this model's files."""
        self._needs_scan = True
        with self._changing() as index:
            for name in filter(self._is_ours, index.sizes()):
                self._remove(index, name)

    def take_changes(self) -> dict[str, Run | None]:
        """This model's files that any process has added, or removed (None), since the last call."""
        if not self._index_path.exists():
            self.check()
        with open_index(self._index_path, for_writing=False) as index:
            if index.is_blank:
                return {}
            names = index.changed_since(self._position)
            if names is None:
                names = self._known ^ set(filter(self._is_ours, index.sizes()))
            changes = {name: index.run_of(name) for name in filter(self._is_ours, names)}
            self._position = index.position
        self._known -= changes.keys()
        self._known |= {name for name, run in changes.items() if run}
        return changes

    @contextmanager
    def _changing(self) -> Iterator[DiskIndex]:
        for folder in (self.root, self.root / self._model):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with open_index(self._index_path, for_writing=True) as index:
            if index.is_blank:
                index.create_tables()
            if index.is_blank or self._needs_scan:
                self._scan(index)
                self._needs_scan = False
            yield index

    def _scan(self, index: DiskIndex) -> None:
        """A kill can leave a file that is not listed, and anyone may have deleted or cut one."""
        self._partial_path.unlink(missing_ok=True)
        listed = index.sizes()
        for path in self.root.glob("*/*.kv"):
            name = path.relative_to(self.root).as_posix()
            if not (block_file.NAME.fullmatch(name) and path.is_file()):
                continue
            size = _space_for(path.stat().st_size)
            if listed.pop(name, None) != size:
                self._list_again(index, name, size)
        for name in listed:
            index.remove(name)
        index.recount()
        index.touch([])
        self._evict_to_the_limit(index)

    def _list_again(self, index: DiskIndex, name: str, size: int) -> None:
        index.remove(name)
        try:
            index.add(name, block_file.read_header(self.root, name).run, size)
        except (BadFileError, OSError):
            self._remove(index, name)

    def _evict_to_the_limit(self, index: DiskIndex) -> bool:
        while index.size > self._limit:
            victim = index.next_victim()
            if victim is None or not self._remove(index, victim):
                return False
        return True

    def _remove(self, index: DiskIndex, name: str) -> bool:
        if block_file.NAME.fullmatch(name):
            (self.root / name).unlink(missing_ok=True)
        return index.remove(name)

    def _write_file(self, name: str, header: bytes, blocks: Bytes) -> None:
        try:
            with open(self._partial_path, "wb", opener=_open_privately) as file:
                file.write(header)
                file.write(blocks.data)
            self._partial_path.replace(self.root / name)
        except OSError:
            with suppress(OSError):
                self._partial_path.unlink()
            raise

    @property
    def _partial_path(self) -> Path:
        """One name serves all processes, since only the one that holds the index's lock writes."""
        return self.root / "partial"

    def _is_ours(self, name: str) -> bool:
        return str(name).startswith(f"{self._model}/")


def _space_for(size: int) -> int:
    return blocks_for(size, _PAGE_BYTES) * _PAGE_BYTES


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
