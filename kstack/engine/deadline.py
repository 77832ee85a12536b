"""Fitting a level by a deadline: member by member, and then their further seeds."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf
from numbers import Real

from kstack.engine.ledger import Ledger
from kstack.engine.member import MemberPlan
from kstack.engine.unit import Unit
from kstack.messages import KstackError

#: A fit that would end within this many seconds is not worth a new worker.
_RESTART = 2.0
#: How often to look again at fits of unknown length.
_GLANCE = 0.2


@dataclass(eq=False)
class _Round:
    """One seed of one member, which counts only if it is whole."""

    plan: MemberPlan
    repeat: int
    #: What its present phase lacked: the folds, and then the refits.
    units: Sequence[Unit]
    refitting: bool = False
    put_off: bool = False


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
    units = [unit for one in schedule.queue for unit in one.units]
    if units:
        pool.expect(units, seconds=deadline - time.monotonic())
    with ledger.session.progress.bar(title, len(units)) as bar:
        while waiting := schedule.waiting():
            for unit, outcome in pool.step(waiting, _GLANCE):
                ledger.enter(unit, outcome)
                bar.update(unit.fold is not None)
    pool.stop_all()
    for plan in lacking:
        plan.cut_to(next(k for k in range(plan.n_seeds + 1) if (plan, k) not in schedule.whole))


def _of_seed(units: Sequence[Unit], plan: MemberPlan, repeat: int) -> list[Unit]:
    keys = {unit.key for unit in plan.fold_units(repeat)}
    return [unit for unit in units if unit.key in keys]


class _Schedule:
    def __init__(
        self,
        deadline: float,
        lacking: Mapping[MemberPlan, Sequence[Unit]],
        ledger: Ledger,
        at_least_one: bool,
    ) -> None:
        self.deadline, self.ledger, self.pool = deadline, ledger, ledger.session.pool
        self.plans, self.at_least_one = list(lacking), at_least_one
        self.whole: set[tuple[MemberPlan, int]] = set()
        rounds = [
            _Round(plan, repeat, _of_seed(units, plan, repeat))
            for repeat in range(max((plan.n_seeds for plan in lacking), default=0))
            for plan, units in lacking.items()
            if repeat < plan.n_seeds
        ]
        self.queue = deque(one for one in rounds if self._goes_on(one))
        self.active: list[_Round] = []

    def waiting(self) -> list[Unit]:
        """The units to run now, the most urgent first. None are left when the level is done."""
        earlier = [one for one in self.active if self._goes_on(one)]
        size, work, self.active = self.pool.size, 0.0, []
        # A round is let in only when a core would otherwise be idle, so as much as can be is known.
        while earlier or (self.queue and len(self._units()) < size):
            one = earlier.pop(0) if earlier else self._next()
            if one is None or not self._goes_on(one):
                continue
            seconds, own_work = self._projection(one, work, size)
            needed = self.at_least_one and not self.whole and not self.active
            if needed or time.monotonic() + seconds < self.deadline:
                self.active.append(one)
                work += own_work
            else:
                self._drop(one)
                earlier = [other for other in earlier if other.plan is not one.plan]
        return self._units()

    def _units(self) -> list[Unit]:
        units = (unit for one in self.active for unit in one.units if self.ledger.wants(unit))
        return list({unit.key: unit for unit in units}.values())

    def _goes_on(self, one: _Round) -> bool:
        """Move a round past a finished phase, and say whether it has anything left to fit."""
        if one.plan in self.ledger.failed:
            self.pool.stop(one.units)
            return False
        if any(map(self.ledger.wants, one.units)):
            return True
        if one.refitting:
            self.whole.add((one.plan, one.repeat))
            return False
        refits = one.plan.plan_refits(one.repeat, self.ledger.fits)
        one.units, one.refitting = self.ledger.lacking(one.plan, refits), True
        return self._goes_on(one)

    def _next(self) -> _Round | None:
        """The next round, unless it looks far too slow. That one waits for the other members."""
        one = self.queue.popleft()
        if one.put_off or self._measured(one.plan) is not None:
            return one
        # The guesses are rough, so they are scaled by the kindest of the errors seen so far.
        pace = min(
            (
                seconds / max(plan.units[0].cost, 1e-9)
                for plan in self.plans
                if (seconds := self._measured(plan)) is not None
            ),
            default=0.0,
        )
        guess = pace * sum(unit.cost for unit in one.units) / self.pool.size
        if time.monotonic() + guess / 2 < self.deadline:
            return one
        one.put_off = True
        self.queue.insert(sum(other.repeat == 0 for other in self.queue), one)
        return None

    def _measured(self, plan: MemberPlan) -> float | None:
        """The mean seconds of a member's finished folds, for its first seed."""
        fits = self.ledger.fits
        seconds = [fits[unit.key].seconds for unit in plan.fold_units(0) if unit.key in fits]
        return sum(seconds) / len(seconds) if seconds else None

    def _projection(self, one: _Round, work_ahead: float, size: int) -> tuple[float, float]:
        """The seconds until a round ends, and the core-seconds that it still needs."""
        elapsed = [self.pool.elapsed(unit) or 0.0 for unit in one.units if self.ledger.wants(unit)]
        # Until a fit has ended, all that is known is that one takes longer than it has so far.
        each = self._measured(one.plan) or max(elapsed)
        left = [max(each - own, 0.0) for own in elapsed]
        turns = ceil(len(left) / size) * each - max(elapsed)
        seconds = max((work_ahead + sum(left)) / size, turns)
        refit = each if one.plan.refits and not one.refitting else 0.0
        return seconds + refit, sum(left) + refit

    def _drop(self, one: _Round) -> None:
        """Give up on a round and the member's later seeds. A fit that is about to end is kept."""
        each = self._measured(one.plan) or inf
        self.pool.stop([u for u in one.units if each - (self.pool.elapsed(u) or 0.0) > _RESTART])
        self.queue = deque(other for other in self.queue if other.plan is not one.plan)
