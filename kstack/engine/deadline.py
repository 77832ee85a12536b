"""Fitting a level by a deadline: member by member, and then their further seeds."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, inf
from numbers import Real

from kstack.engine.ledger import Ledger
from kstack.engine.member import MemberPlan
from kstack.engine.unit import Outcome, Unit
from kstack.messages import KstackError
from kstack.problem.job import Fit

#: A fit that would end within this many seconds is not worth a new worker.
_RESTART = 2.0
#: How often to look again at fits of unknown length.
_GLANCE = 0.2
#: Fits on GPUs take no core, so this many more units than cores are offered to the pool.
_MOST_GPUS = 16


@dataclass(eq=False)
class _Round:
    """One seed of one member, which counts only if it is whole."""

    plan: MemberPlan
    repeat: int
    #: What its present phase still lacks, by key: the folds, and then the refits.
    pending: OrderedDict[str, Unit]
    refitting: bool = False
    put_off: bool = False

    def head(self, size: int) -> list[Unit]:
        """The units that are running or may start, in a pool that runs ``size`` at once."""
        return list(islice(self.pending.values(), size + _MOST_GPUS))

    def set_pending(self, units: Iterable[Unit]) -> None:
        self.pending = OrderedDict((unit.key, unit) for unit in units)


def deadline_after(seconds: float | None, option: str) -> float:
    """The time on the monotonic clock when a limit that starts now runs out."""
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise KstackError(f"{option}={seconds!r} must be a number of seconds above zero, or None.")
    return inf if seconds is None else time.monotonic() + seconds


def fit_until(
    deadline: float,
    lacking: Mapping[MemberPlan, Sequence[Unit]],
    ledger: Ledger,
    title: str,
    *,
    at_least_one: bool,
) -> None:
    """Fit what there is time for, and cut each plan to the seeds that it finished."""
    schedule = _Schedule(deadline, lacking, ledger, at_least_one)
    pool = ledger.session.pool
    rounds = (*schedule.first_seeds, *schedule.later_seeds)
    units = [unit for one in rounds for unit in one.pending.values()]
    if units:
        pool.expect(units, seconds=deadline - time.monotonic())
    with ledger.session.progress.bar(title, len(units)) as bar:
        while waiting := schedule.waiting():
            for unit, outcome in pool.step(waiting, _GLANCE):
                schedule.enter(unit, outcome)
                bar.update(unit.fold is not None)
    pool.stop_all()
    for plan in lacking:
        plan.cut_to(next(k for k in range(plan.n_seeds + 1) if (plan, k) not in schedule.whole))


class _Schedule:
    """Each step takes the same time, however many members and folds there are."""

    def __init__(
        self,
        deadline: float,
        lacking: Mapping[MemberPlan, Sequence[Unit]],
        ledger: Ledger,
        at_least_one: bool,
    ) -> None:
        self.deadline, self.ledger, self.pool = deadline, ledger, ledger.session.pool
        self.at_least_one = at_least_one
        self.whole: set[tuple[MemberPlan, int]] = set()
        self.dropped: set[MemberPlan] = set()
        #: For each member, the total seconds and the number of its first seed's finished folds.
        self.timings: dict[MemberPlan, tuple[float, int]] = {}
        #: The folds of first seeds that are still to be timed, with their members.
        self.untimed: dict[str, list[tuple[MemberPlan, Unit]]] = {}
        #: The least ratio of measured to guessed seconds.
        self.pace = inf
        rounds = []
        for plan, units in lacking.items():
            by_key = {unit.key: unit for unit in units}
            for repeat in range(plan.n_seeds):
                keys = [unit.key for unit in plan.fold_units(repeat) if unit.key in by_key]
                rounds.append(_Round(plan, repeat, OrderedDict((key, by_key[key]) for key in keys)))
            for unit in plan.fold_units(0):
                self.untimed.setdefault(unit.key, []).append((plan, unit))
        for key in self.untimed.keys() & ledger.fits.keys():
            self._time(key)
        rounds = [one for one in sorted(rounds, key=lambda one: one.repeat) if self._goes_on(one)]
        self.first_seeds = deque(one for one in rounds if one.repeat == 0)
        self.later_seeds = deque(one for one in rounds if one.repeat > 0)
        self.active: list[_Round] = []

    def enter(self, unit: Unit, outcome: Outcome) -> None:
        settled = self.ledger.enter(unit, outcome)
        self.pool.stop(settled)
        for one in self.active:
            for done in settled:
                one.pending.pop(done.key, None)
        if isinstance(outcome, Fit):
            self._time(unit.key)

    def waiting(self) -> list[Unit]:
        """The units to run now, the most urgent first. None are left when the level is done."""
        earlier = [one for one in self.active if self._goes_on(one)]
        size, work, self.active = self.pool.size, 0.0, []
        # A round is let in only when a core would otherwise be idle, so as much as can be is known.
        while earlier or ((self.first_seeds or self.later_seeds) and len(self._units(size)) < size):
            one = earlier.pop(0) if earlier else self._next()
            if one is None or one.plan in self.dropped or not self._goes_on(one):
                continue
            seconds, own_work = self._projection(one, work, size)
            needed = self.at_least_one and not self.whole and not self.active
            if needed or time.monotonic() + seconds < self.deadline:
                self.active.append(one)
                work += own_work
            else:
                self._drop(one)
        return self._units(size)

    def _units(self, size: int) -> list[Unit]:
        units = (unit for one in self.active for unit in one.head(size))
        return list({unit.key: unit for unit in units}.values())

    def _goes_on(self, one: _Round) -> bool:
        """Move a round past a finished phase, and say whether it has anything left to fit."""
        if one.plan in self.ledger.failed:
            return False
        if one.pending:
            return True
        if one.refitting:
            self.whole.add((one.plan, one.repeat))
            return False
        refits = one.plan.plan_refits(one.repeat, self.ledger.fits)
        one.set_pending(filter(self.ledger.wants, self.ledger.lacking(one.plan, refits)))
        one.refitting = True
        return self._goes_on(one)

    def _next(self) -> _Round | None:
        """The next round, unless it looks far too slow. That one waits for the other members."""
        one = (self.first_seeds or self.later_seeds).popleft()
        # A member that is alike may have fitted some of its units meanwhile.
        one.set_pending(filter(self.ledger.wants, one.pending.values()))
        if one.put_off or one.plan in self.timings:
            return one
        # The guesses are rough, so they are scaled by the kindest of the errors seen so far.
        pace = self.pace if self.timings else 0.0
        guess = pace * sum(unit.cost for unit in one.pending.values()) / self.pool.size
        if time.monotonic() + guess / 2 < self.deadline:
            return one
        one.put_off = True
        self.first_seeds.append(one)
        return None

    def _time(self, key: str) -> None:
        for plan, unit in self.untimed.pop(key, ()):
            total, number = self.timings.get(plan, (0.0, 0))
            total, number = total + self.ledger.fits[key].seconds, number + 1
            self.timings[plan] = total, number
            self.pace = min(self.pace, total / number / max(unit.cost, 1e-9))

    def _measured(self, plan: MemberPlan) -> float | None:
        """The mean seconds of a member's finished folds, for its first seed."""
        total, number = self.timings.get(plan, (0.0, 0))
        return total / number if number else None

    def _projection(self, one: _Round, work_ahead: float, size: int) -> tuple[float, float]:
        """The seconds until a round ends, and the core-seconds that it still needs."""
        elapsed = [self.pool.elapsed(unit) or 0.0 for unit in one.head(size)]
        # Until a fit has ended, all that is known is that one takes longer than it has so far.
        each = self._measured(one.plan) or max(elapsed)
        left = len(one.pending) * each - sum(min(own, each) for own in elapsed)
        turns = ceil(len(one.pending) / size) * each - max(elapsed)
        seconds = max((work_ahead + left) / size, turns)
        refit = each if one.plan.refits and not one.refitting else 0.0
        return seconds + refit, left + refit

    def _drop(self, one: _Round) -> None:
        """Give up on a round and the member's later seeds. A fit that is about to end is kept."""
        each = self._measured(one.plan) or inf
        units = one.pending.values()
        self.pool.stop([u for u in units if each - (self.pool.elapsed(u) or 0.0) > _RESTART])
        self.dropped.add(one.plan)
