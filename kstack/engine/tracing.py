"""Noting which files and environment variables the user's code reads while it runs.

Files are seen through Python's audit events, and variables through the methods of `os.environ`.
Asking whether a file exists raises no event, so `os.stat` and its relatives are wrapped.
The table readers that open files in compiled code raise no event, but all expand "~" in Python.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial, wraps
from itertools import takewhile
from math import inf
from pathlib import Path
from types import FrameType
from typing import Any, AnyStr, Self
from weakref import WeakKeyDictionary

from kstack._typing import FilePath
from kstack.engine import reads
from kstack.engine.fingerprint import is_installed, library_of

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
_LIST_EVENTS = ("os.listdir", "os.scandir")
_GLOB_EVENTS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_EVENTS = frozenset({"open", "sqlite3.connect", *_LIST_EVENTS, *_GLOB_EVENTS, *_WRITE_EVENTS})
#: The user's code asks about a path through these modules, or by `os.stat` itself.
_PATH_MODULES = ("genericpath", "posixpath", "ntpath", "pathlib", "pathlib._local", "pathlib._abc")
#: The functions of the standard library that list folders for a pattern.
_GLOBBERS = re.compile(r"_iglob|_Globber|Path\w*\.r?glob")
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
        #: The absolute paths that the code has written to, and those that it found missing.
        self._written: set[str] = set()
        self._missing: set[str] = set()
        #: What each listing found, by the name of its read.
        self._listings: dict[str, set[Path]] = {}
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
        if self._written and self._run_began is not None:
            # So that the next fit does not take these files for its own output.
            time.sleep(_CLOCK_TICK)
        for name, found in self._listings.items():
            self.reads[name] = self._listing_digest(name, found)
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
        if event in _GLOB_EVENTS:
            self._note_listing("glob", _pattern_of(event, arguments))
            return
        given = arguments[_WRITE_EVENTS.get(event, 0)]
        if isinstance(given, int) or (event in _WRITE_EVENTS and arguments[-1] != -1):
            return  # A file descriptor, or a name relative to one.
        text = os.fsdecode("." if given is None else given)
        if event in _LIST_EVENTS:
            self._note_listing("folder", text)
            return
        if event == "sqlite3.connect":
            text = text.removeprefix("file:").partition("?")[0]
        if (path := self._path(text)) is None:
            return
        flags = {"open": arguments[-1], "sqlite3.connect": os.O_RDWR}.get(event, os.O_WRONLY)
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._note_file(path)
        if event == "sqlite3.connect" and f"file:{path}" in self.reads:
            self.reads.setdefault(f"wal:{path}", reads.path_digest("wal", path))
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written.add(_absolute(path))

    def note_native_read(self, given: FilePath) -> None:
        """Take a file, or the folder or the pattern of a partitioned table."""
        if "://" in str(given) or (path := self._path(str(Path(given).expanduser()))) is None:
            return
        parts = [path, *path.rglob("*")]
        if "*" in str(path):
            self._note_listing("glob", str(path))
            parts = sorted(reads.listing("glob", path))
        for part in parts:
            if part.is_dir():
                self._note_listing("folder", str(part))
            else:
                self._note_file(part)

    def note_existence(self, given: FilePath, *_: object) -> None:
        """Take a path of which the code asks only whether it is there."""
        path = self._path(os.fsdecode(given))
        if path is None or f"exists:{path}" in self.reads or self._may_have_written(path):
            return
        found = self.reads[f"exists:{path}"] = reads.path_digest("exists", path)
        if found == reads.ABSENT:
            self._missing.add(_absolute(path))
            self._note_in_a_copy(path, found)

    def note_folder_check(self, given: FilePath) -> None:
        """Take a path of which the code asks only whether it is a folder."""
        path = self._path(os.fsdecode(given))
        if path is not None and not self._may_have_written(path):
            self.reads.setdefault(f"isdir:{path}", reads.path_digest("isdir", path))

    def note_status(self, given: FilePath) -> None:
        """Take a path whose size or age the code asks for. A file's content stands for both."""
        if (path := self._path(os.fsdecode(given))) is not None:
            self._note_file(path)

    def note_variable(self, environ: Mapping[AnyStr, AnyStr], key: AnyStr) -> None:
        name = os.fsdecode(key)
        if name not in reads.WORKER_VARIABLES and name not in self._assigned:
            value = environ.get(key)
            self._variables.setdefault(name, None if value is None else os.fsdecode(value))

    def note_assignment(self, environ: Mapping[AnyStr, AnyStr], key: AnyStr, value: AnyStr) -> None:
        self._assigned.add(os.fsdecode(key))

    def note_environment(self, environ: Mapping[AnyStr, AnyStr]) -> None:
        self.reads.setdefault("environment:", reads.environment_digest())

    def _path(self, text: str) -> Path | None:
        """A path as it is noted, or None if it belongs to a library or to the system."""
        path = Path(text) if Path.cwd() == self._folder else Path(text).absolute()
        return None if _belongs_to_a_library(path) else path

    def _note_listing(self, kind: str, text: str) -> None:
        path = self._path(text)
        if path is not None and f"{kind}:{path}" not in self._listings:
            self._listings[f"{kind}:{path}"] = reads.listing(kind, path)

    def _note_file(self, path: Path) -> None:
        if _absolute(path) in self._missing and path.is_file():
            # The code made it because it was missing, and another time would read what is there.
            self._missing.remove(_absolute(path))
            self._written.add(_absolute(path))
        elif f"file:{path}" in self.reads or self._may_have_written(path):
            return
        digest = self.reads[f"file:{path}"] = reads.file_digest(path)
        if digest == reads.ABSENT:
            self._missing.add(_absolute(path))
        self._note_in_a_copy(path, digest)

    def _note_in_a_copy(self, path: Path, digest: str) -> None:
        """In a copy of the project, the same code may find its own copy of the file."""
        if path.is_relative_to(self._folder):
            self.reads[f"relative:{path.relative_to(self._folder)}"] = digest

    def _may_have_written(self, path: Path) -> bool:
        if _absolute(path) in self._written:
            return True
        # Compiled code, such as a booster that saves itself, writes with no audit event.
        return path.is_file() and self._began <= path.stat().st_mtime <= time.time()

    def _listing_digest(self, name: str, found: set[Path]) -> str:
        """The digest of a listing, with any entries that the code itself then added or removed."""
        kind, _, path = name.partition(":")
        now = reads.listing(kind, Path(path))
        only_own_changes = all(_absolute(entry) in self._written for entry in found ^ now)
        return reads.listing_digest(Path(path), now if only_own_changes else found)

    def _is_output(self, name: str, digest: str) -> bool:
        """Whether the traced code has itself changed what it read, as it does a log."""
        if not self._written or (path := reads.path_of(name)) is None:
            return False
        kind, path = name.partition(":")[0], Path(_absolute(self._folder / path))
        if any(str(part) in self._written and not part.exists() for part in (path, *path.parents)):
            return True  # It was temporary.
        if kind in ("folder", "glob") or str(path) not in self._written:
            return False
        if kind in ("exists", "isdir"):
            return True
        return not path.is_file() or reads.path_digest(kind, path) != digest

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


def _absolute(path: Path) -> str:
    return os.path.realpath(path)


def _pattern_of(event: str, arguments: tuple[Any, ...]) -> str:
    """The pattern of a glob's audit event, joined to the folder that it searches."""
    if event == "glob.glob/2":
        pattern, _, folder, _ = arguments
    else:
        folder, pattern = arguments
    depth = "**" if event == "pathlib.Path.rglob" else ""
    return str(Path(os.fsdecode(folder or ""), depth, os.fsdecode(pattern)))


def _start(trace: Trace) -> None:
    with _lock:
        _add_audit_hook()
        if not _active:
            environ = type(os.environ)
            _wrap(environ, "__getitem__", _user_looks_up, Trace.note_variable)
            _wrap(environ, "__setitem__", _user_looks_up, Trace.note_assignment)
            _wrap(environ, "__iter__", _user_looks_up, Trace.note_environment)
            _wrap(os.path, "expanduser", _user_reads_natively, Trace.note_native_read)
            _wrap_path_checks()
        _active.append(trace)


def _wrap_path_checks() -> None:
    notes: dict[tuple[str, ...], Callable[..., None]] = {
        ("exists", "isfile", "is_file"): Trace.note_existence,
        ("isdir", "is_dir"): Trace.note_folder_check,
        ("stat", "getsize", "getmtime"): Trace.note_status,
    }
    for functions, note in notes.items():
        _wrap(os, "stat", partial(_user_asks_through, functions), note)
    # These do not call os.stat, or on Windows no longer do.
    _wrap(os, "access", _user_asks, Trace.note_existence)
    for name in ("exists", "lexists", "isfile"):
        _wrap(os.path, name, _user_asks, Trace.note_existence)
    _wrap(os.path, "isdir", _user_asks, Trace.note_folder_check)


def _stop(trace: Trace) -> None:
    with _lock:
        _active.remove(trace)
        if not _active:
            _wrapped.close()


@cache
def _add_audit_hook() -> None:
    """An audit hook cannot be removed, so this one does nothing outside a trace."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if not _active or event not in _EVENTS:
            return
        frame = sys._getframe().f_back
        if _user_opens(frame) and not (event in _LIST_EVENTS and _is_globbing(frame)):
            _notify(Trace.note_event, event, arguments)

    sys.addaudithook(audit)


def _wrap(
    owner: object, name: str, counts: Callable[[FrameType | None], bool], note: Callable[..., None]
) -> None:
    """Until the last trace ends, ``note`` each call of a function whose caller ``counts``."""
    function = getattr(owner, name)

    @wraps(function)
    def wrapper(*arguments: object, **keywords: object) -> object:
        if counts(sys._getframe().f_back):
            _notify(note, *arguments)
        return function(*arguments, **keywords)

    setattr(owner, name, wrapper)
    _wrapped.callback(setattr, owner, name, function)
    # shutil looks functions up in these.
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if function in supported:
            supported.add(wrapper)
            _wrapped.callback(supported.discard, wrapper)


def _notify(note: Callable[..., None], *arguments: object) -> None:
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


def _path_function(frame: FrameType | None) -> str | None:
    """The function of `os.path` or `pathlib` that the user's code has called, or else "stat".

    None if the caller is a library, which asks about many paths of its own.
    """
    called = "stat"
    for module, function in _callers(frame):
        if module in _PATH_MODULES:
            called = function.rpartition(".")[2]
        elif module != __name__ or not function.endswith("wrapper"):
            return called if library_of(module) is None else None
    return None


def _user_asks(frame: FrameType | None) -> bool:
    return _path_function(frame) is not None


def _user_asks_through(functions: Collection[str], frame: FrameType | None) -> bool:
    return _path_function(frame) in functions


def _is_globbing(frame: FrameType | None) -> bool:
    """Whether a folder is listed for a pattern, so that only the matches count."""
    return any(
        module.partition(".")[0] in ("glob", "pathlib") and _GLOBBERS.match(function)
        for module, function in _callers(frame)
    )


def _user_reads_natively(frame: FrameType | None) -> bool:
    """Whether a path is on its way into a reader that the user's code has called."""
    callers = takewhile(lambda caller: caller[0].startswith(_NATIVE_LIBRARIES), _callers(frame))
    return any(_NATIVE_READERS.match(function) for _, function in callers) and _user_opens(frame)


def _belongs_to_a_library(path: Path) -> bool:
    return (
        "__pycache__" in path.parts
        or any(map(path.is_relative_to, _SYSTEM_FOLDERS))
        or reads.is_kernel_file(path)
        or is_installed(_absolute(path))
    )
