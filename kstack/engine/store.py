"""Bytes on disk, by text key, in a diskcache folder that may have come from anyone.

diskcache's defaults evict, unpickle and trust the paths and settings in its database.
All of that is turned off here.
"""

import re
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import diskcache
from diskcache.core import DEFAULT_SETTINGS, MODE_BINARY, MODE_RAW

from kstack.messages import KstackError

DATABASE = "cache.db"
_SETTINGS = {**DEFAULT_SETTINGS, "eviction_policy": "none", "cull_limit": 0}
_COUNTERS = ("count", "size", "hits", "misses")


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """Never unpickles, and touches only its own files, all directly in the folder."""

    _borrowed = False

    def get(self, key: Any, raw: bool) -> str | None:
        return key if raw and isinstance(key, str) else None

    def filename(self, key: Any = None, value: Any = None) -> tuple[str, str]:
        name = f"{secrets.token_hex(16)}.val"
        return name, str(Path(self._directory, name))

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> bytes:
        """The stored bytes, or none of them, which then fail the reader's checksum."""
        if mode == MODE_RAW and isinstance(value, bytes):
            return value
        file = self._own(filename)
        return file.read_bytes() if mode == MODE_BINARY and file else b""

    def borrow(self, folder: Path) -> None:
        """From now on, read the files of another folder, and remove none."""
        self._directory, self._borrowed = folder, True

    def remove(self, file_path: Any) -> None:
        if not self._borrowed and (file := self._own(file_path)):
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
    """A mapping from text to bytes that survives the process, and that several may share."""

    def __init__(self, folder: Path, *, borrowed: bool = False) -> None:
        """A ``borrowed`` folder is never written to, and may be read-only."""
        self.folder = folder
        # SQLite cannot open a database without writing beside it, so a borrowed one is copied.
        self._copy = TemporaryDirectory() if borrowed else None
        with self._faults():
            files = [folder / f"{DATABASE}{ending}" for ending in ("", "-wal", "-shm", "-journal")]
            if any(file.is_symlink() for file in files):
                raise sqlite3.DatabaseError("its database is a link to somewhere else")
            if self._copy:
                for file in filter(Path.is_file, files[:2]):
                    shutil.copyfile(file, Path(self._copy.name, file.name))
            elif not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / ".gitignore").write_text("*\n")
            try:
                home = self._copy.name if self._copy else folder
                self._cache = _KnownSettings(home, disk=_BytesOnly, **_SETTINGS)
            except (TypeError, AttributeError) as error:
                raise sqlite3.DatabaseError("its settings are not diskcache's") from error
        if borrowed:
            self._cache.disk.borrow(folder)

    def get(self, key: str) -> bytes | None:
        """The value, or None if there is no such key. A damaged value may be any bytes."""
        with self._faults():
            value: bytes | None = self._cache.get(key, retry=True)
            return value

    def set(self, key: str, value: bytes) -> None:
        with self._faults():
            self._cache.set(key, value, retry=True)

    def delete(self, key: str) -> None:
        with self._faults():
            self._cache.delete(key, retry=True)

    def keys(self, prefix: str) -> list[str]:
        with self._faults():
            return [key for key in self._cache if key and key.startswith(prefix)]

    def close(self) -> None:
        self._cache.close()
        if self._copy:
            self._copy.cleanup()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise KstackError(
                f"Cannot use the cache {self.folder}: {error}. Free some space, or point cache= "
                "(--cache) to a folder that you can write to. Finished folds are kept."
            ) from error
        except sqlite3.DatabaseError as error:
            raise KstackError(
                f"The cache {self.folder} is damaged: {error}. Move it aside, or point cache= "
                "(--cache) to another folder."
            ) from error
