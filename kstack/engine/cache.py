"""The cache: one checksummed entry for each fit, and a record of each member's last run.

docs/cache.md describes the format. A folder may have come from anyone, so diskcache's defaults are
turned off here: they evict, unpickle, and trust the paths and settings in its database.
"""

import json
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeAlias, TypeGuard, get_args

import diskcache
import numpy as np
from diskcache.core import DEFAULT_SETTINGS, MODE_BINARY, MODE_RAW

from kstack._typing import FilePath, Kind
from kstack.exceptions import KstackError
from kstack.members.base import FoldResult
from kstack.messages import notice, suggest

#: The JSON in an entry, which may have come from anyone.
Record: TypeAlias = dict[str, Any]

FORMAT = 1
_FIT, _MEMBER, _USED, _REFRESHES = "fit/", "member/", "used/", "refreshes"
_DTYPES = {name: np.dtype(name) for name in ("<f4", "<f8")}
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

    def get(self, key: object, raw: bool) -> str | None:
        return key if raw and isinstance(key, str) else None

    def filename(self, key: str = "", value: object = None) -> tuple[str, str]:
        self.newest = f"{_file_prefix(key)}{secrets.token_hex(8)}.val"
        return self.newest, str(Path(self._directory, self.newest))

    def fetch(self, mode: int, filename: object, value: object, read: bool) -> bytes:
        """The stored bytes, or none of them, which then fail the reader's checksum."""
        if mode == MODE_RAW and isinstance(value, bytes):
            return value
        file = self._value_file(filename)
        return file.read_bytes() if mode == MODE_BINARY and file else b""

    def remove(self, file_path: object) -> None:
        if file := self._value_file(file_path):
            file.unlink(missing_ok=True)

    def _value_file(self, name: object) -> Path | None:
        if not isinstance(name, str) or not re.fullmatch(r"[0-9a-f]{32}\.val", name):
            return None
        file = Path(self._directory, name)
        return file if file.is_file() and not file.is_symlink() else None


class _KnownSettings(diskcache.Cache):  # type: ignore[misc]
    """diskcache turns each row of its settings table into an attribute or a PRAGMA."""

    def reset(self, key: str, *value: object, **options: object) -> object:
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
        with _explaining_errors(folder):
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
        with _explaining_errors(self.folder), self._cache.transact():
            value: bytes | None = self._cache.get(key)
            return value

    def set(self, key: str, value: bytes) -> None:
        disk = self._cache.disk
        disk.newest = None
        try:
            with _explaining_errors(self.folder):
                self._cache.set(key, value)
        except KstackError:
            disk.remove(disk.newest)  # No row names it, so no prune would free its space.
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other processes from writing between a read and the write that depends on it."""
        with _explaining_errors(self.folder), self._cache.transact():
            yield

    def delete(self, key: str) -> None:
        with _explaining_errors(self.folder):
            self._cache.delete(key)

    def keys(self, prefix: str) -> list[str]:
        with _explaining_errors(self.folder):
            return [key for key in self._cache if key and key.startswith(prefix)]

    def close(self) -> None:
        self._cache.close()


class ReadOnlyStore:
    """A store that is never written to. It may be read-only, and what is damaged is a miss."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._disk, self._warned = folder, _BytesOnly(folder), False
        with _explaining_errors(folder), ExitStack() as opened:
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
        if row is None and (name := self._files.get(_file_prefix(key))):
            row = MODE_BINARY, name, None
        with _explaining_errors(self.folder):
            return None if row is None else self._disk.fetch(*row, read=False)  # type: ignore[misc]

    def close(self) -> None:
        self._opened.close()


def holds_a_store(folder: Path) -> bool:
    """Whether a folder has a store, or what is left of one."""
    return (folder / _DATABASE).is_file() or any(folder.glob("*.val"))


def _file_prefix(key: str) -> str:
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
def _explaining_errors(folder: Path) -> Iterator[None]:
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


class DamagedError(Exception):
    """An entry is not what was written."""


@dataclass(frozen=True)
class Entry:
    """One stored fit, as `kstack cache` shows it."""

    key: str
    #: The member that it was fitted for; None if the entry is damaged.
    member: str | None
    size: int
    seconds: float
    #: The members whose last run or search on some table used it.
    users: frozenset[str]


class Cache:
    """A cache folder, and others that are only read, open for the length of a ``with`` block."""

    def __init__(self, folder: Path, *others: Path, create: bool = True) -> None:
        for one in others if create else (folder, *others):
            if not holds_a_store(one):
                raise KstackError(f"There is no kstack cache in {one}. Check cache= (--cache).")
        with ExitStack() as opened:
            self._store = opened.enter_context(closing(Store(folder)))
            read_only = (opened.enter_context(closing(ReadOnlyStore(one))) for one in others)
            self._stores: list[Store | ReadOnlyStore] = [self._store, *read_only]
            for store in self._stores:
                _check_format(store)
            if self._store.get("format") is None:
                self._store.set("format", b"%d" % FORMAT)
            #: For each store, the id of each member's last refresh.
            self._refreshes = [_read_refreshes(store) for store in self._stores]
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def refresh(self, members: Collection[str]) -> None:
        """Outdate all that any of the folders holds of these members."""
        with self._store.transaction():
            ids = _read_refreshes(self._store) | dict.fromkeys(members, secrets.token_hex(8))
            self._store.set(_REFRESHES, _encode(_REFRESHES, {"ids": ids}))
        self._refreshes[0] = ids
        vars(self).pop("refresh_ids", None)

    @cached_property
    def refresh_ids(self) -> list[str]:
        """The refreshes so far. What is stored from now on lists them, to show that it is newer.

        Times would not do, since a cache may come from a machine with another clock.
        """
        return sorted({one for ids in self._refreshes for one in ids.values()})

    def was_refreshed(self, member: str) -> bool:
        return any(member in ids for ids in self._refreshes)

    def predates_refresh(self, members: Iterable[object], seen: object, *, read_only: bool) -> bool:
        """Whether something that lists the refreshes ``seen`` is older than a member's last one.

        A refresh in a folder that is only read does not outdate what the first folder holds.
        """
        refreshes = self._refreshes if read_only else self._refreshes[:1]
        last = [ids[name] for name in map(str, members) for ids in refreshes if name in ids]
        return not all(isinstance(seen, list) and one in seen for one in last)

    def load(
        self,
        key: str,
        member: str = "",
        is_current: Callable[[FoldResult], bool] = lambda fit: True,
    ) -> FoldResult | None:
        """The fit under ``key``, or None. Raises `DamagedError` if no copy of it is whole.

        A copy is passed over if ``member``, or the member that it was fitted for, has been
        refreshed since, or if it fails ``is_current``.
        """
        damage = None
        for store in self._stores:
            if (value := store.get(_FIT + key)) is None:
                continue
            try:
                header, payload = _decode(_FIT + key, value)
                fit = _unpack(header, payload)
            except (DamagedError, KeyError, TypeError, ValueError, OverflowError) as error:
                damage = error
                continue
            members, read_only = (member, header.get("member")), store is not self._store
            refreshed = self.predates_refresh(members, header.get("refreshes"), read_only=read_only)
            if refreshed or not is_current(fit):
                continue
            if read_only:
                # So that this folder alone is enough for the next run to carry on from.
                self._store.set(_FIT + key, value)
            return fit
        if damage:
            raise DamagedError from damage
        return None

    def save(self, key: str, fit: FoldResult, member: str) -> None:
        arrays = [np.ascontiguousarray(a, a.dtype.newbyteorder("<")) for a in (fit.valid, fit.test)]
        header: Record = {
            "member": member,
            "kind": fit.kind,
            "threshold": fit.threshold,
            "details": fit.info,
            "seconds": fit.seconds,
            "arrays": [(array.dtype.str, array.shape) for array in arrays],
        }
        if fit.reads is not None:
            header["reads"] = fit.reads
        if self.refresh_ids:
            header["refreshes"] = self.refresh_ids
        payload = b"".join(array.tobytes() for array in arrays)
        self._store.set(_FIT + key, _encode(_FIT + key, header, payload))

    def last_run(self, member: str) -> Record | None:
        """What a member of this name was at its last run. It only ever explains, or lists."""
        for store in self._stores:
            if record := _read_record(store, _MEMBER + member):
                return record
        return None

    def record_run(self, member: str, record: Record) -> None:
        self._write_record(_MEMBER + member, record)

    def record_use(self, member: str, context: str, keys: Sequence[str]) -> None:
        """Note the fits that a member uses, in place of those that it last used in ``context``."""
        self._write_record(f"{_USED}{context[:16]}/{member}", {"keys": keys})

    def _write_record(self, key: str, record: Record) -> None:
        if self._store.get(key) != (value := _encode(key, record)):
            self._store.set(key, value)

    def _records(self) -> dict[str, str]:
        """The key of each record of a run or a use, and its member."""
        runs = {key: key.removeprefix(_MEMBER) for key in self._store.keys(_MEMBER)}
        return runs | {key: key.split("/", 2)[-1] for key in self._store.keys(_USED)}

    def entries(self) -> list[Entry]:
        """Every stored fit."""
        users: dict[str, set[str]] = {}
        for record, member in self._records().items():
            keys = (_read_record(self._store, record) or {}).get("keys")
            for key in keys if isinstance(keys, list) else ():
                users.setdefault(_FIT + str(key), set()).add(member)
        entries = []
        for key in self._store.keys(_FIT):
            value = self._store.get(key) or b""
            try:
                header, _ = _decode(key, value)
                owner, seconds = str(header["member"]), float(header["seconds"])
            except (DamagedError, KeyError, TypeError, ValueError):
                header, owner, seconds = {}, None, 0.0
            current = frozenset(
                user
                for user in users.get(key, ())
                if not self.predates_refresh(
                    (user, owner), header.get("refreshes"), read_only=False
                )
            )
            entries.append(Entry(key, owner, len(value), seconds, current))
        return entries

    def prune(self, members: Collection[str], *, outdated: bool, dry_run: bool) -> Sequence[Entry]:
        """Remove the fits of some members, or of all, and return them.

        A fit that another member uses stays. Under ``outdated``, so does one that any member uses.
        """
        entries = self.entries()
        known = {entry.member for entry in entries if entry.member}.union(
            *(e.users for e in entries)
        )
        for name in members:
            if name not in known:
                raise KstackError(
                    f"The cache has no member {name!r}. {suggest(name, sorted(known))}"
                )
        named: set[str | None] = {*members} or {*known, None}
        removed = [
            entry
            for entry in entries
            if (entry.member in named or entry.users & named)
            and not (entry.users if outdated else entry.users - named)
        ]
        if not dry_run:
            for entry in removed:
                self._store.delete(entry.key)
            for record, member in self._records().items():
                if member in named and not outdated:
                    self._store.delete(record)
        return removed


def load_json(text: bytes) -> Any:
    """JSON that may have come from anyone. Raises ValueError unless it is safe to use and print."""
    try:
        # Writing it again finds NaN, numbers too large for a float, and text that is not Unicode.
        json.dumps(json.loads(text, parse_int=float), allow_nan=False, ensure_ascii=False).encode()
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error


def maps_text_to_text(value: object) -> TypeGuard[dict[str, str]]:
    """Whether some loaded JSON is an object that holds only text."""
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def _encode(key: str, header: Record, payload: bytes = b"") -> bytes:
    body = json.dumps({"format": FORMAT, **header}).encode() + b"\n" + payload
    return _checksum(key, body) + body


def _read_record(store: Store | ReadOnlyStore, key: str) -> Record | None:
    try:
        return _decode(key, store.get(key) or b"")[0]
    except DamagedError:
        return None


def _read_refreshes(store: Store | ReadOnlyStore) -> dict[str, str]:
    ids = (_read_record(store, _REFRESHES) or {}).get("ids", {})
    return ids if maps_text_to_text(ids) else {}


def _check_format(store: Store | ReadOnlyStore) -> None:
    # Anything but a number is damage, and does no harm: each entry states its own format too.
    version = (store.get("format") or b"")[:20]
    if version.isdigit() and int(version) != FORMAT:
        raise KstackError(
            f"The cache {store.folder} has format {version.decode()!r}, and this kstack reads "
            f"format {FORMAT}. Upgrade kstack, or use another folder."
        )


def _checksum(key: str, body: bytes) -> bytes:
    # The key is part of it, so that one entry cannot pass for another.
    checksum = sha256(key.encode())
    checksum.update(body)
    return checksum.digest()


def _decode(key: str, value: bytes) -> tuple[Record, bytes]:
    checksum, body = value[:32], value[32:]
    if checksum != _checksum(key, body):
        raise DamagedError
    text, _, payload = body.partition(b"\n")
    try:
        header = load_json(text)
    except ValueError as error:
        raise DamagedError from error
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise DamagedError
    return header, payload


def _unpack(header: Record, payload: bytes) -> FoldResult:
    (dtype, shape), (test_dtype, test_shape) = header["arrays"]
    valid = np.frombuffer(payload, _DTYPES[dtype], prod(map(int, shape))).reshape(shape)
    test = np.frombuffer(payload, _DTYPES[test_dtype], offset=valid.nbytes).reshape(test_shape)
    if header["kind"] not in get_args(Kind) or not (
        np.isfinite(valid).all() and np.isfinite(test).all()
    ):
        raise DamagedError
    info, threshold, seconds = dict(header["details"]), header["threshold"], header["seconds"]
    numbers = [threshold, seconds, *(value for name, value in info.items() if name != "weights")]
    if not all(isinstance(one, int | float) for one in numbers + info.get("weights", [])):
        raise DamagedError
    fit = FoldResult(valid, test, header["kind"], float(threshold), info, float(seconds))
    if "reads" not in header:
        return fit
    if not maps_text_to_text(header["reads"]):
        raise DamagedError
    return replace(fit, reads=header["reads"])


def cache_folders(cache: FilePath | Sequence[FilePath] | None) -> list[Path]:
    """The folders in what was passed as ``cache=``, with ~ and $VARIABLE expanded."""
    if cache is None:
        return []
    folders = [cache] if isinstance(cache, str | os.PathLike) else cache
    return [_expanded(Path(folder)).expanduser().absolute() for folder in folders]


def _expanded(folder: Path) -> Path:
    names = re.findall(r"\$\{?([A-Za-z_]\w*)", str(folder))
    if holds_a_store(folder.expanduser()):  # It really has this name.
        return folder
    if unset := [name for name in names if not os.getenv(name)]:
        raise KstackError(
            f"The cache's path {folder} names the environment variable {unset[0]}, which is not "
            "set. Set it, or give cache= (--cache) the folder's own path."
        )
    return Path(os.path.expandvars(folder))
