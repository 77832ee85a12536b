"""The cache: one checksummed entry for each fit, and a record of each member's last run.

docs/cache.md describes the format.
"""

import json
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any, Self, TypeGuard, get_args

import numpy as np

from kstack.engine.reads import TracedFit
from kstack.engine.store import BorrowedStore, Store, holds_a_store
from kstack.messages import KstackError, suggest
from kstack.problem.job import Fit
from kstack.problem.types import Kind

FORMAT = 1
_FIT, _MEMBER, _USED, _REFRESHES = "fit/", "member/", "used/", "refreshes"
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
            borrowed = (opened.enter_context(closing(BorrowedStore(one))) for one in others)
            self._stores: list[Store | BorrowedStore] = [self._store, *borrowed]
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
            self._store.set(_REFRESHES, _seal(_REFRESHES, {"ids": ids}))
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

    def predates_refresh(self, members: Iterable[Any], seen: Any, *, borrowed: bool) -> bool:
        """Whether something that lists the refreshes ``seen`` is older than a member's last one.

        A refresh in a folder that is only read does not outdate what the first folder holds.
        """
        refreshes = self._refreshes if borrowed else self._refreshes[:1]
        last = [ids[name] for name in map(str, members) for ids in refreshes if name in ids]
        return not all(isinstance(seen, list) and one in seen for one in last)

    def load(
        self, key: str, member: str = "", is_current: Callable[[Fit], bool] = lambda fit: True
    ) -> Fit | None:
        """The fit under ``key``, or None. Raises `DamagedError` if no copy of it is whole.

        A copy is passed over if ``member``, or the member that it was fitted for, has been
        refreshed since, or if it fails ``is_current``.
        """
        damage = None
        for store in self._stores:
            if (value := store.get(_FIT + key)) is None:
                continue
            try:
                header, payload = _unseal(_FIT + key, value)
                fit = _unpack(header, payload)
            except (DamagedError, KeyError, TypeError, ValueError, OverflowError) as error:
                damage = error
                continue
            members, borrowed = (member, header.get("member")), store is not self._store
            refreshed = self.predates_refresh(members, header.get("refreshes"), borrowed=borrowed)
            if refreshed or not is_current(fit):
                continue
            if borrowed:
                # So that this folder alone is enough for the next run to carry on from.
                self._store.set(_FIT + key, value)
            return fit
        if damage:
            raise DamagedError from damage
        return None

    def save(self, key: str, fit: Fit, member: str) -> None:
        arrays = [np.ascontiguousarray(a, a.dtype.newbyteorder("<")) for a in (fit.valid, fit.test)]
        header: dict[str, Any] = {
            "member": member,
            "kind": fit.kind,
            "threshold": fit.threshold,
            "details": fit.details,
            "seconds": fit.seconds,
            "arrays": [(array.dtype.str, array.shape) for array in arrays],
        }
        if isinstance(fit, TracedFit):
            header["reads"] = fit.reads
        if self.refresh_ids:
            header["refreshes"] = self.refresh_ids
        payload = b"".join(array.tobytes() for array in arrays)
        self._store.set(_FIT + key, _seal(_FIT + key, header, payload))

    def last_run(self, member: str) -> dict[str, Any] | None:
        """What a member of this name was at its last run. It only ever explains, or lists."""
        for store in self._stores:
            if record := _read_record(store, _MEMBER + member):
                return record
        return None

    def record_run(self, member: str, record: dict[str, Any]) -> None:
        self._write_record(_MEMBER + member, record)

    def record_use(self, member: str, context: str, keys: Sequence[str]) -> None:
        """Note the fits that a member uses, in place of those that it last used in ``context``."""
        self._write_record(f"{_USED}{context[:16]}/{member}", {"keys": keys})

    def _write_record(self, key: str, record: dict[str, Any]) -> None:
        if self._store.get(key) != (value := _seal(key, record)):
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
                header, _ = _unseal(key, value)
                owner, seconds = str(header["member"]), float(header["seconds"])
            except (DamagedError, KeyError, TypeError, ValueError):
                header, owner, seconds = {}, None, 0.0
            current = frozenset(
                user
                for user in users.get(key, ())
                if not self.predates_refresh((user, owner), header.get("refreshes"), borrowed=False)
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
        doomed = [
            entry
            for entry in entries
            if (entry.member in named or entry.users & named)
            and not (entry.users if outdated else entry.users - named)
        ]
        if not dry_run:
            for entry in doomed:
                self._store.delete(entry.key)
            for record, member in self._records().items():
                if member in named and not outdated:
                    self._store.delete(record)
        return doomed


def load_json(text: bytes) -> Any:
    """JSON that may have come from anyone. Raises ValueError unless it is safe to use and print."""
    try:
        # Writing it again finds NaN, numbers too large for a float, and text that is not Unicode.
        json.dumps(json.loads(text, parse_int=float), allow_nan=False, ensure_ascii=False).encode()
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error


def maps_text_to_text(value: Any) -> TypeGuard[dict[str, str]]:
    """Whether some loaded JSON is an object that holds only text."""
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def _seal(key: str, header: dict[str, Any], payload: bytes = b"") -> bytes:
    body = json.dumps({"format": FORMAT, **header}).encode() + b"\n" + payload
    return _checksum(key, body) + body


def _read_record(store: Store | BorrowedStore, key: str) -> dict[str, Any] | None:
    try:
        return _unseal(key, store.get(key) or b"")[0]
    except DamagedError:
        return None


def _read_refreshes(store: Store | BorrowedStore) -> dict[str, str]:
    ids = (_read_record(store, _REFRESHES) or {}).get("ids", {})
    return ids if maps_text_to_text(ids) else {}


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
    fit = Fit(valid, test, header["kind"], float(threshold), details, float(seconds))
    if "reads" not in header:
        return fit
    if not maps_text_to_text(header["reads"]):
        raise DamagedError
    return TracedFit(**vars(fit), reads=header["reads"])
