"""Worker processes on this machine, which read the tables from shared, mapped files.

Each worker has an executor to itself. So a crash loses one unit, a unit can be stopped by killing
its worker, and a worker can be shown a single GPU.
"""

import mmap
import os
import pickle
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from threading import Thread, main_thread
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.backend import resource_tracker

from kstack.engine.reads import THREAD_VARIABLES, WORKER_VARIABLES
from kstack.engine.unit import Outcome, Unit
from kstack.engine.venue import Elsewhere, Order, carry_out
from kstack.messages import KstackError

#: A file, and where in it the pickle and each of its buffers lie.
Handle: TypeAlias = tuple[Path, list[slice]]

_IDLE_SECONDS = 300
# For libraries that a fit imports late, and that threadpoolctl has therefore not met.
_ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")

#: CPU workers wait here between runs, since a new one takes a second or two to start.
_resting: list[Any] = []


class Processes(Elsewhere):
    def __init__(self) -> None:
        super().__init__()
        self._folder: str | None = None
        self._busy: dict[Future[Any], tuple[Any, str | None]] = {}
        self._began = WeakKeyDictionary[Future[Any], float]()
        #: By device. A GPU's worker ends with the run, which frees its memory.
        self._idle: dict[str | None, list[Any]] = {None: _resting}
        #: Python starts no more workers once its main thread has ended.
        self._refused = False

    def start(self, order: Order) -> Future[Any]:
        packed, idle = self.pack(order), self._idle.setdefault(order.device, [])
        while idle:
            with suppress(RuntimeError):  # It was killed while it rested.
                return self._submit(idle.pop(), order, packed)
        if main_thread().is_alive() and not self._refused:
            try:
                return self._submit(_new_worker(order.device), order, packed)
            except RuntimeError:  # The main thread has just ended.
                self._refused = True
        # With this outcome, the pool runs the unit in the caller's thread.
        future = Future[Any]()
        future.set_result(None)
        return future

    def _submit(self, worker: Any, order: Order, packed: tuple[bytes, list[Any]]) -> Future[Any]:
        mark = order.unit.parcel.mark
        ready = worker.submit(_import, list(mark.libraries) if mark else [])
        future: Future[Any] = worker.submit(_work, *packed, Path.cwd(), dict(os.environ))
        self._busy[future] = worker, order.device
        ready.add_done_callback(lambda _: self._begin(future))
        return future

    def _begin(self, future: Future[Any]) -> None:
        self._began[future] = time.monotonic()

    def began(self, future: Future[Any], asked: float) -> float:
        return self._began.get(future) or time.monotonic()

    def outcome(self, future: Future[Any], unit: Unit) -> Outcome | None:
        if future not in self._busy:
            return None
        worker, device = self._busy.pop(future)
        outcome = super().outcome(future, unit)
        self._idle[device].append(worker)
        return outcome

    def stop(self, future: Future[Any]) -> None:
        if future in self._busy:
            self._busy.pop(future)[0].shutdown(kill_workers=True)

    def close(self, *, interrupted: bool) -> None:
        for device, idle in self._idle.items():
            while idle and (interrupted or device is not None):
                idle.pop().shutdown(kill_workers=True)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            resource_tracker.unregister(self._folder, "folder")

    def send(self, table: Any) -> Handle:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(table, 5, buffer_callback=buffers.append)
        try:
            if self._folder is None:
                self._folder = mkdtemp(prefix="kstack-")
                resource_tracker.register(self._folder, "folder")  # It cleans up after a kill.
            path, spans = Path(self._folder, str(len(self.sent))), []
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


def _fetch(path: Path, spans: Sequence[slice]) -> Any:
    with path.open("rb") as file:
        # The pages are shared until a fit writes to one, which then gets its own copy.
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(view[spans[0]], buffers=[view[span] for span in spans[1:]])


def _import(libraries: Sequence[str]) -> None:
    """Get ready apart from the fit, so that a slow start is not taken for a slow member."""
    for name in libraries:
        import_module(name)


def _work(
    packed: bytes, handles: Sequence[Handle], folder: Path, environment: Mapping[str, str]
) -> Outcome | None:
    # A worker outlives its run, and the caller may have changed either since.
    os.chdir(folder)
    for name in (os.environ.keys() | environment.keys()) - WORKER_VARIABLES:
        if name not in environment:
            del os.environ[name]
        elif os.environ.get(name) != environment[name]:
            os.environ[name] = environment[name]
    return carry_out(packed, [_fetch(*handle) for handle in handles])


def _new_worker(device: str | None) -> Any:
    env = _ONE_THREAD if device is None else {"CUDA_VISIBLE_DEVICES": device}
    return ProcessPoolExecutor(
        1, timeout=_IDLE_SECONDS, initializer=_serve, initargs=(os.getpid(),), env=env
    )


def _serve(caller: int) -> None:
    """Leave Ctrl-C to the caller, and end when it does, even if it is killed."""

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        Thread(target=watch, daemon=True).start()
