"""The policy under a time limit: members in their order, and then their further seeds."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, inf

from kstack.engine.runner import Policy, Runner
from kstack.engine.tasks import MemberTasks, Task

#: Fits on GPUs take no core, so this many more tasks than cores are offered to the pool.
_MOST_GPUS = 16


@dataclass(eq=False)
class _Seed:
    """One seed of one member, which counts only if all its tasks finish."""

    member: MemberTasks
    repeat: int
    #: The pending tasks, by key.
    folds: OrderedDict[str, Task]
    refits: OrderedDict[str, Task]
    postponed: bool = False

    @property
    def current(self) -> OrderedDict[str, Task]:
        """The pending folds, or once there are none, the pending refits."""
        return self.folds or self.refits

    def first_tasks(self, pool_size: int) -> list[Task]:
        """The tasks that are running or may start."""
        return list(islice(self.current.values(), pool_size + _MOST_GPUS))

    def discard(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self.folds.pop(task.key, None)
            self.refits.pop(task.key, None)


class TimeLimit(Policy):
    """Runs what there is time for. A seed that would overrun is skipped or stopped.

    The cost of one scheduling step does not grow with the number of members or folds.

    Parameters
    ----------
    runner : Runner
    members : list of MemberTasks
        In order of priority.
    deadline : float
        On ``clock``.
    at_least_one : bool, default=False
        Whether one member must finish, however long that takes.
    clock : callable, default=time.monotonic
    """

    timeout = 0.2  # A running fit is judged by how long it has taken so far.

    def __init__(
        self,
        runner: Runner,
        members: Sequence[MemberTasks],
        deadline: float,
        *,
        at_least_one: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._runner, self._pool = runner, runner.pool
        self._deadline, self._clock = deadline, clock
        self._needs_one = at_least_one
        #: For each member, the first seed that was given up on.
        self._dropped: dict[MemberTasks, int] = {}
        #: For each member, the total seconds and the number of its first seed's finished folds.
        self._timings: dict[MemberTasks, tuple[float, int]] = {}
        #: The folds of first seeds that are still to be timed, with their members.
        self._untimed: dict[str, list[tuple[MemberTasks, Task]]] = {}
        #: The least ratio of measured to guessed seconds.
        self._pace = inf
        seeds = [self._seed(member, k) for member in members for k in range(member.n_seeds)]
        seeds = [seed for seed in sorted(seeds, key=lambda s: s.repeat) if self._goes_on(seed)]
        self._first_seeds = deque(seed for seed in seeds if seed.repeat == 0)
        self._later_seeds = deque(seed for seed in seeds if seed.repeat > 0)
        self._active: list[_Seed] = []
        for member in members:
            for task in member.tasks_of_seed(0):
                if task.index is not None:
                    self._untimed.setdefault(task.key, []).append((member, task))
        self.done([task for member in members for task in member.tasks if runner.is_finished(task)])

    def start(self) -> int:
        seeds = (*self._first_seeds, *self._later_seeds)
        tasks = [task for seed in seeds for task in (*seed.folds.values(), *seed.refits.values())]
        if tasks:
            self._pool.choose_backend(tasks, seconds=self._deadline - self._clock())
        return len(tasks)

    def next_tasks(self) -> list[Task] | None:
        earlier = [seed for seed in self._active if self._goes_on(seed)]
        size, work_ahead, self._active = self._pool.size, 0.0, []
        # A seed starts only when a core would otherwise be idle, so as much as can be is known.
        while earlier or (self._has_queue() and len(self._active_tasks(size)) < size):
            seed = earlier.pop(0) if earlier else self._next_seed()
            if seed is None or not self._goes_on(seed):
                continue
            seconds, work = self._projection(seed, work_ahead, size)
            required = self._needs_one and not self._active
            if required or self._clock() + seconds < self._deadline:
                self._active.append(seed)
                work_ahead += work
            else:
                self._drop(seed)
        return self._active_tasks(size) or None

    def done(self, tasks: Sequence[Task]) -> None:
        for seed in self._active:
            seed.discard(tasks)
        for task in tasks:
            if (result := self._runner.results.get(task.key)) is None:
                continue
            for member, fold in self._untimed.pop(task.key, ()):
                total, number = self._timings.get(member, (0.0, 0))
                total, number = total + result.seconds, number + 1
                self._timings[member] = total, number
                self._pace = min(self._pace, total / number / max(fold.cost, 1e-9))

    def _seed(self, member: MemberTasks, repeat: int) -> _Seed:
        seed = _Seed(member, repeat, OrderedDict(), OrderedDict())
        for task in filter(self._runner.is_pending, member.tasks_of_seed(repeat)):
            (seed.refits if task.index is None else seed.folds)[task.key] = task
        return seed

    def _has_queue(self) -> bool:
        return bool(self._first_seeds or self._later_seeds)

    def _active_tasks(self, size: int) -> list[Task]:
        tasks = (task for seed in self._active for task in seed.first_tasks(size))
        return list({task.key: task for task in tasks}.values())

    def _goes_on(self, seed: _Seed) -> bool:
        """Whether a seed has anything left to fit. Notes when the first member has finished."""
        dropped = seed.repeat >= self._dropped.get(seed.member, inf)
        if dropped or seed.member in self._runner.failures:
            return False
        if not seed.current and seed.repeat == 0:
            self._needs_one = False
        return bool(seed.current)

    def _next_seed(self) -> _Seed | None:
        """The next seed, unless it looks far too slow. That one waits for the other members."""
        seed = (self._first_seeds or self._later_seeds).popleft()
        # A member that is alike may have fitted some of its tasks meanwhile.
        tasks = seed.member.tasks_of_seed(seed.repeat)
        seed.discard([task for task in tasks if not self._runner.is_pending(task)])
        if seed.postponed or not self._looks_too_slow(seed):
            return seed
        seed.postponed = True
        self._first_seeds.append(seed)
        return None

    def _looks_too_slow(self, seed: _Seed) -> bool:
        """Whether a member that has not been timed would take twice the time that is left."""
        if seed.member in self._timings or not self._timings:
            return False
        # The guesses are rough, so they are scaled by the lowest ratio of measured to guessed time.
        guess = self._pace * sum(task.cost for task in seed.current.values()) / self._pool.size
        return self._clock() + guess / 2 >= self._deadline

    def _seconds_per_fold(self, member: MemberTasks) -> float | None:
        total, number = self._timings.get(member, (0.0, 0))
        return total / number if number else None

    def _projection(self, seed: _Seed, work_ahead: float, size: int) -> tuple[float, float]:
        """The seconds until a seed ends, and the core-seconds that it still needs."""
        elapsed = [self._pool.elapsed(task) or 0.0 for task in seed.first_tasks(size)]
        # Until a fit has ended, all that is known is that one takes longer than it has so far.
        each = self._seconds_per_fold(seed.member) or max(elapsed)
        work = len(seed.current) * each - sum(min(seconds, each) for seconds in elapsed)
        in_turns = ceil(len(seed.current) / size) * each - max(elapsed)
        refit = each if seed.folds and seed.refits else 0.0
        return max((work_ahead + work) / size, in_turns) + refit, work + refit

    def _drop(self, seed: _Seed) -> None:
        """Give up on a seed and the member's later ones."""
        self._pool.cancel(seed.current.values())
        self._dropped[seed.member] = seed.repeat
