"""The SQLite index of a cache folder, which all the processes that share the folder use.

It has the files' sizes and order of use, and a log of changes for those processes to follow. The
files describe themselves, so a lost index is rebuilt and nothing in it needs to be synced to disk.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from splitserve.kvcache.blocks import split_hashes
from splitserve.kvcache.tiers.block_file import FORMAT_VERSION
from splitserve.kvcache.tiers.tier import Run

_LOCK_SECONDS = 5
# A process that falls further behind than this reads the whole index again.
_LOGGED_CHANGES = 1024
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SCHEMA = [
    """CREATE TABLE files (
        name TEXT PRIMARY KEY, size INTEGER, used INTEGER, cache_group TEXT, first INTEGER,
        hashes BLOB)""",
    "CREATE INDEX eviction_order ON files (used, first DESC)",
    "CREATE TABLE state (epoch TEXT, size INTEGER, clock INTEGER)",
    "CREATE TABLE changes (number INTEGER PRIMARY KEY, name TEXT)",
    f"""CREATE TRIGGER trim AFTER INSERT ON changes BEGIN
        DELETE FROM changes WHERE number <= new.number - {_LOGGED_CHANGES}; END""",
    """CREATE TRIGGER added AFTER INSERT ON files BEGIN
        UPDATE state SET size = size + new.size;
        INSERT INTO changes (name) VALUES (new.name); END""",
    """CREATE TRIGGER removed AFTER DELETE ON files BEGIN
        UPDATE state SET size = size - old.size;
        INSERT INTO changes (name) VALUES (old.name); END""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]


class Position(NamedTuple):
    """A place in the log of changes. A rebuilt index has a new epoch."""

    epoch: str = ""
    number: int = 0


class OtherFormatError(sqlite3.DatabaseError):
    """The index is of another release, and must be left as it is."""


class DiskIndex:
    """The index within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        version = self._value("PRAGMA user_version")
        if version not in (0, FORMAT_VERSION):
            raise OtherFormatError(
                f"its index has format {version}, and this release reads {FORMAT_VERSION}"
            )
        self.is_blank = not version

    def create_tables(self) -> None:
        for statement in _SCHEMA:
            self._execute(statement)
        self._execute("INSERT INTO state VALUES (?, 0, 0)", [secrets.token_hex(8)])

    @property
    def size(self) -> int:
        """The bytes that the files and the index itself take."""
        own_size = self._value("PRAGMA page_count") * self._value("PRAGMA page_size")
        return own_size + self._value("SELECT size FROM state")

    def sizes(self) -> dict[str, int]:
        return dict(self._execute("SELECT name, size FROM files"))

    def recount(self) -> None:
        self._execute("UPDATE state SET size = (SELECT coalesce(sum(size), 0) FROM files)")

    def __contains__(self, name: str) -> bool:
        return bool(self._value("SELECT count(*) FROM files WHERE name = ?", name))

    def touch(self, names: Iterable[str]) -> None:
        """Moves the clock on. These files, and those added from now on, are the latest used."""
        self._execute("UPDATE state SET clock = clock + 1")
        for name in names:
            self._execute(
                "UPDATE files SET used = (SELECT clock FROM state) WHERE name = ?", [name]
            )

    def add(self, name: str, run: Run, size: int) -> None:
        row = (name, size, run.group, run.first, b"".join(run.hashes))
        self._execute("INSERT INTO files SELECT ?, ?, clock, ?, ?, ? FROM state", row)

    def remove(self, name: str) -> bool:
        """Returns whether the file was listed."""
        return bool(self._execute("DELETE FROM files WHERE name = ?", [name]).rowcount)

    def next_victim(self) -> str | None:
        """The least recently used file, and of equals a tail. The latest used are never given."""
        query = """SELECT name FROM files WHERE used < (SELECT clock FROM state)
            ORDER BY used, first DESC LIMIT 1"""
        return next((name for (name,) in self._execute(query)), None)

    def run_of(self, name: str) -> Run | None:
        query = "SELECT cache_group, first, hashes FROM files WHERE name = ?"
        for group, first, hashes in self._execute(query, [name]):
            return Run(group, int(first), split_hashes(hashes))
        return None

    @property
    def position(self) -> Position:
        (epoch,) = self._execute("SELECT epoch FROM state").fetchone()
        return Position(epoch, self._value("SELECT coalesce(max(number), 0) FROM changes"))

    def changed_since(self, earlier: Position) -> set[str] | None:
        """The files that were added or removed, or None if the log does not go back that far."""
        now = self.position
        if earlier.epoch != now.epoch or not 0 <= now.number - earlier.number <= _LOGGED_CHANGES:
            return None
        rows = self._execute("SELECT name FROM changes WHERE number > ?", [earlier.number])
        return {name for (name,) in rows}

    def _value(self, query: str, *parameters: object) -> int:
        return int(self._execute(query, parameters).fetchone()[0])


@contextmanager
def open_index(path: Path, for_writing: bool) -> Iterator[DiskIndex]:
    """One transaction. It is committed even after an error, since removed files stay removed.

    Each has its own connection, because the folder may be deleted or rebuilt at any time. A damaged
    index is removed. SQLite's write-ahead log is not used, as it does not work across hosts.
    """
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    try:
        with closing(sqlite3.connect(path, _LOCK_SECONDS, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("BEGIN IMMEDIATE" if for_writing else "BEGIN")
            try:
                yield DiskIndex(connection)
            finally:
                connection.commit()
    except (sqlite3.Error, TypeError, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
        # The low byte of an extended code is the primary one.
        if isinstance(error, OtherFormatError) or code & 0xFF not in _DAMAGE_CODES:
            raise
        path.unlink(missing_ok=True)
        raise sqlite3.DatabaseError(f"its index was damaged and is rebuilt: {error}") from None
