"""Running units side by side, with the cores and GPUs shared out among them."""

import multiprocessing
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, Self

import sklearn
from joblib.parallel import get_active_backend

from kstack.engine.cluster import Cluster
from kstack.engine.devices import visible_gpus
from kstack.engine.processes import Processes
from kstack.engine.unit import Failure, Outcome, Unit, limit_threads, quietly
from kstack.engine.venue import Here, Order, Threads, Venue
from kstack.messages import notice, some

#: Guessed seconds of work in all that do not earn back the start of worker processes.
_TRIVIAL = 5.0
#: Guessed seconds of one fit that may be left to end by itself after Ctrl-C, as a thread must be.
_BRIEF = 10.0
#: More threads than this spend their time waiting for the GIL.
_MOST_THREADS = 4
_DIED = Failure(
    "Its worker died, even with nothing else running. It crashed, or ran out of memory."
)


@dataclass(frozen=True)
class _Task:
    unit: Unit
    venue: Venue
    future: Future[Any]
    #: The cores and GPUs that it holds.
    cores: int
    gpus: Sequence[int]
    asked: float


class Pool:
    """The workers of one run, open for the length of a ``with`` block.

    ``width`` is the most units to run at once, if that is fewer than ``cores``.
    """

    def __init__(self, cores: int, width: int | None = None) -> None:
        self._cores, self._width = cores, width or cores
        backend = get_active_backend()[0]
        self._cluster = Cluster(backend.client) if hasattr(backend, "client") else None
        # As inside another library's worker, which has asked for no further processes.
        confined = getattr(backend, "supports_sharedmem", False)
        self._may_spawn = not (confined or multiprocessing.current_process().daemon)
        self._here, self._threads, self._processes = Here(), Threads(), Processes()
        self._venue: Venue = self._here
        self._any_gpu = self._hurried = False
        #: The members that have been told that there is no GPU.
        self._without_gpu: set[str] = set()
        self._tasks: dict[str, _Task] = {}
        #: The units that must run with no other, and where.
        self._solo: dict[str, Venue] = {}
        self._held = ExitStack()
        self._holding = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._held:
            self.stop_all()
            self._threads.close(interrupted=kind is KeyboardInterrupt or self._hurried)
            for venue in filter(None, (self._processes, self._cluster)):
                venue.close(interrupted=kind is KeyboardInterrupt)

    @property
    def size(self) -> int:
        """How many units run at once."""
        if isinstance(self._venue, Cluster):
            return self._venue.size()
        return 1 if self._venue is self._here else self._width

    def expect(self, units: Sequence[Unit], *, times: int = 1, seconds: float = inf) -> None:
        """Choose where to run work that is ``times`` these units, and must end in ``seconds``."""
        work, longest = times * sum(u.cost for u in units), max(u.cost for u in units)
        travels = any(unit.job.travels for unit in units)
        self._any_gpu = any(unit.job.gpus is not None for unit in units) and bool(self._gpus)
        if not (self._any_gpu or self._cluster):
            self._report_no_gpu(units)
        self._hurried |= seconds < inf
        sharing = all(unit.shares_a_process for unit in units)
        light = work < _TRIVIAL or (longest < _BRIEF and self._width <= _MOST_THREADS)
        # Only a process can be stopped.
        urgent = travels and (work > seconds / 5 or (seconds < inf and not sharing))
        serial = self._width == 1 or (len(units) * times == 1 and longest < _BRIEF)
        if self._cluster and travels:
            self._venue = self._cluster
        elif serial and not (urgent and self._may_spawn):
            self._venue = self._here
        elif self._may_spawn and travels and (urgent or not (sharing and light)):
            self._venue = self._processes
        else:
            self._venue = self._threads if sharing else self._here

    def step(self, waiting: Iterable[Unit], timeout: float = inf) -> list[tuple[Unit, Outcome]]:
        """Start the first of ``waiting`` that there is room for, and return what then ends first.

        Those that are already running are passed over. The answer may be empty.
        """
        self._start(unit for unit in waiting if unit.key not in self._tasks)
        # Now and then, so that Ctrl-C is seen on any system and new Dask workers get work.
        wait([task.future for task in self._tasks.values()], min(timeout, 1.0), FIRST_COMPLETED)
        ended = [task for task in self._tasks.values() if task.future.done()]
        outcomes = [(task.unit, self._collect(task)) for task in ended]
        return [(unit, outcome) for unit, outcome in outcomes if outcome is not None]

    def elapsed(self, unit: Unit) -> float | None:
        """For how long a unit has been running, if it is."""
        task = self._tasks.get(unit.key)
        began = None if task is None else task.venue.began(task.future, task.asked)
        return None if began is None else time.monotonic() - began

    def stop(self, units: Iterable[Unit]) -> None:
        """Give up on those of ``units`` that are running."""
        for unit in units:
            if task := self._tasks.pop(unit.key, None):
                task.venue.stop(task.future)

    def stop_all(self) -> None:
        self.stop([task.unit for task in self._tasks.values()])

    @cached_property
    def _gpus(self) -> Sequence[str]:
        return visible_gpus()

    def _report_no_gpu(self, units: Sequence[Unit]) -> None:
        if members := {unit.member for unit in units if unit.job.asks_for_gpu} - self._without_gpu:
            notice(
                f"No GPU was found for {some(sorted(map(repr, members)))}, so the fits share the "
                "CPU's cores. If there is one, list it in CUDA_VISIBLE_DEVICES."
            )
            self._without_gpu |= members

    def _start(self, waiting: Iterable[Unit]) -> None:
        if self._solo.keys() & self._tasks.keys():
            return
        size, tasks = self.size, self._tasks.values()
        cores = size if self._venue is self._cluster else max(self._cores, size)
        free = cores - sum(task.cores for task in tasks)
        room = min(free, size - sum(task.cores > 0 for task in tasks))
        shares_gpus = self._any_gpu and self._venue is self._processes
        chosen: list[Unit] = []
        for unit in waiting:
            if len(chosen) >= room and not shares_gpus:
                break
            if self._venue in (self._processes, self._cluster) and not unit.parcel.pack():
                self._solo[unit.key] = self._here
            if venue := self._solo.get(unit.key):
                if not (self._tasks or chosen):
                    self._launch(unit, venue, self._cores)
                break
            if shares_gpus and unit.job.gpus is not None:
                self._launch_on_gpu(unit, unit.job.gpus)
            elif len(chosen) < room:
                chosen.append(unit)
        for unit in chosen:
            self._launch(unit, self._venue, self._threads_for(unit, free // len(chosen)))

    def _threads_for(self, unit: Unit, share: int) -> int:
        """Fits that share their process's thread count get the same, or they would take turns."""
        if self._venue is not self._threads or not unit.job.sets_global_threads:
            return share
        beside = (task for task in self._tasks.values() if task.unit.job.sets_global_threads)
        return next((task.cores for task in beside), share)

    def _launch_on_gpu(self, unit: Unit, named: Sequence[int]) -> None:
        """Start a unit if the GPUs that it names are free, or any one if it names none."""
        taken = {gpu for task in self._tasks.values() for gpu in task.gpus}
        free = [gpu for gpu in range(len(self._gpus)) if gpu not in taken]
        if (held := named or free[:1]) and taken.isdisjoint(held):
            device = ",".join(self._gpus) if named else self._gpus[held[0]]
            self._launch(unit, self._processes, 1, held, device)

    def _launch(
        self,
        unit: Unit,
        venue: Venue,
        threads: int,
        gpus: Sequence[int] = (),
        device: str | None = None,
    ) -> None:
        if not self._holding:
            # Warning filters and BLAS limits belong to the process. Held here too, they are put
            # back as they were, whatever order the threads finish in.
            self._held.enter_context(quietly())
            self._held.enter_context(limit_threads(1))
            self._holding = True
        threads, asked = 1 if venue is self._cluster else threads, time.monotonic()
        future = venue.start(Order(unit, threads, sklearn.get_config(), device))
        self._tasks[unit.key] = _Task(unit, venue, future, 0 if gpus else threads, gpus, asked)

    def _collect(self, task: _Task) -> Outcome | None:
        """A finished unit's outcome, or None if it is to be tried again on its own."""
        key = task.unit.key
        del self._tasks[key]
        try:
            outcome = task.venue.outcome(task.future, task.unit)
        except BrokenExecutor:
            # Alone it has all the memory, and a cluster has had its tables sent again.
            if key in self._solo:
                return _DIED
            self._solo[key] = task.venue
            return None
        if outcome is None:
            self._solo[key] = self._here
        return outcome
