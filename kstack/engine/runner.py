"""The `Runner`: the one loop that runs tasks. A `Policy` tells it which to run next."""

import sys
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from kstack.data.dataset import Dataset
from kstack.engine.cache import Cache, DamagedError
from kstack.engine.fingerprint import Digests, UnreadableError, describe_changes, digest
from kstack.engine.pool import Pool
from kstack.engine.reads import ReadChecker, Reads, describe
from kstack.engine.tasks import Failure, MemberTasks, Outcome, RunContext, Task
from kstack.members.base import FoldResult
from kstack.messages import count, notice

#: Two fits agree if they differ by less than this share of their largest prediction.
_ROUNDING = 1e-5
#: The purpose under which the cache notes the fits that serve nesting and pseudo-labels.
_FURTHER = "further fits"


class Policy(ABC):
    """Decides which tasks run next, and when to stop."""

    #: The most seconds to wait for a task before asking `next_tasks` again.
    timeout = inf

    @abstractmethod
    def start(self) -> int:
        """Have the pool choose a backend. Return the number of fits for the progress bar."""

    @abstractmethod
    def next_tasks(self) -> Iterable[Task] | None:
        """The tasks to run now or to keep running, the most urgent first. None ends the run.

        The runner passes over any that wait for their dependencies.
        """

    def done(self, tasks: Sequence[Task]) -> None:
        """Take note that some tasks have finished, were found in the cache, or are not needed."""
        return


class Runner:
    """Looks tasks up in the store, runs the others in the pool, and stores each result at once.

    Members that are alike share their task keys, and so their results and their failures.
    """

    def __init__(
        self, pool: Pool, store: "ResultStore", context: RunContext, progress: "Progress"
    ) -> None:
        self.pool, self.store, self.context, self.progress = pool, store, context, progress
        self.clear()

    def clear(self) -> None:
        """Forget all tasks and results, which frees their memory."""
        #: By task key.
        self.results: dict[str, FoldResult] = {}
        #: The keys of those results that were fitted in this run.
        self.fitted: set[str] = set()
        self.failures: dict[MemberTasks, tuple[Task, Failure]] = {}
        #: All that the user's code read for the results.
        self.reads: dict[str, str] = {}
        #: The tasks that must be fitted and can be, by key.
        self._ready: dict[str, Task] = {}
        #: The keys of the tasks that wait for their dependencies.
        self._waiting: set[str] = set()
        self._dependents: dict[str, list[tuple[MemberTasks, Task]]] = defaultdict(list)
        #: The members that need each task which is not stored.
        self._needed_by: dict[str, dict[MemberTasks, None]] = defaultdict(dict)

    def add(self, members: Sequence[MemberTasks]) -> None:
        """Take some members' tasks, and load the results that are stored."""
        for member in members:
            self._look_up(member, [task for task in member.tasks if not task.deps])
        for member in members:
            for task in member.tasks:
                if task.deps and not self._release(member, task):
                    self._waiting.add(task.key)
                    self._needed_by[task.key][member] = None
                    for dependency in task.deps:
                        self._dependents[dependency.key].append((member, task))

    def run(self, policy: Policy, title: str = "") -> None:
        """Run the tasks that a policy asks for, until it has no more."""
        with self.progress.bar(title, policy.start()) as bar:
            while (tasks := policy.next_tasks()) is not None:
                ready = (self._ready[task.key] for task in tasks if task.key in self._ready)
                for task, outcome in self.pool.step(ready, policy.timeout):
                    settled = self._record(task, outcome)
                    self.pool.cancel(settled)
                    policy.done(settled)
                    bar.update()
        self.pool.cancel_all()

    def is_pending(self, task: Task) -> bool:
        """Whether a task is still to be fitted, now or after its dependencies."""
        return task.key in self._ready or task.key in self._waiting

    def is_ready(self, task: Task) -> bool:
        """Whether a task is to be fitted, and waits for no other."""
        return task.key in self._ready

    def is_finished(self, task: Task) -> bool:
        return task.key in self.results and not self.is_pending(task)

    def finished_seeds(self, member: MemberTasks) -> int:
        """How many of a member's seeds, from the first on, have all their results."""
        for repeat in range(member.n_seeds):
            if not all(self._has_result(member, task) for task in member.tasks_of_seed(repeat)):
                return repeat
        return member.n_seeds

    def forget(self, member: MemberTasks, keep: Sequence[MemberTasks]) -> None:
        """Free the memory of a member's results, less those that it shares with ``keep``."""
        shared = {task.key for other in keep for task in other.tasks}
        for key in {task.key for task in member.tasks} - shared:
            self.fitted.discard(key)
            self.results.pop(key, None)

    def _has_result(self, member: MemberTasks, task: Task) -> bool:
        """A member that was loaded has its result even while one that is alike waits for a fit."""
        waits = self.is_pending(task) and member in self._needed_by[task.key]
        return task.key in self.results and not waits

    def _look_up(self, member: MemberTasks, tasks: Sequence[Task]) -> None:
        tasks = [task for task in tasks if task.key not in self.fitted]
        stored = self.store.load(member, tasks)
        for task in tasks:
            if task.key in stored:
                self._set_result(task, stored[task.key])
                continue
            self._needed_by[task.key][member] = None
            # Of tasks that are alike, one is fitted: the first, unless another keeps its model.
            other = self._ready.get(task.key)
            if other is None or (task.keep_model and not other.keep_model):
                self._ready[task.key] = task

    def _release(self, member: MemberTasks, task: Task) -> bool:
        """Look a task up if its dependencies have finished, and say whether they have."""
        if not all(map(self.is_finished, task.deps)):
            return False
        self._waiting.discard(task.key)
        self._look_up(member, [task.with_upstream(self.results)])
        return True

    def _record(self, task: Task, outcome: Outcome) -> list[Task]:
        """Take a task's outcome, and return the tasks that are no longer pending."""
        members = list(self._needed_by[task.key])
        self._ready.pop(task.key, None)
        settled = [task]
        if isinstance(outcome, Failure):
            settled += self._fail(members, task, outcome)
        else:
            self._set_result(task, self.store.save(task, members, outcome))
            self.fitted.add(task.key)
        # After a failure too, since a member that is alike may have loaded the same results.
        dependents = [pair for one in settled for pair in self._dependents.pop(one.key, [])]
        for member, dependent in dependents:
            if member not in self.failures:
                self._release(member, dependent)
        return [*settled, *(one for _, one in dependents if not self.is_pending(one))]

    def _set_result(self, task: Task, result: FoldResult) -> None:
        self.results[task.key] = result
        self.reads |= result.reads or {}

    def _fail(self, members: Sequence[MemberTasks], task: Task, failure: Failure) -> list[Task]:
        """Give up on some members, and return their tasks that no other member needs."""
        members = [member for member in members if member not in self.failures]
        self.failures |= dict.fromkeys(members, (task, failure))
        pending = [one for member in members for one in member.tasks if self.is_pending(one)]
        dropped = [
            one for one in pending if self._needed_by[one.key].keys() <= self.failures.keys()
        ]
        for one in dropped:
            self._ready.pop(one.key, None)
            self._waiting.discard(one.key)
        return dropped


class LongestFirst(Policy):
    """Runs all of some tasks. Side by side, the longest go first, so that they end together."""

    def __init__(self, runner: Runner, tasks: Iterable[Task]) -> None:
        self._runner, self._pool = runner, runner.pool
        # Unlike a dict, it finds its first item at once however many have been removed.
        self._pending = OrderedDict((task.key, task) for task in tasks if runner.is_pending(task))
        #: The seconds that each member's last fit took.
        self._seconds: dict[str, float] = {}
        self._size = 1

    def start(self) -> int:
        if tasks := list(self._pending.values()):
            self._pool.choose_backend(tasks)
            self._size = self._pool.size
            tasks.sort(key=lambda task: (not self._runner.is_ready(task), -self._priority(task)))
            self._pending = OrderedDict((task.key, task) for task in tasks)
        return len(tasks)

    def next_tasks(self) -> Iterable[Task] | None:
        if not self._pending:
            return None
        return () if self._should_wait_for_cores() else self._pending.values()

    def done(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._pending.pop(task.key, None)
            if task.key in self._runner.results:
                self._seconds[task.name] = self._runner.results[task.key].seconds

    def _priority(self, task: Task) -> float:
        """One at a time, the order makes no difference, so it stays the user's."""
        return task.cost if self._size > 1 else 0

    def _should_wait_for_cores(self) -> bool:
        """Whether the last few tasks should wait for the running ones, and then share all cores.

        Equal fits end together, so the fifth fold of five would otherwise run on one core of two.
        """
        if len(self._pending) >= 2 * self._size:
            return False
        last, waits = [], []
        for task in filter(self._runner.is_ready, self._pending.values()):
            if (elapsed := self._pool.elapsed(task)) is None:
                last.append(task)
            else:
                waits.append(self._seconds.get(task.name, inf) - elapsed)
        if not waits or not 0 < len(last) <= self._size // 2:
            return False
        if not all(task.prepared.gains_from_threads for task in last):
            return False
        # Twice the threads save about a third of a fit. One that is long overdue is not waited for.
        saved = min(self._seconds.get(task.name, 0.0) for task in last) / 3
        return max(map(abs, waits)) < saved


class ResultStore:
    """The results of earlier runs: those in the cache, and those kept in memory with their models.

    Parameters
    ----------
    cache : Cache or None
    kept : dict
        Results that still have their models, by cache key. New ones are added to it.
    refresh : list of str
        The members to fit again, whatever is stored.
    """

    def __init__(
        self, cache: Cache | None, kept: dict[str, FoldResult], refresh: Collection[str] = ()
    ) -> None:
        self.cache, self._kept, self._refresh = cache, kept, refresh
        #: The members whose kept models do not give the predictions that the cache has.
        self.irreproducible: set[MemberTasks] = set()
        #: For each member, a file or a variable that has changed since a stored fit read it.
        self._changed: dict[MemberTasks, str] = {}
        #: For each member, what its fits in this run have read so far.
        self._reads: dict[MemberTasks, Reads] = {}
        #: The cache key of each task that has been looked up.
        self._cache_keys: dict[str, str] = {}
        #: The cache keys of the results that this run has saved.
        self._saved: set[str] = set()
        #: For each member, the keys of the further fits that this run has needed so far.
        self._further: dict[str, list[str]] = defaultdict(list)

    def load(self, member: MemberTasks, tasks: Sequence[Task]) -> dict[str, FoldResult]:
        """The stored results that still hold for some of a member's tasks, by task key."""
        self._cache_keys |= {task.key: task.cache_key for task in tasks}
        if member.name in self._refresh:
            tasks = [task for task in tasks if task.cache_key in self._saved]
        found, damaged = {}, 0
        for task in tasks:
            try:
                if (result := self._load_kept_or_cached(member, task)) is not None:
                    found[task.key] = result
            except DamagedError:
                damaged += 1
        if damaged:
            notice(
                f"{member.name!r} has {count(damaged, 'damaged fit')} in the cache, to be redone."
            )
        if changed := self._changed.get(member):
            # A fit may have used what another one read, without opening the file itself.
            return {k: one for k, one in found.items() if one.reads is None or changed in one.reads}
        return found

    def save(self, task: Task, members: Sequence[MemberTasks], result: FoldResult) -> FoldResult:
        """Store the new result of a task that some members share. Return the result to use."""
        self._saved.add(task.cache_key)
        if result.reads is not None:
            # A member may hold on to what an earlier fit read.
            self._reads[members[0]] = {**self._reads.get(members[0], {}), **result.reads}
            result = replace(result, reads=self._reads[members[0]])
        if task.keep_model and (stored := self._stored_predictions(task, members)):
            # These predictions may have been scored, exported and built upon, so they stay.
            if not _agree(stored, result):
                self._report_irreproducible(members)
            result = replace(stored, model=result.model)
        elif cache := self._cache_for(members[0]):
            cache.save(task.cache_key, result, task.name)
        if task.keep_model:
            self._kept[task.cache_key] = result
        else:
            self._kept.pop(task.cache_key, None)
        return result

    def cache_miss_reasons(self, member: MemberTasks, *, upper_level: bool) -> list[str]:
        """What has changed since a member of this name was last fitted, in words."""
        cache = self._cache_for(member)
        before = cache.last_run(member.name) if cache else None
        changes = describe_changes(before, member.key_summary(), upper_level) if before else []
        if member in self._changed:
            changes.append(describe(self._changed[member]))
        return changes

    def record_run(self, member: MemberTasks, dataset: Dataset | None, digests: Digests) -> None:
        """Store what a member is in this run, and which fits it uses."""
        if cache := self._cache_for(member):
            summary, before = member.key_summary(), cache.last_run(member.name)
            if before and describe_changes(before, summary, upper_level=False):
                cache.record_use(member.name, _context(member, _FURTHER, dataset, digests), [])
            cache.record_run(member.name, summary | {"keys": self._keys([member])})
            self.record_use([member], "run", dataset, digests)

    def record_further_fits(self, member: MemberTasks, dataset: Dataset, digests: Digests) -> None:
        """Keep some fits for nesting or pseudo-labels from pruning, until the member changes."""
        if cache := self._cache_for(member):
            self._further[member.name] += self._keys([member])
            context = _context(member, _FURTHER, dataset, digests)
            cache.record_use(member.name, context, self._further[member.name])

    def record_use(
        self,
        members: Sequence[MemberTasks],
        purpose: str,
        dataset: Dataset | None,
        digests: Digests,
    ) -> None:
        """Keep some fits from pruning, until the next use for this purpose on the same table."""
        if cache := self._cache_for(members[0]):
            context = _context(members[0], purpose, dataset, digests)
            cache.record_use(members[0].name, context, self._keys(members))

    @cached_property
    def _checker(self) -> ReadChecker:
        return ReadChecker()

    def _keys(self, members: Sequence[MemberTasks]) -> list[str]:
        tasks = [task for member in members for task in member.tasks]
        return [self._cache_keys.get(task.key, task.key) for task in tasks]

    def _cache_for(self, member: MemberTasks) -> Cache | None:
        return None if member.unreadable else self.cache

    def _load_kept_or_cached(self, member: MemberTasks, task: Task) -> FoldResult | None:
        kept, cache = self._kept.get(task.cache_key), self._cache_for(member)
        if kept is not None and self._is_current(member, kept):
            if not (cache and cache.was_refreshed(member.name)):
                return kept
            # Another stack may have refreshed the member since this one kept its models.
            stored = self._load_cached(member, task)
            if stored is not None and _agree(stored, kept):
                return kept
        return None if task.keep_model else self._load_cached(member, task)

    def _load_cached(self, member: MemberTasks, task: Task) -> FoldResult | None:
        cache = self._cache_for(member)
        if cache is None:
            return None
        result = cache.load(task.cache_key, member.name, lambda one: self._is_current(member, one))
        if result is not None and not task.prepared.is_valid_result(result, len(task.valid)):
            raise DamagedError
        return result

    def _is_current(self, member: MemberTasks, result: FoldResult) -> bool:
        """Whether all that a fit read is as it was."""
        if result.reads is None:
            return not member.may_read  # kstack 0.1.0 did not note reads.
        named = (f"file:{path}" for path in member.files)
        appeared = (name for name in named if name not in result.reads)
        if changed := self._checker.first_change(result.reads) or next(appeared, None):
            self._changed[member] = changed
        return changed is None

    def _stored_predictions(self, task: Task, members: Sequence[MemberTasks]) -> FoldResult | None:
        """The cached result of a task that was fitted again only for its model."""
        try:
            stored = [self._load_cached(member, task) for member in members]
        except DamagedError:
            return None
        return None if None in stored else stored[0]

    def _report_irreproducible(self, members: Sequence[MemberTasks]) -> None:
        for member in members:
            if member not in self.irreproducible:
                self.irreproducible.add(member)
                notice(
                    f"{member.name!r} was fitted again to keep its models, and they disagree with "
                    "its cached predictions: something in it is not seeded, or has changed unseen. "
                    "The cached predictions are kept, and predict() uses the new models. To take "
                    f"the new predictions, call run(keep_models=True, refresh=[{member.name!r}])."
                )


@dataclass(frozen=True)
class Progress:
    """Lines and a progress bar, or nothing at all."""

    verbose: bool

    def say(self, text: str) -> None:
        if self.verbose:
            print(text)

    def bar(self, title: str, total: int, unit: str = "fit") -> "tqdm[Any]":
        """A bar made of text, which needs no widgets and so also shows in a saved notebook."""
        notebook = "ipykernel" in sys.modules
        return tqdm(
            desc=title,
            total=total,
            unit=unit,
            # A notebook shows standard error in red, and a log has no use for a bar.
            file=sys.stdout if notebook else sys.stderr,
            disable=not (self.verbose and total and (notebook or sys.stderr.isatty())),
            leave=notebook,
        )


@dataclass(frozen=True)
class Resources:
    """What the user has given runs to work with."""

    #: The first is written to.
    caches: Sequence[Path]
    cores: int
    progress: Progress
    #: The most fits to run at once, if that is fewer than ``cores``.
    max_tasks: int | None = None

    @contextmanager
    def runner(
        self,
        context: RunContext,
        kept: dict[str, FoldResult] | None = None,
        refresh: Collection[str] = (),
    ) -> Iterator[Runner]:
        """Open the cache and the pool. `ResultStore` explains ``kept`` and ``refresh``."""
        with (
            Cache(*self.caches) if self.caches else nullcontext() as cache,
            Pool(self.cores, self.max_tasks) as pool,
        ):
            if cache and refresh:
                cache.refresh(refresh)
            store = ResultStore(cache, {} if kept is None else kept, refresh)
            yield Runner(pool, store, context, self.progress)


def _agree(first: FoldResult, second: FoldResult) -> bool:
    """Whether two fits' predictions are equal to within rounding."""
    return all(
        one.shape == other.shape
        and np.allclose(one, other, rtol=0, atol=_ROUNDING * np.abs(one).max(initial=0))
        for one, other in ((first.valid, second.valid), (first.test, second.test))
    )


def _context(member: MemberTasks, purpose: str, dataset: Dataset | None, digests: Digests) -> str:
    """What names one use of a member's fits: its purpose and its table."""
    table = member.key_summary()["data"] if dataset is None else _dataset_digest(dataset, digests)
    return digest(table, purpose)


def _dataset_digest(dataset: Dataset, digests: Digests) -> str:
    """What tells apart the tables that share a cache."""
    targets = [digests(target.y) for target in dataset.targets]
    try:
        return digest(targets, digests(dataset.X), digests(dataset.X_test))
    except UnreadableError:
        return digest(targets)
