"""Tasks: each is one fit of a member, on one target, seed and fold, under its cache key."""

import linecache
import os
import random
import re
import secrets
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

from kstack._typing import FitInfo, Rows
from kstack.data.folds import Folds
from kstack.engine.fingerprint import (
    Digests,
    Fingerprint,
    UnreadableError,
    digest,
    fingerprint,
    fold_key,
    key_parts,
    library_of,
    versions_above_one,
)
from kstack.engine.reads import file_digest
from kstack.engine.tracing import Trace
from kstack.exceptions import KstackError
from kstack.members.base import FoldContext, FoldResult, Prepared
from kstack.members.introspection import iter_estimators, parameters

#: The parameters that name a file for a library to write, as CatBoost's output_borders does.
_OUTPUT_PARAMETERS = re.compile(r"(^|_)(output|out|snapshot|log|plot)(_|$)")
#: The categories of the warnings that the running task has raised.
_warnings: ContextVar[list[type[Warning]]] = ContextVar("warnings")


@dataclass(frozen=True)
class RunContext:
    """What all the tasks of one run have in common."""

    #: None leaves all seeding to the user.
    seed: int | None
    keep_models: bool = False
    digests: Digests = field(default_factory=Digests)
    sklearn_config: dict[str, Any] = field(default_factory=sklearn.get_config)
    #: On the system's clock.
    started: float = field(default_factory=time.time)
    #: All that the user's code has read in this process so far, in fits that failed too.
    reads: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """One fit. Tasks with equal keys give equal results, so members that are alike share them."""

    key: str
    #: The member's name.
    name: str
    prepared: Prepared
    #: Of the member's ``spec``, or None if that cannot be fingerprinted.
    fingerprint: Fingerprint | None
    #: The files that the member's parameters name.
    files: Sequence[Path]
    context: RunContext
    train: Rows
    valid: Rows
    #: The number of the split, or None for a refit on all rows.
    index: int | None
    #: Which of the member's seeds it is, from 0.
    repeat: int
    #: Whether the fitted model is wanted, and not only its predictions.
    keep_model: bool
    #: The tasks that must finish first, and then their `FoldResult.info`, such as best rounds.
    deps: Sequence["Task"] = ()
    upstream: Sequence[FitInfo] = ()
    #: What a refit depends on that the keys of its folds do not.
    refit_parts: Sequence[object] = ()

    def with_upstream(self, results: Mapping[str, FoldResult]) -> "Task":
        """The task ready to run, now that its dependencies are among ``results``."""
        return replace(self, upstream=[results[task.key].info for task in self.deps])

    @property
    def cache_key(self) -> str:
        """Where its result is stored. That also depends on ``upstream``."""
        return _refit_key(self.deps, self.upstream, self.refit_parts) if self.deps else self.key

    @cached_property
    def cost(self) -> float:
        return self.prepared.cost(len(self.train))

    @property
    def runs_user_code(self) -> bool:
        return self.fingerprint is None or bool(self.fingerprint.code)

    @property
    def is_thread_safe(self) -> bool:
        """Whether it can run in a thread beside others, with the same result as alone."""
        member = self.prepared
        return (
            member.suits_threads and member.gpus is None and not _uses_global_rng(self.fingerprint)
        )


class MemberTasks:
    """The tasks of one member: for each seed and target, one for each fold, and any refit.

    Parameters
    ----------
    name : str
    prepared : list of Prepared
        One for each target.
    folds : Folds
    context : RunContext
    by_split : list of list of Prepared, optional
        What each split fits instead of ``prepared``, which then serves only a refit.
    indices : list of int, optional
        The number of each split, if they do not count up from 0.
    """

    def __init__(
        self,
        name: str,
        prepared: Sequence[Prepared],
        folds: Folds,
        context: RunContext,
        *,
        by_split: Sequence[Sequence[Prepared]] = (),
        indices: Sequence[int] = (),
    ) -> None:
        self.name, self.prepared, self.folds = name, prepared, folds
        self._context = context
        self._by_split = by_split or [prepared] * len(folds)
        self._indices = indices or range(len(folds))
        self.files = _named_files(prepared[0].spec)
        self.fingerprint: Fingerprint | None = None
        #: Why the member cannot be cached, if it cannot.
        self.unreadable: str | None = None
        by_target = [dict.fromkeys(same) for same in zip(prepared, *by_split, strict=True)]
        self._key_parts: dict[Prepared, dict[str, Any]] = {}
        try:
            fingerprints = [fingerprint(one.spec) for one in prepared]
            for of_spec, same_target in zip(fingerprints, by_target, strict=True):
                for one in same_target:
                    parts = key_parts(one, of_spec, context.digests, context.sklearn_config)
                    self._key_parts[one] = parts
            self.fingerprint = fingerprints[0]
        except UnreadableError as error:
            self.unreadable = str(error)
            self._key_parts = {
                one: {"unique": secrets.token_hex()} for same in by_target for one in same
            }
        self._splits = [[context.digests(rows) for rows in split] for split in folds.splits]
        self._seeds = [self._seeds_of(repeat) for repeat in range(self.n_seeds)]
        #: By target, then split.
        self._versions = [
            [versions_above_one(one, train, valid) for train, valid in folds.splits]
            for one in prepared
        ]
        #: By seed, then target: the task of each split, followed by any refit.
        self.by_seed = [
            [self._make_tasks(target, repeat) for target in range(len(prepared))]
            for repeat in range(self.n_seeds)
        ]

    @property
    def n_seeds(self) -> int:
        return self.prepared[0].n_seeds

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for repeat in range(self.n_seeds) for task in self.tasks_of_seed(repeat)]

    def tasks_of_seed(self, repeat: int) -> list[Task]:
        return [task for tasks in self.by_seed[repeat] for task in tasks]

    @property
    def may_read(self) -> bool:
        """Whether it names a file, or the user's code in it seems to read one or a variable."""
        return bool(self.files) or (self.fingerprint is not None and self.fingerprint.may_read)

    def key_summary(self) -> dict[str, Any]:
        """A digest of each thing that its keys depend on, to tell later which one has changed."""
        numerics = [versions for by_split in self._versions for versions in by_split]
        return {
            **self._key_parts[self.prepared[0]],
            "data": digest([one["data"] for one in self._key_parts.values() if "data" in one]),
            "folds": digest(self._splits),
            "seeds": self._seeds,
            "numerics": {kind: number for one in numerics for kind, number in one.items()},
        }

    def _seeds_of(self, repeat: int) -> list[int | None]:
        seed = self._context.seed
        if seed is None:
            return []
        global_seed = seed + repeat if _uses_global_rng(self.fingerprint) else None
        return [*self.prepared[0].seeds(seed, repeat), global_seed]

    def _make_tasks(self, target: int, repeat: int) -> list[Task]:
        member, keep_models = self.prepared[target], self._context.keep_models
        tasks = []
        for position, (train, valid) in enumerate(self.folds.splits):
            prepared, index = self._by_split[position][target], self._indices[position]
            key = fold_key(
                self._key_parts[prepared],
                [*self._seeds[repeat], index] if member.sees_index else self._seeds[repeat],
                self._splits[position],
                self._versions[target][position],
            )
            tasks.append(
                Task(
                    key=key,
                    name=self.name,
                    prepared=prepared,
                    fingerprint=self.fingerprint,
                    files=self.files,
                    context=self._context,
                    train=train,
                    valid=valid,
                    index=index,
                    repeat=repeat,
                    keep_model=keep_models and not member.refit,
                )
            )
        if not member.refit:
            return tasks
        parts: list[object] = [] if member.refit_factor == 1 else [member.refit_factor]
        if any(self._key_parts[task.prepared] != self._key_parts[member] for task in tasks):
            parts.append(self._key_parts[member])
        refit = replace(
            tasks[0],
            key=_refit_key(tasks, [], parts),
            refit_parts=parts,
            prepared=member,
            train=self.folds.rows,
            valid=self.folds.rows[:0],
            index=None,
            keep_model=keep_models,
            deps=tasks if member.refit_needs_folds else (),
        )
        return [*tasks, refit]


def _refit_key(folds: Sequence[Task], upstream: Sequence[FitInfo], parts: Sequence[object]) -> str:
    return digest("refit", [task.key for task in folds], upstream, *parts)


def _uses_global_rng(of_spec: Fingerprint | None) -> bool:
    """Whether a fit may draw from global generators, as the user's code and torch's layers may."""
    return of_spec is None or bool(of_spec.code) or "torch" in of_spec.libraries


def _named_files(spec: Any) -> list[Path]:
    """The existing files that a fit parameter, or a parameter of a library's estimator, names.

    Libraries open these in compiled code, as they do a warm start that is given as a path.
    """
    options = list(getattr(spec, "fit_params", {}).items())
    for part in iter_estimators(getattr(spec, "estimator", None)):
        if library_of(type(part).__module__):
            options += (parameters(part) or {}).items()
    paths = [
        os.path.expanduser(value)  # noqa: PTH111
        for name, value in options
        if isinstance(value, str | Path) and not _OUTPUT_PARAMETERS.search(name)
    ]
    # Unlike pathlib's, these functions take any text.
    return [Path(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113


@dataclass(frozen=True)
class Failure:
    """Why a task failed, as text, since not every exception can leave a worker."""

    cause: str
    traceback: str = ""
    #: The file, the line number and the function where the user's own code was last running.
    location: tuple[str, int, str] | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = "" if isinstance(error, KstackError) else f"{type(error).__name__}: "
        cause = " ".join([f"{kind}{error}".strip(), *getattr(error, "__notes__", ())])
        location = None
        for frame, line in traceback.walk_tb(error.__traceback__):
            code, module = frame.f_code, frame.f_globals.get("__name__")
            # Compiled and generated code has frames of no module.
            if module is not None and library_of(module) is None:
                location = code.co_filename, line, code.co_name
        return cls(cause, "".join(traceback.format_exception(error)), location)

    def describe(self) -> str:
        """The cause and the user's line. A worker could not look up the line of a notebook."""
        if self.location is None:
            return self.cause
        file, line, function = self.location
        source = linecache.getline(file, line).strip()
        return f'{self.cause}\n  File "{file}", line {line}, in {function}\n    {source}'.rstrip()


Outcome: TypeAlias = FoldResult | Failure


def run_task(task: Task, n_threads: int, *, in_thread: bool = False) -> Outcome:
    """Fit a task, in any thread or process.

    A thread may outlive its run, so it leaves the process's settings for the pool to put back.
    """
    context = task.context
    fold = FoldContext(
        train=task.train,
        valid=task.valid,
        index=task.index,
        seed=context.seed or 0,
        repeat=task.repeat,
        n_threads=n_threads,
        upstream=task.upstream,
    )
    warned: list[type[Warning]] = []
    _warnings.set(warned)
    trace = None
    try:
        with ExitStack() as stack:
            if not in_thread:
                stack.enter_context(capture_warnings())
                stack.enter_context(thread_pools().limit(limits=n_threads))
            stack.enter_context(sklearn.config_context(**context.sklearn_config))
            if _uses_global_rng(task.fingerprint) and context.seed is not None:
                stack.enter_context(_global_seed(context.seed + task.repeat))
            if task.runs_user_code:
                stack.enter_context(_torch_threads(n_threads))
            reads = {f"file:{path}": file_digest(path) for path in task.files} or None
            if task.runs_user_code:
                trace = Trace(
                    task.fingerprint.memoized if task.fingerprint else (), context.started
                )
                stack.enter_context(trace)
            start = time.perf_counter()
            result = task.prepared.fit(fold)
    except Exception as error:  # noqa: BLE001
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        return Failure.of(error)
    finally:
        if trace:
            context.reads.update(trace.reads)
    seconds = time.perf_counter() - start
    if any(issubclass(category, ConvergenceWarning) for category in warned):
        result.info["converged"] = False
    if trace:
        reads = _inherited_reads(task, trace.reads) | trace.reads | (reads or {})
    model = result.model if task.keep_model else None
    return replace(result, seconds=seconds, model=model, reads=reads)


def _inherited_reads(task: Task, traced: Mapping[str, str]) -> dict[str, str]:
    """What other fits have read, if one may have left it in a global that this task's code uses."""
    others = {name: found for name, found in task.context.reads.items() if name not in traced}
    try:
        return others if others and fingerprint(task.prepared.spec) != task.fingerprint else {}
    except UnreadableError:
        return others


@contextmanager
def capture_warnings() -> Iterator[None]:
    """Keep libraries' warnings off the screen, and tell the running task of them instead."""
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("always", ConvergenceWarning)
        # scikit-learn's networks answer Ctrl-C with this, and would be cached half trained.
        warnings.filterwarnings("error", "Training interrupted by user")
        warnings.showwarning = lambda message, category, *_, **__: _warnings.get([]).append(
            category
        )
        yield


def thread_pools() -> ThreadpoolController:
    """The controller of the BLAS and OpenMP libraries that are loaded."""
    return _controller(len(sys.modules))


@lru_cache(maxsize=1)
def _controller(n_modules: int) -> ThreadpoolController:
    # Finding the thread pools takes milliseconds, and only an import can add one.
    return ThreadpoolController()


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


@contextmanager
def _torch_threads(n_threads: int) -> Iterator[None]:
    """torch keeps a thread count of its own, beside OpenMP's."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
