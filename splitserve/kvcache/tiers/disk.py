"""The disk tier: blocks in a folder, which outlives the worker and which workers may share.

Whatever goes wrong with the folder costs misses and one line in the log, and is tried again.
"""

import asyncio
import json
import logging
import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import numpy as np

from splitserve.kvcache.places import DISK
from splitserve.kvcache.spec import CacheSpec
from splitserve.kvcache.tiers.block_file import BadFileError, Header, read_blocks
from splitserve.kvcache.tiers.disk_folder import ROOT_PREFIX, DiskFolder
from splitserve.kvcache.tiers.file_map import FileMap
from splitserve.kvcache.tiers.tier import (
    RUN_BYTES,
    Bytes,
    ChangeListener,
    CopyOut,
    Run,
    Stored,
    TierError,
)

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Other workers' files are noticed within this time.
_SYNC_SECONDS = 0.25
_READ_THREADS = 4
# Files are evicted whole, so none takes more than this share of the limit.
_LARGEST_FILE_SHARE = 1 / 16
_LONGEST_PREFIX_SHARE = 3 / 4
# These fields of a signature have no bearing on a block's bytes.
_FIELDS_OF_THE_LINK = ("protocol", "tokenizer", "transport")


def model_folder(fingerprint: str, signature: Mapping[str, str]) -> str:
    """A name that workers share only if they can use each other's blocks."""
    fields = {name: value for name, value in signature.items() if name not in _FIELDS_OF_THE_LINK}
    digest = blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=4).hexdigest()
    return f"{fingerprint}-{signature['kv_cache_dtype']}-{signature['block_size']}-{digest}"


class DiskTier:
    name = DISK

    def __init__(
        self, spec: CacheSpec, directory: Path, model: str, limit: int, read_seconds: float
    ) -> None:
        """A read that takes longer than `read_seconds` is a miss."""
        self.on_changes: ChangeListener = lambda changes: None
        self._block_bytes = {name: group.block_bytes for name, group in spec.groups.items()}
        self._directory = directory
        self._limit = limit
        self._read_seconds = read_seconds
        self._folder = DiskFolder(directory, model, limit)
        self._files = FileMap()
        # The index has yet to hear that these files were used.
        self._used: set[str] = set()
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._readers = ThreadPoolExecutor(_READ_THREADS, "disk-read")
        self._logged: set[str] = set()

    async def open(self) -> None:
        """Learns what the folder has."""
        await self._attempt(self._folder.check)
        await self._sync()
        roots = await self._attempt(lambda: list(self._directory.glob(f"{ROOT_PREFIX}*")))
        for root in set(roots or ()) - {self._folder.root}:
            message = f"leaves {root.name} alone, which has another release's format"
            self._log_once("format", message)

    def holds(self, group: str, block_hash: bytes) -> bool:
        return self._files.holds(group, block_hash)

    def reported_hashes(self) -> list[bytes]:
        return list(self._files.landmarks)

    def longest_prefix(self, group: str) -> int:
        return int(self._limit * _LONGEST_PREFIX_SHARE) // self._block_bytes[group]

    def longest_run(self, group: str) -> int:
        file_bytes = min(RUN_BYTES, int(self._limit * _LARGEST_FILE_SHARE))
        return max(1, file_bytes // self._block_bytes[group])

    def touch(self, run: Run) -> None:
        self._used.update(name for name, _ in self._files.parts_of(run))

    async def write(self, run: Run, copy_out: CopyOut) -> int:
        block_bytes = self._block_bytes[run.group]
        rows: Bytes = np.empty((len(run.hashes), block_bytes), np.uint8)
        checksums = await copy_out(list(rows))
        count = len(checksums)
        if not count:
            return 0
        header = Header(run.head(count), block_bytes, checksums)
        write = partial(self._folder.write, header, rows[:count], self._take_used())
        is_written = await self._attempt(write)
        await self._follow_index()
        return count if is_written else 0

    @asynccontextmanager
    async def reading(self, run: Run) -> AsyncIterator[Stored]:
        rows: list[Bytes] = []
        checksums: list[int] = []
        for stored in await asyncio.gather(*map(self._read, self._files.parts_of(run))):
            if stored is None:
                break
            rows += stored.rows
            checksums += stored.checksums
        yield Stored(rows, checksums)

    def reject(self, run: Run) -> None:
        for name, _ in self._files.parts_of(run.head(1)):
            self._drop(name, "has a block whose checksum does not match")

    async def clear(self) -> None:
        try:
            await asyncio.wrap_future(self._writer.submit(self._folder.clear))
        except (OSError, sqlite3.Error) as error:
            raise TierError(f"{self._directory} cannot be emptied: {error}") from None
        finally:
            await self._follow_index()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_SYNC_SECONDS)
                await self._sync()
        finally:
            self._writer.shutdown(wait=False)
            self._readers.shutdown(wait=False)

    async def _read(self, part: tuple[str, Run]) -> Stored | None:
        name, run = part
        block_bytes = self._block_bytes[run.group]
        read = self._readers.submit(read_blocks, self._folder.root, name, run, block_bytes)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(read), self._read_seconds)
        except TimeoutError:
            self._log_once(
                "slow", f"took over {self._read_seconds:g} s for a read, which is a miss"
            )
        except BadFileError as error:
            self._drop(name, str(error))
        except OSError as error:
            self._drop(name, f"cannot be read ({error.strerror})")
        return None

    def _drop(self, name: str, reason: str) -> None:
        self.on_changes(self._files.update({name: None}))
        removal = self._writer.submit(self._folder.remove, name)

        def log_unless_evicted(done: asyncio.Future[bool]) -> None:
            if done.exception() or done.result():
                self._log_once("file", f"drops the file {name}, which {reason}")

        asyncio.wrap_future(removal).add_done_callback(log_unless_evicted)

    async def _sync(self) -> None:
        if self._used:
            await self._attempt(partial(self._folder.touch, self._take_used()))
        await self._follow_index()

    async def _follow_index(self) -> None:
        if files := await self._attempt(self._folder.take_changes):
            self.on_changes(self._files.update(files))

    def _take_used(self) -> set[str]:
        used = self._used
        self._used = set()
        return used

    async def _attempt(self, work: Callable[[], Result]) -> Result | None:
        try:
            return await asyncio.wrap_future(self._writer.submit(work))
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", None) or error
            self._log_once("folder", f"is in trouble ({reason}), and drops what it cannot write")
            return None

    def _log_once(self, kind: str, trouble: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            log.warning("The disk cache in %s %s.", self._directory, trouble)
