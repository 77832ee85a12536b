"""One unit of work: a member, a target, a seed and a fold. It runs in any thread or process."""

import random
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

from kstack.engine.parcel import Parcel
from kstack.messages import KstackError
from kstack.problem.job import Fit, Job
from kstack.problem.types import Rows

_warnings: ContextVar[list[type[Warning]]] = ContextVar("warnings")


@dataclass(frozen=True, eq=False)
class Unit:
    """One fit."""

    key: str
    member: str
    job: Job
    parcel: Parcel
    #: The number of the split, or None for a refit on all rows.
    fold: int | None
    train: Rows
    valid: Rows
    seed: int
    repeat: int
    #: For a refit, what the fits of its folds found out.
    folds: Sequence[dict[str, Any]] = ()

    def __getstate__(self) -> dict[str, Any]:
        # The recipe travels in the parcel, which keeps the user's code as it is in this process.
        return {**vars(self), "job": replace(self.job, recipe=None)}


@dataclass(frozen=True)
class Failure:
    """Why a fit failed, as text, since not every exception can leave a worker."""

    cause: str
    traceback: str


def perform(unit: Unit, threads: int) -> tuple[str, Fit | Failure | None]:
    """Fit a unit. None means that this worker cannot run the caller's version of the code."""
    seen: list[type[Warning]] = []
    _warnings.set(seen)
    try:
        with quietly():
            recipe = unit.parcel.open()
            if recipe is None:
                return unit.key, None
            job = replace(unit.job, recipe=recipe)
            seeded = (
                _global_seed(unit.seed + unit.repeat) if unit.parcel.own_code else nullcontext()
            )
            with limit_threads(threads), seeded:
                start = time.perf_counter()
                fit = job.fit(unit.train, unit.valid, unit.seed, unit.repeat, threads, unit.folds)
    except Exception as error:  # noqa: BLE001
        kind = "" if isinstance(error, KstackError) else f"{type(error).__name__}: "
        return unit.key, Failure(f"{kind}{error}".strip(), traceback.format_exc())
    if any(issubclass(category, ConvergenceWarning) for category in seen):
        fit.details["converged"] = False
    return unit.key, replace(fit, seconds=time.perf_counter() - start)


@contextmanager
def quietly() -> Iterator[None]:
    """Keep libraries' warnings off the screen, and tell the running unit of them instead.

    The filters belong to the process. So where units share one, the caller holds this open
    too, and puts the user's filters back whatever order the threads finish in.
    """
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("always", ConvergenceWarning)
        warnings.showwarning = lambda message, category, *_, **__: _warnings.get([]).append(
            category
        )
        yield


def limit_threads(threads: int) -> Any:
    """A context in which BLAS and OpenMP use at most ``threads``."""
    return _controller(len(sys.modules)).limit(limits=threads)


@lru_cache(maxsize=1)
def _controller(n_modules: int) -> Any:
    # Finding the thread pools takes milliseconds, and only an import can add one.
    return ThreadpoolController()


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """Seed the generators that the user's own code may draw from, and then put them back."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
