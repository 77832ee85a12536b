"""One unit of work: a member, a target, a seed and a fold. It runs in any thread or process."""

import random
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning

from kstack.engine.devices import thread_pools
from kstack.engine.parcel import Parcel
from kstack.engine.reads import Reads, TracedFit, file_digest
from kstack.engine.tracing import Trace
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
    #: None leaves all seeding to the user.
    seed: int | None
    repeat: int
    #: Whether the fitted model is wanted, and not only its predictions.
    keep: bool
    #: For a refit, what the fits of its folds found out.
    folds: Sequence[dict[str, Any]] = ()
    #: On the system's clock.
    run_began: float | None = None
    #: `Session.reads`. A worker needs none, since it only runs code that is as it was keyed.
    run_reads: dict[str, str] = field(default_factory=dict)

    @cached_property
    def cost(self) -> float:
        return self.job.cost(len(self.train))

    @cached_property
    def shares_a_process(self) -> bool:
        """Whether it can run in a thread beside others, with the same result as alone."""
        return self.job.suits_threads and not self.parcel.draws_globally and self.job.gpus is None

    def __getstate__(self) -> dict[str, Any]:
        # The recipe travels in the parcel, which keeps the user's code as it is in this process.
        job = replace(self.job, recipe=None)
        shares = self.shares_a_process
        return {**vars(self), "job": job, "shares_a_process": shares, "run_reads": {}}


@dataclass(frozen=True)
class Failure:
    """Why a fit failed, as text, since not every exception can leave a worker."""

    cause: str
    traceback: str = ""


Outcome: TypeAlias = Fit | Failure


def perform(
    unit: Unit, threads: int, config: dict[str, Any], *, in_thread: bool = False
) -> Outcome | None:
    """Fit a unit under scikit-learn's ``config``.

    A thread may outlive its run, so it leaves the process's settings for the pool to put back.
    None means that this worker cannot run the caller's version of the code.
    """
    seen: list[type[Warning]] = []
    _warnings.set(seen)
    try:
        with ExitStack() as context:
            context.enter_context(nullcontext() if in_thread else quietly())
            context.enter_context(sklearn.config_context(**config))
            if (recipe := unit.parcel.open()) is None:
                return None
            trace = Trace(unit.parcel.memoized, unit.run_began)
            job, seed, limit = replace(unit.job, recipe=recipe), unit.seed, limit_threads(threads)
            context.enter_context(nullcontext() if in_thread else limit)
            if unit.parcel.draws_globally and seed is not None:
                context.enter_context(_global_seed(seed + unit.repeat))
            named = {f"file:{path}": file_digest(path) for path in unit.parcel.files}
            if unit.parcel.own_code:
                context.callback(lambda: unit.run_reads.update(trace.reads))
                context.enter_context(trace)
            start = time.perf_counter()
            fit = job.fit(unit.train, unit.valid, seed or 0, unit.repeat, threads, unit.folds)
    except Exception as error:  # noqa: BLE001
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        kind = "" if isinstance(error, KstackError) else f"{type(error).__name__}: "
        return Failure(f"{kind}{error}".strip(), traceback.format_exc())
    if any(issubclass(category, ConvergenceWarning) for category in seen):
        fit.details["converged"] = False
    fit = replace(fit, seconds=time.perf_counter() - start, model=fit.model if unit.keep else None)
    if unit.parcel.own_code:
        return TracedFit(**vars(fit), reads=_shared_reads(unit, trace.reads) | trace.reads | named)
    return TracedFit(**vars(fit), reads=named) if named else fit


def _shared_reads(unit: Unit, own: Reads) -> dict[str, str]:
    """What other fits have read, if one may have left it in a global that this unit's code uses."""
    others = {name: found for name, found in unit.run_reads.items() if name not in own}
    return others if others and unit.parcel.has_changed() else {}


@contextmanager
def quietly() -> Iterator[None]:
    """Keep libraries' warnings off the screen, and tell the running unit of them instead."""
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("always", ConvergenceWarning)
        # scikit-learn's networks answer Ctrl-C with this, and would be cached half trained.
        warnings.filterwarnings("error", "Training interrupted by user")
        warnings.showwarning = lambda message, category, *_, **__: _warnings.get([]).append(
            category
        )
        yield


def limit_threads(threads: int) -> Any:
    """Hold BLAS and OpenMP to ``threads``, and return a context whose end undoes that."""
    return thread_pools().limit(limits=threads)


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """Seed the generators that the user's own code may draw from, and then put them back."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with _torch_seed(seed):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _torch_seed(seed: int) -> Iterator[None]:
    # Fingerprinting has imported it if the member's code does.
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    # Asking for a GPU's state would start CUDA, for a fit that may not use it.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(seed)
        yield
