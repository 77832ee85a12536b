"""Noting which files and environment variables the user's code reads while it runs.

Files are seen through Python's audit events, and variables through the methods of `os.environ`.
The table readers that open files in compiled code raise no event, but all expand "~" in Python.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, wraps
from glob import glob
from itertools import takewhile
from math import inf
from pathlib import Path
from types import FrameType
from typing import Any, Self
from weakref import WeakKeyDictionary

from kstack.engine import reads
from kstack.engine.origins import is_installed, library_of

#: What these open is code, or a library's own bookkeeping, whoever calls them.
_CODE_READERS = ("importlib._bootstrap", "importlib.metadata", "linecache", "tokenize", "zipimport")
#: The user's code reads a variable through these.
_VARIABLE_READERS = ("os", "collections.abc", "_collections_abc", "posixpath", "ntpath")
#: The libraries that open files in compiled code, and the names of their functions that read.
_NATIVE_LIBRARIES = ("pandas", "pyarrow", "polars", "xgboost")
_NATIVE_READERS = re.compile(r"read_|scan_|\w+\.load_model|ParquetFile|dataset$")
_SYSTEM_FOLDERS = ("/usr/share", "/usr/lib", f"{sys.prefix}/share", f"{sys.base_prefix}/share")
#: For each audit event that changes a path, which argument the path is.
_WRITE_EVENTS = {"os.rename": 1, "os.remove": 0, "os.mkdir": 0, "os.rmdir": 0}
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", *_WRITE_EVENTS})
#: A file's timestamp can lag behind the clock by this many seconds.
_CLOCK_TICK = 0.02
#: A variable's value that is shorter than this is no secret, and may be part of a path by chance.
_SHORTEST_SECRET = 4

_active: list["Trace"] = []
_lock, _wrapped = threading.Lock(), ExitStack()
#: For each function under `functools.lru_cache`, the reads that its stored results rest on.
_memoized_reads = WeakKeyDictionary[Any, dict[str, str]]()


class Trace:
    """What the user's code reads in a ``with`` block, in this thread and in any that it starts.

    Parameters
    ----------
    memoized : list of functions under `functools.lru_cache`
        These read a file only on their first call, so their reads count for later traces too.
    run_began : float, optional
        If given, a file that changes in the block before it is read is the code's own output.
    """

    def __init__(self, memoized: Sequence[Any] = (), run_began: float | None = None) -> None:
        self.reads: dict[str, str] = {}
        #: Absolute paths.
        self.written: set[str] = set()
        self._memoized, self._run_began = memoized, run_began
        self._variables: dict[str, str | None] = {}
        self._assigned: set[str] = set()

    def __enter__(self) -> Self:
        for function in self._memoized:
            known = _memoized_reads.get(function)
            if known is None or reads.ReadChecker().first_change(known):
                function.cache_clear()
                _memoized_reads[function] = {}
        self._misses = [function.cache_info().misses for function in self._memoized]
        self._folder = Path.cwd()
        self._began = inf
        if self._run_began is not None:
            # So that a file which was edited just before the run has an earlier timestamp.
            time.sleep(min(max(self._run_began + _CLOCK_TICK - time.time(), 0), _CLOCK_TICK))
            self._began = time.time() - _CLOCK_TICK
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}
        _start(self)
        return self

    def __exit__(self, *_: object) -> None:
        _stop(self)
        self.reads = {
            self._without_secrets(name): digest
            for name, digest in self.reads.items()
            if not self._is_output(name, digest)
        }
        if "environment:" not in self.reads:
            for name, value in self._variables.items():
                self.reads[f"variable:{name}"] = reads.variable_digest(name, value)
        for function, misses in zip(self._memoized, self._misses, strict=True):
            if function.cache_info().misses != misses:
                _memoized_reads[function] |= self.reads
        for function in self._memoized:
            self.reads = _memoized_reads[function] | self.reads

    def sees_this_thread(self) -> bool:
        return threading.current_thread() not in self._other_threads

    def note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take an audit event. It comes before the file is opened."""
        given = arguments[_WRITE_EVENTS.get(event, 0)]
        if isinstance(given, int):  # A file descriptor.
            return
        text = os.fsdecode("." if given is None else given)
        if event == "sqlite3.connect":
            text = text.removeprefix("file:").partition("?")[0]
        if (path := self._path(text)) is None:
            return
        if event in ("os.listdir", "os.scandir"):
            self._note_folder(path)
            return
        flags = {"open": arguments[-1], "sqlite3.connect": os.O_RDWR}.get(event, os.O_WRONLY)
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._note_file(path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.written.add(absolute(path))

    def note_native_read(self, given: Any) -> None:
        """Take a file, or the folder or the pattern of a partitioned table."""
        if "://" in str(given) or (path := self._path(str(Path(given).expanduser()))) is None:
            return
        parts = [path, *path.rglob("*")]
        if "*" in str(path):
            matches = [Path(match) for match in glob(str(path), recursive=True)]  # noqa: PTH207
            parts = [*matches, *(match.parent for match in matches)]
        for part in parts:
            if part.is_dir():
                self._note_folder(part)
            else:
                self._note_file(part)

    def note_variable(self, environ: Any, key: Any) -> None:
        name = os.fsdecode(key)
        if name not in reads.WORKER_VARIABLES and name not in self._assigned:
            value = environ.get(key)
            self._variables.setdefault(name, None if value is None else os.fsdecode(value))

    def note_assignment(self, environ: Any, key: Any, value: Any) -> None:
        self._assigned.add(os.fsdecode(key))

    def note_environment(self, environ: Any) -> None:
        self.reads.setdefault("environment:", reads.environment_digest())

    def _path(self, text: str) -> Path | None:
        """A path as it is noted, or None if it belongs to a library or to the system."""
        path = Path(text) if Path.cwd() == self._folder else Path(text).absolute()
        return None if _belongs_to_a_library(path) else path

    def _note_folder(self, path: Path) -> None:
        if f"folder:{path}" not in self.reads:
            self.reads[f"folder:{path}"] = reads.folder_digest(path)

    def _note_file(self, path: Path) -> None:
        if f"file:{path}" in self.reads or absolute(path) in self.written:
            return
        # Compiled code, such as a booster that saves itself, writes with no audit event.
        if path.is_file() and self._began <= path.stat().st_mtime <= time.time():
            return
        digest = self.reads[f"file:{path}"] = reads.file_digest(path)
        if path.is_relative_to(self._folder):
            # In a copy of the project, the same code may find its own copy of the file.
            self.reads[f"relative:{path.relative_to(self._folder)}"] = digest

    def _is_output(self, name: str, digest: str) -> bool:
        """Whether the traced code has itself changed what it read, as it does a log."""
        if (path := reads.path_of(name)) is None:
            return False
        path = self._folder / path
        if name.startswith("folder:"):
            changed = self.written | {str(Path(written).parent) for written in self.written}
            return absolute(path) in changed
        if absolute(path) not in self.written:
            return False
        return not path.is_file() or reads.file_digest(path) != digest

    def _without_secrets(self, name: str) -> str:
        """A read's name, with ${VARIABLE} for any part of its path that came from one."""
        names = {
            value: variable
            for variable, value in self._variables.items()
            if value and len(value) >= _SHORTEST_SECRET and variable not in self._assigned
        }
        if not names:
            return name
        kind, _, path = name.partition(":")
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return f"{kind}:" + re.sub(pattern, lambda match: f"${{{names[match[0]]}}}", path)


def absolute(path: Path) -> str:
    """A path as `Trace.written` has it."""
    return os.path.realpath(path)


def _start(trace: Trace) -> None:
    with _lock:
        _add_audit_hook()
        if not _active:
            environ = type(os.environ)
            _wrap(environ, "__getitem__", _user_looks_up, Trace.note_variable)
            _wrap(environ, "__setitem__", _user_looks_up, Trace.note_assignment)
            _wrap(environ, "__iter__", _user_looks_up, Trace.note_environment)
            _wrap(os.path, "expanduser", _user_reads_natively, Trace.note_native_read)
        _active.append(trace)


def _stop(trace: Trace) -> None:
    with _lock:
        _active.remove(trace)
        if not _active:
            _wrapped.close()


@cache
def _add_audit_hook() -> None:
    """An audit hook cannot be removed, so this one does nothing outside a trace."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _active and event in _EVENTS and _user_opens(sys._getframe().f_back):
            _notify(Trace.note_event, event, arguments)

    sys.addaudithook(audit)


def _wrap(
    owner: Any, name: str, counts: Callable[[FrameType | None], bool], note: Callable[..., None]
) -> None:
    """Until the last trace ends, ``note`` each call of a function whose caller ``counts``."""
    function = getattr(owner, name)

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if counts(sys._getframe().f_back):
            _notify(note, *arguments)
        return function(*arguments, **keywords)

    setattr(owner, name, wrapper)
    _wrapped.callback(setattr, owner, name, function)


def _notify(note: Callable[..., None], *arguments: Any) -> None:
    for trace in filter(Trace.sees_this_thread, list(_active)):
        # A bad argument is for the call itself to complain of.
        with suppress(OSError, ValueError, TypeError, RuntimeError):
            note(trace, *arguments)


def _callers(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """The module and the function of each frame on the stack, from the innermost."""
    while frame is not None:
        yield str(frame.f_globals.get("__name__", "builtins")), frame.f_code.co_qualname
        frame = frame.f_back


def _user_opens(frame: FrameType | None) -> bool:
    """Whether a file is opened by the user's code, or by a library that it has called."""
    users = False
    for module, _ in _callers(frame):
        if module.startswith(_CODE_READERS):
            return False
        if module.startswith("kstack.engine."):
            return users
        users = users or library_of(module) is None
    return True  # A thread that the traced code has started.


def _user_looks_up(frame: FrameType | None) -> bool:
    """Whether the user's code itself asks for a variable. Libraries ask for many of their own."""
    callers = (module for module, _ in _callers(frame) if module not in _VARIABLE_READERS)
    return library_of(next(callers, None)) is None


def _user_reads_natively(frame: FrameType | None) -> bool:
    """Whether a path is on its way into a reader that the user's code has called."""
    callers = takewhile(lambda caller: caller[0].startswith(_NATIVE_LIBRARIES), _callers(frame))
    return any(_NATIVE_READERS.match(function) for _, function in callers) and _user_opens(frame)


def _belongs_to_a_library(path: Path) -> bool:
    return (
        "__pycache__" in path.parts
        or any(map(path.is_relative_to, _SYSTEM_FOLDERS))
        or reads.is_kernel_file(path)
        or is_installed(absolute(path))
    )
