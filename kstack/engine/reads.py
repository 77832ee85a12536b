"""The files and environment variables that the user's code reads, and whether they have changed.

Each read has a name, such as "file:config.json" or "variable:POWER", and a digest of what was
found. A name may come from someone else's cache, so checking one only ever hashes a regular file,
lists folders, stats a path or looks up a variable.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from stat import S_ISDIR
from typing import TypeAlias

Reads: TypeAlias = Mapping[str, str]

#: Each worker has its own value of these, so they are never noted.
THREAD_VARIABLES = tuple(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR"))
WORKER_VARIABLES = frozenset({*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES"})
ABSENT = "absent"
#: The kinds of read that name a path, and how a message calls each. A "relative" read is of a
#: file that need not be there, and a "wal" read is of an SQLite database's write-ahead log.
_PATH_KINDS = {
    "file": "file",
    "relative": "file",
    "wal": "file",
    "exists": "existence of",
    "isdir": "existence of the folder",
    "folder": "folder",
    "glob": "list of files",
}
_WILDCARD = re.compile(r"[*?[]")
#: Reading the files in these can block, and they differ each time.
_KERNEL_FOLDERS = ("/proc", "/sys")
#: A file's timestamps are trusted once it is this old. Two quick edits may share them.
_SETTLED_SECONDS = 2


class ReadChecker:
    """Compares noted reads with the present. Each one is looked at once."""

    def __init__(self) -> None:
        self._holds: dict[tuple[str, str], bool] = {}

    def first_change(self, reads: Reads) -> str | None:
        """The name of a read that would now find something else."""
        for read in reads.items():
            if read not in self._holds:
                self._holds[read] = _holds(*read)
            if not self._holds[read]:
                return read[0]
        return None


def describe(name: str) -> str:
    """A read in words.

    >>> describe("variable:POWER")
    "the environment variable 'POWER'"
    """
    kind, _, subject = name.partition(":")
    if kind == "environment":
        return "the environment"
    noun = "environment variable" if kind == "variable" else _PATH_KINDS.get(kind, "file")
    return f"the {noun} {subject!r}"


def path_of(name: str) -> Path | None:
    """The file, folder or pattern that a read names, if it is of one."""
    kind, _, subject = name.partition(":")
    if kind not in _PATH_KINDS:
        return None
    return Path(re.sub(r"\$\{(\w+)\}", lambda match: os.getenv(match[1], match[0]), subject))


def is_kernel_file(path: Path) -> bool:
    return any(map(path.resolve().is_relative_to, _KERNEL_FOLDERS))


def path_digest(kind: str, path: Path) -> str:
    """What a read of this kind finds now."""
    if kind in ("folder", "glob"):
        return listing_digest(path, listing(kind, path))
    if kind == "exists":
        return _type_of(path)
    if kind == "isdir":
        return "folder" if _type_of(path) == "folder" else ABSENT
    if kind == "wal":
        # Merely connecting makes an empty log.
        digest = file_digest(Path(f"{path.resolve()}-wal"))
        return ABSENT if digest.startswith("0:") else digest
    return file_digest(path)


def file_digest(path: Path) -> str:
    """The size and hash of a regular file."""
    try:
        if not path.is_file():
            return ABSENT
        stat = path.stat()
        settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
        version = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        content = _hash_version(path.absolute(), version) if settled else _hash_file(path)
    except OSError:
        return ABSENT
    return f"{stat.st_size}:{content}"


def listing(kind: str, path: Path) -> set[Path]:
    """A "folder" with its contents, or the matches of a "glob"."""
    if kind == "glob":
        return _matches(path)
    return {path, *_children(path, "*")} if _type_of(path) == "folder" else set()


def listing_digest(listed: Path, entries: Iterable[Path]) -> str:
    """A hash of a listing, less the start that its paths share, which may hold a secret."""
    start = list(takewhile(lambda part: not _WILDCARD.search(part), listed.parts))
    names = sorted(entry.parts[len(start) :] for entry in entries)
    return hashlib.sha256(ascii(names).encode()).hexdigest()


@lru_cache(maxsize=256)
def variable_digest(name: str, value: str | None) -> str:
    """A password hash, since the value may be a secret and the cache may be shared."""
    if value is None:
        return ABSENT
    salt = b"kstack " + os.fsencode(name)
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), salt, 200_000).hex()


def environment_digest() -> str:
    """A digest of all the variables, for code that loops over them."""
    variables = sorted(item for item in os.environ.items() if item[0] not in WORKER_VARIABLES)
    return variable_digest("", ascii(variables))


def _holds(name: str, digest: str) -> bool:
    kind, _, subject = name.partition(":")
    try:
        if (path := path_of(name)) is not None:
            return _path_holds(kind, path, digest)
        if kind == "variable":
            return variable_digest(subject, os.getenv(subject)) == digest
    except (OSError, ValueError, RuntimeError):  # Not a path or a name on this system.
        return False
    return kind == "environment" and environment_digest() == digest


def _path_holds(kind: str, path: Path, digest: str) -> bool:
    # Windows would log in to any server that a path names.
    if path.drive.startswith("\\\\") or is_kernel_file(path):
        return False
    if kind not in ("file", "relative"):
        return path_digest(kind, path) == digest
    if not path.is_file():
        return kind == "relative" or digest == ABSENT
    return digest.startswith(f"{path.stat().st_size}:") and file_digest(path) == digest


def _type_of(path: Path) -> str:
    try:
        mode = path.stat().st_mode
    except OSError:
        return ABSENT
    return "folder" if S_ISDIR(mode) else "file"


def _matches(pattern: Path) -> set[Path]:
    """What `glob.glob` or `Path.glob` finds.

    Neither would do for a pattern from someone else's cache: they enter the kernel's folders,
    and go round a loop of links.
    """
    found = {Path(pattern.anchor)}
    for part in pattern.relative_to(pattern.anchor).parts:
        if part == "**":
            found = {path for folder in found for path in _tree(folder)}
            continue
        # A folder that is searched may have brackets in its own name.
        named = {folder / part for folder in found if _type_of(folder / part) != ABSENT}
        if _WILDCARD.search(part):
            named |= {child for folder in found for child in _children(folder, part)}
        found = named
    return found


def _tree(root: Path) -> set[Path]:
    """A folder and all that is below it. Links are followed, but no folder is listed twice."""
    found, listed, pending = {root}, set(), [root]
    while pending:
        path = pending.pop()
        if _type_of(path) == "folder" and path.resolve() not in listed:
            listed.add(path.resolve())
            children = _children(path, "*")
            found |= children
            pending += sorted(children)
    return found


def _children(folder: Path, pattern: str) -> set[Path]:
    """The entries whose names match. A bare * leaves out hidden ones, such as the cache."""
    try:
        if _type_of(folder) != "folder" or is_kernel_file(folder):
            return set()
        children = list(folder.iterdir())
    except OSError:
        return set()
    if pattern == "*":
        return {child for child in children if not child.name.startswith((".", "__pycache__"))}
    return {child for child in children if fnmatch(child.name, pattern)}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=4096)
def _hash_version(path: Path, version: tuple[int, ...]) -> str:
    return _hash_file(path)
