"""The pool: it picks a backend for some tasks, and shares out the cores and GPUs among them."""

import multiprocessing
import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Self

from joblib import cpu_count, effective_n_jobs
from joblib.parallel import get_active_backend

from kstack.engine.backends import (
    Backend,
    DaskBackend,
    LokyBackend,
    SequentialBackend,
    TaskFuture,
    ThreadingBackend,
)
from kstack.engine.tasks import Failure, Outcome, Task, capture_warnings, thread_pools
from kstack.exceptions import KstackError
from kstack.messages import notice, some

#: Guessed seconds of work in all that do not earn back the start of worker processes.
_LITTLE_WORK = 5.0
#: Guessed seconds of one fit that may be left to end by itself after Ctrl-C, as a thread must be.
_SHORT_FIT = 10.0
#: More threads than this spend their time waiting for the GIL.
_MOST_THREADS = 4
_WORKER_DIED = Failure(
    "Its worker died, even with nothing else running. It crashed, or ran out of memory."
)


@dataclass(frozen=True)
class _Allocation:
    """Where a task runs, and what it holds meanwhile."""

    task: Task
    backend: Backend
    n_threads: int
    gpus: Sequence[int] = ()
    #: The value of CUDA_VISIBLE_DEVICES for its process.
    device: str | None = None

    @property
    def cores(self) -> int:
        return 0 if self.gpus else self.n_threads


@dataclass(frozen=True)
class _Running:
    allocation: _Allocation
    future: TaskFuture
    #: On the monotonic clock.
    submitted: float


class Pool:
    """The workers of one run, open for the length of a ``with`` block.

    ``max_tasks`` is the most tasks to run at once, if that is fewer than ``cores``.
    """

    def __init__(self, cores: int, max_tasks: int | None = None) -> None:
        self._cores, self._max_tasks = cores, max_tasks or cores
        active = get_active_backend()[0]
        self._dask = DaskBackend(active.client) if hasattr(active, "client") else None
        # As inside another library's worker, which has asked for no further processes.
        confined = getattr(active, "supports_sharedmem", False)
        self._may_spawn = not (confined or multiprocessing.current_process().daemon)
        self._sequential = SequentialBackend()
        self._threads = ThreadingBackend()
        self._processes = LokyBackend()
        self._backend: Backend = self._sequential
        self._uses_gpus = self._has_deadline = False
        #: The members that have been told that there is no GPU.
        self._without_gpu: set[str] = set()
        self._running: dict[str, _Running] = {}
        #: The tasks that must run with no other, and where.
        self._exclusive: dict[str, Backend] = {}
        self._process_settings: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is KeyboardInterrupt
        with self._process_settings or ExitStack():
            self.cancel_all()
            self._threads.close(interrupted=interrupted or self._has_deadline)
            self._processes.close(interrupted=interrupted)
            if self._dask:
                self._dask.close(interrupted=interrupted)

    @property
    def size(self) -> int:
        """How many tasks run at once."""
        if isinstance(self._backend, DaskBackend):
            return self._backend.size()
        return 1 if self._backend is self._sequential else self._max_tasks

    def choose_backend(
        self, tasks: Sequence[Task], *, times: int = 1, seconds: float = inf
    ) -> None:
        """Choose where to run work that is ``times`` these tasks, and must end in ``seconds``."""
        work, longest = times * sum(task.cost for task in tasks), max(task.cost for task in tasks)
        self._uses_gpus = any(task.prepared.gpus is not None for task in tasks) and bool(self._gpus)
        if not (self._uses_gpus or self._dask):
            self._report_no_gpu(tasks)
        self._has_deadline |= seconds < inf
        worth_a_process = any(task.prepared.worth_a_process for task in tasks)
        thread_safe = all(task.is_thread_safe for task in tasks)
        light = work < _LITTLE_WORK or (longest < _SHORT_FIT and self._max_tasks <= _MOST_THREADS)
        # Only a process can be stopped.
        may_overrun = worth_a_process and (
            work > seconds / 5 or (seconds < inf and not thread_safe)
        )
        serial = self._max_tasks == 1 or (len(tasks) * times == 1 and longest < _SHORT_FIT)
        if self._dask and worth_a_process:
            self._backend = self._dask
        elif serial and not (may_overrun and self._may_spawn):
            self._backend = self._sequential
        elif self._may_spawn and worth_a_process and (may_overrun or not (thread_safe and light)):
            self._backend = self._processes
        else:
            self._backend = self._threads if thread_safe else self._sequential

    def step(self, tasks: Iterable[Task], timeout: float = inf) -> list[tuple[Task, Outcome]]:
        """Start the first of ``tasks`` that there is room for, and return what then ends first.

        Those that are already running are passed over. The answer may be empty.
        """
        for one in self._allocate(task for task in tasks if task.key not in self._running):
            self._hold_process_settings()
            submitted = time.monotonic()
            future = one.backend.submit(one.task, one.n_threads, one.device)
            self._running[one.task.key] = _Running(one, future, submitted)
        # Now and then, so that Ctrl-C is seen on any system and new Dask workers get work.
        wait([one.future for one in self._running.values()], min(timeout, 1.0), FIRST_COMPLETED)
        ended = [one for one in self._running.values() if one.future.done()]
        outcomes = [(one.allocation.task, self._collect(one)) for one in ended]
        return [(task, outcome) for task, outcome in outcomes if outcome is not None]

    def elapsed(self, task: Task) -> float | None:
        """For how long a task has been running, if it is."""
        if (one := self._running.get(task.key)) is None:
            return None
        started = one.allocation.backend.started(one.future, one.submitted)
        return time.monotonic() - started

    def cancel(self, tasks: Iterable[Task]) -> None:
        """Give up on those of ``tasks`` that are running."""
        for task in tasks:
            if one := self._running.pop(task.key, None):
                one.allocation.backend.cancel(one.future)

    def cancel_all(self) -> None:
        self.cancel([one.task for one in self._allocations])

    @property
    def _allocations(self) -> list[_Allocation]:
        return [one.allocation for one in self._running.values()]

    @cached_property
    def _gpus(self) -> Sequence[str]:
        return visible_gpus()

    def _report_no_gpu(self, tasks: Sequence[Task]) -> None:
        if names := {task.name for task in tasks if task.prepared.asks_for_gpu} - self._without_gpu:
            notice(
                f"No GPU was found for {some(sorted(map(repr, names)))}, so the fits share the "
                "CPU's cores. If there is one, list it in CUDA_VISIBLE_DEVICES."
            )
            self._without_gpu |= names

    def _allocate(self, tasks: Iterable[Task]) -> Iterator[_Allocation]:
        """The tasks to start now. The caller starts each before it asks for the next."""
        if self._exclusive.keys() & self._running.keys():
            return
        size, held = self.size, [one.cores for one in self._allocations if one.cores]
        cores = size if self._backend is self._dask else max(self._cores, size)
        free = cores - sum(held)
        room = min(free, size - len(held))
        shares_gpus = self._uses_gpus and self._backend is self._processes
        chosen: list[Task] = []
        for task in tasks:
            if len(chosen) >= room and not shares_gpus:
                break
            if not self._backend.accepts(task):
                self._exclusive[task.key] = self._sequential
            if backend := self._exclusive.get(task.key):
                if not (self._running or chosen):
                    yield _Allocation(task, backend, 1 if backend is self._dask else self._cores)
                break
            if shares_gpus and task.prepared.gpus is not None:
                if allocation := self._on_gpu(task, task.prepared.gpus):
                    yield allocation
            elif len(chosen) < room:
                chosen.append(task)
        for task in chosen:
            yield _Allocation(task, self._backend, self._threads_for(task, free // len(chosen)))

    def _threads_for(self, task: Task, share: int) -> int:
        if self._backend is self._dask:
            return 1
        if self._backend is self._threads and task.prepared.sets_global_threads:
            # Fits that share their process's thread count get the same, or they would take turns.
            for other in self._allocations:
                if other.task.prepared.sets_global_threads:
                    return other.n_threads
        return share

    def _on_gpu(self, task: Task, named: Sequence[int]) -> _Allocation | None:
        """The GPUs that a task names, or any one if it names none, unless they are taken."""
        taken = {gpu for one in self._allocations for gpu in one.gpus}
        free = [gpu for gpu in range(len(self._gpus)) if gpu not in taken]
        gpus = named or free[:1]
        if not gpus or not taken.isdisjoint(gpus):
            return None
        device = ",".join(self._gpus) if named else self._gpus[gpus[0]]
        return _Allocation(task, self._processes, 1, gpus, device)

    def _hold_process_settings(self) -> None:
        """Warning filters and BLAS limits belong to the process.

        Held here too, they are put back as they were, whatever order the threads finish in.
        """
        if self._process_settings is None:
            self._process_settings = ExitStack()
            self._process_settings.enter_context(capture_warnings())
            self._process_settings.enter_context(thread_pools().limit(limits=1))

    def _collect(self, one: _Running) -> Outcome | None:
        """A finished task's outcome, or None if it is to be tried again on its own."""
        task, backend = one.allocation.task, one.allocation.backend
        del self._running[task.key]
        try:
            outcome = backend.outcome(one.future, task)
        except BrokenExecutor:
            # Alone it has all the memory, and a cluster has had its tables sent again.
            if task.key in self._exclusive:
                return _WORKER_DIED
            self._exclusive[task.key] = backend
            return None
        if outcome is None:
            self._exclusive[task.key] = self._sequential
        return outcome


def count_cores(n_jobs: int | None) -> int:
    """How many cores ``n_jobs`` means. As in scikit-learn, -1 is all of them and None is one."""
    if n_jobs == 0:
        raise KstackError("n_jobs=0 leaves no core to work on. Use -1 for all of them.")
    n_jobs = n_jobs or 1
    return n_jobs if n_jobs > 0 else max(1, int(cpu_count()) + 1 + n_jobs)


def count_workers(n_jobs: int | None) -> int:
    """How many fits scikit-learn would run at once, under any ``joblib.parallel_config``."""
    return int(effective_n_jobs(n_jobs))


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as ``CUDA_VISIBLE_DEVICES`` names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    # Asking a CUDA library would take memory on a device for as long as this process lives.
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return [] if answer.returncode else answer.stdout.split()
