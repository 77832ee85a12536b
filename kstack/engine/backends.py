"""Where tasks run: the caller's thread, other threads, worker processes, or a Dask cluster."""

import mmap
import os
import pickle
import shutil
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from threading import Thread, main_thread
from types import CodeType, FunctionType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np
import pandas as pd
from joblib import parallel_config
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.backend import resource_tracker
from scipy import sparse

from kstack._pickling import UNCOPYABLE, UNPICKLABLE, Snapshot, dumps, loads
from kstack._typing import Table
from kstack.engine.fingerprint import Digests, Fingerprint, UnreadableError, fingerprint, version_of
from kstack.engine.reads import THREAD_VARIABLES, WORKER_VARIABLES
from kstack.engine.tasks import Failure, Outcome, Task, capture_warnings, run_task
from kstack.exceptions import KstackError
from kstack.members.base import FoldResult
from kstack.members.introspection import SharedLock
from kstack.version import __version__

#: Its result is None if the task must run in the caller's thread after all.
TaskFuture: TypeAlias = Future[Outcome | None]
#: A file, and where in it a table's pickle and each of its buffers lie.
MappedTable: TypeAlias = tuple[Path, list[slice]]

#: An array of fewer bytes than this is sent with each task.
_SMALL = 2**16
_IDLE_SECONDS = 300
#: For libraries that a fit imports late, and that threadpoolctl has therefore not met.
_ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")
#: How long a cluster may be without any worker.
_SECONDS_WITHOUT_WORKERS = 60

#: CPU workers wait here between runs, since a new one takes a second or two to start.
_idle_workers: list[ProcessPoolExecutor] = []
#: A Dask worker runs its tasks in threads, and some of ours cannot share a process.
_dask_process = SharedLock()


class Backend(ABC):
    """A way of running tasks."""

    def accepts(self, task: Task) -> bool:
        """Whether the task can run here."""
        return True

    @abstractmethod
    def submit(self, task: Task, n_threads: int, device: str | None = None) -> TaskFuture:
        """Start a task. ``device`` lists the GPUs that its process may see."""

    def started(self, future: TaskFuture, submitted: float) -> float:
        """When the task's fit began, on the monotonic clock."""
        return submitted

    def outcome(self, future: TaskFuture, task: Task) -> Outcome | None:
        """What a finished task gave. Raises `BrokenExecutor` if its worker was lost."""
        return future.result()

    def cancel(self, future: TaskFuture) -> None:
        """End a task whose outcome is not wanted."""
        return

    def close(self, *, interrupted: bool) -> None:
        """Give back what was held for this run."""
        return


class SequentialBackend(Backend):
    """The caller's own thread."""

    def submit(self, task: Task, n_threads: int, device: str | None = None) -> TaskFuture:
        if task.prepared.may_train_globals:
            # As in a worker, or a model in a global would carry one fold's labels into the next.
            modules = task.fingerprint.modules if task.fingerprint else ()
            with suppress(*UNCOPYABLE), pickling_by_value(modules):
                spec = Snapshot(task.prepared.spec).restore()
                task = replace(task, prepared=replace(task.prepared, spec=spec))
        future = TaskFuture()
        future.set_result(run_task(task, n_threads))
        return future


class ThreadingBackend(Backend):
    """Threads that do not keep Python from ending after Ctrl-C."""

    def __init__(self) -> None:
        self._cancelled: list[TaskFuture] = []

    def submit(self, task: Task, n_threads: int, device: str | None = None) -> TaskFuture:
        future = TaskFuture()

        def work() -> None:
            try:
                future.set_result(run_task(task, n_threads, in_thread=True))
            except BaseException as error:  # noqa: BLE001
                future.set_exception(error)  # Such as SystemExit. The caller raises it.

        try:
            Thread(target=work, daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no more threads once its main thread has ended.
            work()
        return future

    def cancel(self, future: TaskFuture) -> None:
        self._cancelled.append(future)  # A thread can only be left to finish.

    def close(self, *, interrupted: bool) -> None:
        # Libraries save and restore the warning filters as they go, and would restore the pool's.
        wait(self._cancelled, 0 if interrupted else None)


@dataclass(frozen=True)
class _SerializedSpec:
    """A member's ``spec`` with the user's code by value, as it is in the caller's memory.

    A worker that imported that code instead would run whatever the file holds now, or held when
    the worker started. Either may differ from what was fingerprinted for the cache key.
    """

    #: Of the spec, of ``code``, and of the file that each function in that comes from.
    pickled: bytes
    #: The user's classes and functions in the spec, in the same order in both processes.
    code: list[object]

    @classmethod
    def of(cls, spec: object, of_spec: Fingerprint) -> "_SerializedSpec | None":
        """None if it cannot be pickled."""
        found: dict[int, object] = {}

        def note(value: object) -> None:
            if isinstance(value, type | FunctionType) and value.__module__ in of_spec.modules:
                found[id(value)] = value

        try:
            with pickling_by_value(of_spec.modules):
                dumps(spec, note)
                code = list(found.values())
                functions = [one for one in code if isinstance(one, FunctionType)]
                files = [(function, function.__code__.co_filename) for function in functions]
                return cls(cloudpickle.dumps((spec, code, files)), code)
        except UNPICKLABLE:
            return None


class RemoteBackend(Backend):
    """Other processes. Each table is sent once, however many tasks read it."""

    def __init__(self) -> None:
        # Both are by an object's id, and hold the object so that its id is not reused.
        self._sent: dict[int, tuple[Table, Any]] = {}
        self._specs: dict[int, tuple[object, _SerializedSpec | None]] = {}

    def accepts(self, task: Task) -> bool:
        return self._serialized(task) is not None

    def outcome(self, future: TaskFuture, task: Task) -> Outcome | None:
        outcome, spec = future.result(), self._serialized(task)
        if isinstance(outcome, FoldResult) and task.keep_model and spec:
            return replace(outcome, model=loads(outcome.model, spec.code))
        return outcome

    @abstractmethod
    def _send(self, table: Table) -> object:
        """Put a table within the workers' reach, and return a handle on it."""

    def _serialized(self, task: Task) -> _SerializedSpec | None:
        if task.fingerprint is None:
            return None
        spec = task.prepared.spec
        if id(spec) not in self._specs:
            self._specs[id(spec)] = spec, _SerializedSpec.of(spec, task.fingerprint)
        return self._specs[id(spec)][1]

    def _pack(self, task: Task, n_threads: int) -> tuple[bytes, list[Any]]:
        """The arguments of `_run_packed`, but with handles in place of the tables."""
        spec, handles = self._serialized(task), []
        assert spec is not None
        assert task.fingerprint is not None

        def persistent_id(value: object) -> int | None:
            large = isinstance(value, np.ndarray) and value.nbytes > _SMALL
            if not (large or isinstance(value, pd.DataFrame) or sparse.issparse(value)):
                return None
            if id(value) not in self._sent:
                self._sent[id(value)] = value, self._send(value)
            handles.append(self._sent[id(value)][1])
            return len(handles) - 1

        bare = replace(
            task,
            prepared=replace(task.prepared, spec=None),
            fingerprint=replace(task.fingerprint, memoized=()),
            context=replace(task.context, digests=Digests(), reads={}),
            deps=(),
        )
        return dumps((bare, spec.pickled, n_threads), persistent_id), handles


def _run_packed(packed: bytes, tables: Sequence[Table]) -> Outcome | None:
    """A worker's side of `RemoteBackend`. None if it lacks the caller's version of the code."""
    task, pickled_spec, n_threads = loads(packed, tables)
    try:
        with capture_warnings():
            spec, code, files = pickle.loads(pickled_spec)
        for function, file in files:  # cloudpickle leaves out the names that a traceback needs.
            function.__code__ = _in_file(function.__code__, file)
        if task.runs_user_code:
            # Some code still goes by name: an import inside a function, or an lru_cache.
            arrived = fingerprint(spec)
            if arrived.code != task.fingerprint.code:
                return None
            task = replace(task, fingerprint=replace(task.fingerprint, memoized=arrived.memoized))
        _check_versions(task.fingerprint.libraries)
    except (ImportError, AttributeError, UnreadableError):
        return None
    except Exception as error:  # noqa: BLE001
        return Failure.of(error)
    outcome = run_task(replace(task, prepared=replace(task.prepared, spec=spec)), n_threads)
    if not (isinstance(outcome, FoldResult) and task.keep_model):
        return outcome
    # The user's code in the model stays behind, since the caller has the original.
    numbers = {id(one): number for number, one in enumerate(code)}
    try:
        return replace(outcome, model=dumps(outcome.model, lambda value: numbers.get(id(value))))
    except UNPICKLABLE:
        return None


def _in_file(code: CodeType, file: str) -> CodeType:
    constants = (
        _in_file(one, file) if isinstance(one, CodeType) else one for one in code.co_consts
    )
    return code.replace(co_filename=file, co_consts=tuple(constants))


def _check_versions(libraries: Mapping[str, str]) -> None:
    for name, version in libraries.items():
        if name in sys.modules and version_of(name) != version:
            raise KstackError(
                f"The worker has {name} {version_of(name)}, and this process has {version}. "
                "Install the same version in both, and restart them."
            )


@contextmanager
def pickling_by_value(names: Iterable[str]) -> Iterator[None]:
    """Have cloudpickle take the code of these modules along, and not only its name."""
    wanted = set(names) - {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[name] for name in wanted if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class LokyBackend(RemoteBackend):
    """Worker processes on this machine, which read the tables from memory-mapped files.

    Each worker has an executor to itself. So a crash loses one task, a task can be stopped by
    killing its worker, and a worker can be shown a single GPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self._folder: str | None = None
        self._busy: dict[TaskFuture, tuple[ProcessPoolExecutor, str | None]] = {}
        self._started = WeakKeyDictionary[TaskFuture, float]()
        #: By device. A GPU's worker ends with the run, which frees its memory.
        self._idle: dict[str | None, list[ProcessPoolExecutor]] = {None: _idle_workers}
        #: Python starts no more workers once its main thread has ended.
        self._can_spawn = True

    def submit(self, task: Task, n_threads: int, device: str | None = None) -> TaskFuture:
        packed, handles = self._pack(task, n_threads)
        libraries = list(task.fingerprint.libraries) if task.fingerprint else []

        def submit_to(worker: ProcessPoolExecutor) -> TaskFuture:
            imported = worker.submit(_import, libraries)
            future: TaskFuture = worker.submit(
                _run_in_worker, packed, handles, Path.cwd(), dict(os.environ)
            )
            self._busy[future] = worker, device
            imported.add_done_callback(lambda _: self._note_start(future))
            return future

        idle = self._idle.setdefault(device, [])
        while idle:
            with suppress(RuntimeError):  # It was killed while it was idle.
                return submit_to(idle.pop())
        if main_thread().is_alive() and self._can_spawn:
            try:
                return submit_to(_new_worker(device))
            except RuntimeError:  # The main thread has just ended.
                self._can_spawn = False
        future = TaskFuture()
        future.set_result(None)
        return future

    def started(self, future: TaskFuture, submitted: float) -> float:
        return self._started.get(future) or time.monotonic()

    def outcome(self, future: TaskFuture, task: Task) -> Outcome | None:
        if future not in self._busy:
            return None
        worker, device = self._busy.pop(future)
        outcome = super().outcome(future, task)
        self._idle[device].append(worker)
        return outcome

    def cancel(self, future: TaskFuture) -> None:
        if future in self._busy:
            self._busy.pop(future)[0].shutdown(kill_workers=True)

    def close(self, *, interrupted: bool) -> None:
        for device, idle in self._idle.items():
            while idle and (interrupted or device is not None):
                idle.pop().shutdown(kill_workers=True)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            resource_tracker.unregister(self._folder, "folder")

    def _send(self, table: Table) -> MappedTable:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(table, 5, buffer_callback=buffers.append)
        try:
            if self._folder is None:
                self._folder = mkdtemp(prefix="kstack-")
                resource_tracker.register(self._folder, "folder")  # It cleans up after a kill.
            path, spans = Path(self._folder, str(len(self._sent))), []
            with path.open("wb") as file:
                for part in (memoryview(head), *(buffer.raw() for buffer in buffers)):
                    start = file.seek(-file.tell() % 64, os.SEEK_CUR)
                    spans.append(slice(start, start + file.write(part)))
        except OSError as error:
            raise KstackError(
                f"Cannot share the table with the workers through {gettempdir()}: "
                f"{error.strerror}. Free some space there, point TMPDIR elsewhere, or use "
                "n_jobs=1. Finished folds are kept."
            ) from error
        return path, spans

    def _note_start(self, future: TaskFuture) -> None:
        self._started[future] = time.monotonic()


def _map_table(path: Path, spans: Sequence[slice]) -> Table:
    with path.open("rb") as file:
        # The pages are shared until a fit writes to one, which then gets its own copy.
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(view[spans[0]], buffers=[view[span] for span in spans[1:]])


def _import(libraries: Sequence[str]) -> None:
    """Get ready apart from the fit, so that a slow start is not taken for a slow member."""
    for name in libraries:
        import_module(name)


def _run_in_worker(
    packed: bytes, handles: Sequence[MappedTable], folder: Path, environment: Mapping[str, str]
) -> Outcome | None:
    # A worker outlives its run, and the caller may have changed either since.
    os.chdir(folder)
    for name in (os.environ.keys() | environment.keys()) - WORKER_VARIABLES:
        if name not in environment:
            del os.environ[name]
        elif os.environ.get(name) != environment[name]:
            os.environ[name] = environment[name]
    return _run_packed(packed, [_map_table(*handle) for handle in handles])


def _new_worker(device: str | None) -> ProcessPoolExecutor:
    env = _ONE_THREAD if device is None else {"CUDA_VISIBLE_DEVICES": device}
    return ProcessPoolExecutor(
        1, timeout=_IDLE_SECONDS, initializer=_initialize_worker, initargs=(os.getpid(),), env=env
    )


def _initialize_worker(caller: int) -> None:
    """Leave Ctrl-C to the caller, and end when it does, even if it is killed."""

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        Thread(target=watch, daemon=True).start()


class DaskBackend(RemoteBackend):
    """The workers of a Dask cluster. They need kstack installed, and no shared disk."""

    def __init__(self, client: Any) -> None:
        super().__init__()
        self._client = client
        self._executor = self._client.get_executor(pure=False)
        self._checked = self._paused_manager = False

    def size(self) -> int:
        """How many tasks it can run at once, as of now."""
        try:
            self._client.wait_for_workers(1, timeout=_SECONDS_WITHOUT_WORKERS)
            if not self._checked:
                self._check_workers()
            return int(sum(self._client.nthreads().values())) or 1
        except OSError as error:
            raise KstackError(
                f"The Dask cluster has no worker, or does not answer ({error}). Start it, and run "
                "again. Finished folds are kept."
            ) from error

    def submit(self, task: Task, n_threads: int, device: str | None = None) -> TaskFuture:
        self._sent = {key: one for key, one in self._sent.items() if one[1].status == "finished"}
        packed, handles = self._pack(task, n_threads)
        future: TaskFuture = self._executor.submit(
            _run_on_dask, packed, handles, task.is_thread_safe
        )
        return future

    def outcome(self, future: TaskFuture, task: Task) -> Outcome | None:
        from distributed import KilledWorker

        try:
            return super().outcome(future, task)
        except KilledWorker:
            return Failure("It killed each worker that tried it: a crash, or a lack of memory.")
        except CancelledError as error:  # Every copy of a table was lost.
            raise BrokenExecutor from error

    def cancel(self, future: TaskFuture) -> None:
        future.cancel()

    def close(self, *, interrupted: bool) -> None:
        self._executor.shutdown(wait=False)
        self._sent.clear()
        if self._paused_manager and self._client.status == "running":
            self._client.amm.start()

    def _check_workers(self) -> None:
        def version() -> str:
            return str(__import__("kstack").__version__)

        found = self._client.run(version, on_error="return")
        if wrong := [worker for worker, theirs in found.items() if theirs != __version__]:
            raise KstackError(
                f"The Dask worker {wrong[0]} lacks kstack {__version__} ({found[wrong[0]]}). "
                "Install the same packages on every worker as here."
            )
        self._checked = True

    def _send(self, table: Table) -> object:
        if self._client.amm.running():
            # Dask's memory manager would drop a worker's copy between two of its tasks.
            self._client.amm.stop()
            self._paused_manager = True
        # To every worker, so that losing one loses no table.
        return self._client.scatter([table], broadcast=True, hash=False)[0]


def _run_on_dask(packed: bytes, tables: Sequence[Table], thread_safe: bool) -> Outcome | None:
    with _dask_process.hold("shared" if thread_safe else object()):
        return _run_packed(packed, tables)


@contextmanager
def connected_to_dask(address: str) -> Iterator[None]:
    """Run on the cluster whose scheduler is at ``address``."""
    with ExitStack() as opened:
        try:
            from distributed import Client

            client = opened.enter_context(Client(address, timeout=10))  # type: ignore[no-untyped-call]
        except ImportError as error:
            raise KstackError("--dask needs Dask. Install kstack with its dask extra.") from error
        except (OSError, ValueError) as error:
            raise KstackError(
                f"No Dask scheduler answers at {address} ({error}). Start one with "
                "`dask scheduler`, and pass the address that it prints."
            ) from error
        with parallel_config(backend="dask", client=client):
            yield
