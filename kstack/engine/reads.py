"""The files and environment variables that the user's code reads, and whether they have changed.

Each read has a name, such as "file:config.json" or "variable:POWER", and a digest of what was
found. A name may come from someone else's cache, so checking one only ever hashes a regular file,
lists a folder or looks up a variable.
"""

import hashlib
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from kstack.problem.job import Fit

Reads: TypeAlias = Mapping[str, str]

#: Each worker has its own value of these, so they are never noted.
THREAD_VARIABLES = tuple(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR"))
WORKER_VARIABLES = frozenset({*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES"})
_ABSENT = "absent"
#: Reading the files in these can block, and they differ each time.
_KERNEL_FOLDERS = ("/proc", "/sys")
#: A file's timestamps are trusted once it is this old. Two quick edits may share them.
_SETTLED_SECONDS = 2


@dataclass(frozen=True, eq=False)
class TracedFit(Fit):
    """A fit of the user's own code, with what that code read."""

    reads: Reads = field(default_factory=dict)
    #: The absolute paths that it wrote to. These are not stored.
    written: frozenset[str] = frozenset()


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
    noun = {"variable": "environment variable", "folder": "folder"}.get(kind, "file")
    return f"the {noun} {subject!r}"


def path_of(name: str) -> Path | None:
    """The file or folder that a read names, if it is of one."""
    kind, _, subject = name.partition(":")
    if kind not in ("file", "folder", "relative"):
        return None
    return Path(re.sub(r"\$\{(\w+)\}", lambda match: os.getenv(match[1], match[0]), subject))


def is_kernel_file(path: Path) -> bool:
    return any(map(path.resolve().is_relative_to, _KERNEL_FOLDERS))


def file_digest(path: Path) -> str:
    """The size and hash of a regular file."""
    try:
        if not path.is_file():
            return _ABSENT
        stat = path.stat()
        settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
        version = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        content = _hash_version(path.absolute(), version) if settled else _hash_file(path)
    except OSError:
        return _ABSENT
    return f"{stat.st_size}:{content}"


def folder_digest(path: Path) -> str:
    """A hash of the names in a folder, less hidden ones such as the cache's."""
    try:
        names = [child.name for child in path.iterdir()]
    except OSError:
        return _ABSENT
    shown = sorted(name for name in names if not name.startswith((".", "__pycache__")))
    return hashlib.sha256(ascii(shown).encode()).hexdigest()


@lru_cache(maxsize=256)
def variable_digest(name: str, value: str | None) -> str:
    """A password hash, since the value may be a secret and the cache may be shared."""
    if value is None:
        return _ABSENT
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
    if kind == "folder":
        return folder_digest(path) == digest
    if not path.is_file():
        return kind == "relative" or digest == _ABSENT
    return digest.startswith(f"{path.stat().st_size}:") and file_digest(path) == digest


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=4096)
def _hash_version(path: Path, version: tuple[int, ...]) -> str:
    return _hash_file(path)
