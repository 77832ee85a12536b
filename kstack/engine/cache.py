"""The cache: one checksummed entry for each fit, and a record of each member's last run.

docs/cache.md describes the format.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np

from kstack.engine.store import BorrowedStore, Store, holds_a_store
from kstack.messages import KstackError, suggest
from kstack.problem.job import Fit
from kstack.problem.types import Kind

FORMAT = 1
_FIT, _MEMBER = "fit/", "member/"
_DTYPES = {name: np.dtype(name) for name in ("<f4", "<f8")}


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
    #: The members whose last run used it.
    users: frozenset[str]


class Cache:
    """A cache folder, and others that are only read, open for the length of a ``with`` block."""

    def __init__(self, folder: Path, *others: Path, create: bool = True) -> None:
        for one in others if create else (folder, *others):
            if not holds_a_store(one):
                raise KstackError(f"There is no kstack cache in {one}. Check cache= (--cache).")
        with ExitStack() as opened:
            self._store = opened.enter_context(closing(Store(folder)))
            borrowed = (opened.enter_context(closing(BorrowedStore(one))) for one in others)
            self._stores: list[Store | BorrowedStore] = [self._store, *borrowed]
            for store in self._stores:
                _check_format(store)
            if self._store.get("format") is None:
                self._store.set("format", b"%d" % FORMAT)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def load(self, key: str) -> Fit | None:
        """The fit under ``key``, or None. Raises `DamagedError` if no copy of it is whole."""
        damage = None
        for store in self._stores:
            if (value := store.get(_FIT + key)) is None:
                continue
            try:
                fit = _unpack(*_unseal(_FIT + key, value))
            except (DamagedError, KeyError, TypeError, ValueError, OverflowError) as error:
                damage = error
                continue
            if store is not self._store:
                # So that this folder alone is enough for the next run to carry on from.
                self._store.set(_FIT + key, value)
            return fit
        if damage:
            raise DamagedError from damage
        return None

    def save(self, key: str, fit: Fit, member: str) -> None:
        arrays = [np.ascontiguousarray(a, a.dtype.newbyteorder("<")) for a in (fit.valid, fit.test)]
        header = {
            "member": member,
            "kind": fit.kind,
            "threshold": fit.threshold,
            "details": fit.details,
            "seconds": fit.seconds,
            "arrays": [(array.dtype.str, array.shape) for array in arrays],
        }
        payload = b"".join(array.tobytes() for array in arrays)
        self._store.set(_FIT + key, _seal(_FIT + key, header, payload))

    def last_run(self, member: str) -> dict[str, Any] | None:
        """What a member of this name was at its last run. It only ever explains, or lists."""
        for store in self._stores:
            with suppress(DamagedError):
                return _unseal(_MEMBER + member, store.get(_MEMBER + member) or b"")[0]
        return None

    def record_run(self, member: str, record: dict[str, Any]) -> None:
        key = _MEMBER + member
        if self._store.get(key) != (value := _seal(key, record)):
            self._store.set(key, value)

    def entries(self) -> list[Entry]:
        """Every stored fit."""
        users: dict[str, set[str]] = {}
        for name in self._store.keys(_MEMBER):
            member = name.removeprefix(_MEMBER)
            keys = (self.last_run(member) or {}).get("keys")
            for key in keys if isinstance(keys, list) else ():
                users.setdefault(_FIT + str(key), set()).add(member)
        entries = []
        for key in self._store.keys(_FIT):
            value = self._store.get(key) or b""
            try:
                header, _ = _unseal(key, value)
                owner, seconds = str(header["member"]), float(header["seconds"])
            except (DamagedError, KeyError, TypeError, ValueError):
                owner, seconds = None, 0.0
            entries.append(Entry(key, owner, len(value), seconds, frozenset(users.get(key, ()))))
        return entries

    def prune(self, members: Collection[str], *, outdated: bool, dry_run: bool) -> Sequence[Entry]:
        """Remove the fits of some members, or of all, and return them.

        A fit that another member's last run used stays. Under ``outdated``, so does one that
        any member's last run used.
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
        doomed = [
            entry
            for entry in entries
            if (entry.member in named or entry.users & named)
            and not (entry.users if outdated else entry.users - named)
        ]
        if not dry_run:
            for entry in doomed:
                self._store.delete(entry.key)
            for name in () if outdated else members or known:
                self._store.delete(_MEMBER + name)
        return doomed


def load_json(text: bytes) -> Any:
    """JSON that may have come from anyone. Raises ValueError unless it is safe to use and print."""
    try:
        # Writing it again finds NaN, numbers too large for a float, and text that is not Unicode.
        json.dumps(json.loads(text, parse_int=float), allow_nan=False, ensure_ascii=False).encode()
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error


def _seal(key: str, header: dict[str, Any], payload: bytes = b"") -> bytes:
    body = json.dumps({"format": FORMAT, **header}).encode() + b"\n" + payload
    return _checksum(key, body) + body


def _check_format(store: Store | BorrowedStore) -> None:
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


def _unseal(key: str, value: bytes) -> tuple[dict[str, Any], bytes]:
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


def _unpack(header: dict[str, Any], payload: bytes) -> Fit:
    (dtype, shape), (test_dtype, test_shape) = header["arrays"]
    valid = np.frombuffer(payload, _DTYPES[dtype], prod(map(int, shape))).reshape(shape)
    test = np.frombuffer(payload, _DTYPES[test_dtype], offset=valid.nbytes).reshape(test_shape)
    if header["kind"] not in get_args(Kind) or not (
        np.isfinite(valid).all() and np.isfinite(test).all()
    ):
        raise DamagedError
    details, threshold, seconds = dict(header["details"]), header["threshold"], header["seconds"]
    numbers = [threshold, seconds, *(value for name, value in details.items() if name != "weights")]
    if not all(isinstance(one, int | float) for one in numbers + details.get("weights", [])):
        raise DamagedError
    return Fit(valid, test, header["kind"], float(threshold), details, float(seconds))
