"""Bytes on disk, by text key, in a diskcache folder that may have come from anyone.

diskcache's defaults evict, unpickle and trust the paths and settings in its database.
All of that is turned off here.
"""

import re
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import diskcache
from diskcache.core import DEFAULT_SETTINGS, MODE_BINARY, MODE_RAW

from kstack.messages import KstackError, notice

_DATABASE = "cache.db"
_SETTINGS = {**DEFAULT_SETTINGS, "eviction_policy": "none", "cull_limit": 0}
_COUNTERS = ("count", "size", "hits", "misses")
#: What a damaged database raises, the last three where diskcache meets rows that are not its own.
_DAMAGE = (sqlite3.DatabaseError, TypeError, ValueError, AttributeError)
#: SQLite's names for the faults that lie with the disk, and not with the database.
_DISK_FAULTS = re.compile("SQLITE_(FULL|IOERR|READONLY|CANTOPEN|PERM|BUSY|LOCKED|PROTOCOL)")


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """Never unpickles, and touches only its own files, all directly in the folder."""

    #: The file that was last begun.
    newest: str | None = None

    def get(self, key: Any, raw: bool) -> str | None:
        return key if raw and isinstance(key, str) else None

    def filename(self, key: Any = None, value: Any = None) -> tuple[str, str]:
        self.newest = f"{_mark(key)}{secrets.token_hex(8)}.val"
        return self.newest, str(Path(self._directory, self.newest))

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> bytes:
        """The stored bytes, or none of them, which then fail the reader's checksum."""
        if mode == MODE_RAW and isinstance(value, bytes):
            return value
        file = self._own(filename)
        return file.read_bytes() if mode == MODE_BINARY and file else b""

    def remove(self, file_path: Any) -> None:
        if file := self._own(file_path):
            file.unlink(missing_ok=True)

    def _own(self, name: Any) -> Path | None:
        if not isinstance(name, str) or not re.fullmatch(r"[0-9a-f]{32}\.val", name):
            return None
        file = Path(self._directory, name)
        return file if file.is_file() and not file.is_symlink() else None


class _KnownSettings(diskcache.Cache):  # type: ignore[misc]
    """diskcache turns each row of its settings table into an attribute or a PRAGMA."""

    def reset(self, key: str, *value: Any, **options: Any) -> Any:
        if key in _SETTINGS and value:
            return super().reset(key, _SETTINGS[key], **options)
        if key not in (*_SETTINGS, *_COUNTERS):
            raise sqlite3.DatabaseError(f"it has the unknown setting {key!r}")
        return super().reset(key, *value, **options)


class Store:
    """A mapping from text to bytes that survives the process, and that several may share.

    It never asks diskcache to retry, which it would do for ever on a full disk. SQLite itself
    waits a minute for another process.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _faults(folder):
            database = _database_files(folder)[0]
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / ".gitignore").write_text("*\n")
            elif any(folder.glob("*.val")) and not (database.exists() and database.stat().st_size):
                raise sqlite3.DatabaseError(f"its {_DATABASE} is missing or empty")
            self._cache = _KnownSettings(folder, disk=_BytesOnly, **_SETTINGS)

    def get(self, key: str) -> bytes | None:
        """The value, or None if there is no such key. A damaged value may be any bytes."""
        # In a transaction, or another process could replace the value's file before it is read.
        with _faults(self.folder), self._cache.transact():
            value: bytes | None = self._cache.get(key)
            return value

    def set(self, key: str, value: bytes) -> None:
        disk = self._cache.disk
        disk.newest = None
        try:
            with _faults(self.folder):
                self._cache.set(key, value)
        except KstackError:
            disk.remove(disk.newest)  # No row names it, so no prune would free its space.
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other processes from writing between a read and the write that depends on it."""
        with _faults(self.folder), self._cache.transact():
            yield

    def delete(self, key: str) -> None:
        with _faults(self.folder):
            self._cache.delete(key)

    def keys(self, prefix: str) -> list[str]:
        with _faults(self.folder):
            return [key for key in self._cache if key and key.startswith(prefix)]

    def close(self) -> None:
        self._cache.close()


class BorrowedStore:
    """A store that is never written to. It may be read-only, and what is damaged is a miss."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._disk, self._warned = folder, _BytesOnly(folder), False
        with _faults(folder), ExitStack() as opened:
            # SQLite cannot open a database without writing beside it, so it gets a copy.
            copy = opened.enter_context(TemporaryDirectory())
            for file in filter(Path.is_file, _database_files(folder)[:2]):
                shutil.copyfile(file, Path(copy, file.name))
            self._database = opened.enter_context(closing(sqlite3.connect(Path(copy, _DATABASE))))
            # Without this, SQLite reads nothing from a file that is shorter than it should be.
            self._database.execute("PRAGMA writable_schema = ON")
            self._files = {file.name[:16]: file.name for file in folder.glob("*.val")}
            self._opened = opened.pop_all()

    def get(self, key: str) -> bytes | None:
        """As `Store.get`. A value in a file of its own is found without the database too."""
        query = "SELECT mode, filename, value FROM Cache WHERE key = ? AND raw = 1"
        try:
            row = self._database.execute(query, (key,)).fetchone()
        except _DAMAGE:
            row = None
            if not self._warned:
                notice(f"The cache {self.folder} is damaged. Taking the fits that are still whole.")
            self._warned = True
        if row is None and (name := self._files.get(_mark(key))):
            row = MODE_BINARY, name, None
        with _faults(self.folder):
            return None if row is None else self._disk.fetch(*row, read=False)  # type: ignore[misc]

    def close(self) -> None:
        self._opened.close()


def holds_a_store(folder: Path) -> bool:
    """Whether a folder has a store, or what is left of one."""
    return (folder / _DATABASE).is_file() or any(folder.glob("*.val"))


def _mark(key: str) -> str:
    """How the name of a key's value file starts."""
    return sha256(key.encode()).hexdigest()[:16]


def _database_files(folder: Path) -> list[Path]:
    files = [folder / f"{_DATABASE}{ending}" for ending in ("", "-wal", "-shm", "-journal")]
    if any(file.is_symlink() for file in files):
        raise KstackError(
            f"The database of the cache {folder} is a link to somewhere else. Copy it in, or "
            "point cache= (--cache) to another folder."
        )
    return files


@contextmanager
def _faults(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, diskcache.Timeout, *_DAMAGE) as error:
        cause: BaseException = error
        # diskcache hides the first fault behind its Timeout, or behind a rollback that fails too.
        if isinstance(error.__context__, sqlite3.Error):
            cause = error.__context__
        if isinstance(cause, OSError) or _DISK_FAULTS.match(getattr(cause, "sqlite_errorname", "")):
            raise KstackError(
                f"Cannot use the cache {folder}: {cause}. Free some space, or point cache= "
                "(--cache) to a folder that you can write to. Finished folds are kept."
            ) from error
        raise KstackError(
            f"The cache {folder} is damaged: {cause}. Move it aside, say to 'old', and run once "
            f"with cache=[{str(folder)!r}, 'old'] (--cache given twice) to keep the fits that are "
            "still whole."
        ) from error
