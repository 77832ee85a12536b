"""The fits of one level: those that the cache has, those made now, and those that failed."""

from collections.abc import Sequence

from kstack.engine.cache import Cache, DamagedError
from kstack.engine.keys import reasons
from kstack.engine.member import MemberPlan
from kstack.engine.session import Session
from kstack.engine.unit import Failure, Outcome, Unit
from kstack.messages import count, notice
from kstack.problem.job import Fit


class Ledger:
    """Members that are alike share their keys, and so their fits and their failures."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.fits: dict[str, Fit] = {}
        self.failed: dict[MemberPlan, tuple[Unit, Failure]] = {}
        #: The keys that were fitted in this run.
        self.fresh: set[str] = set()
        self._owners: dict[str, list[MemberPlan]] = {}

    def lacking(self, plan: MemberPlan, units: Sequence[Unit]) -> list[Unit]:
        """Load what is stored, and return the units that must be fitted."""
        lacking, damaged = [], 0
        for unit in units:
            try:
                fit = None if plan.name in self.session.refresh else self._recall(plan, unit)
            except DamagedError:
                fit, damaged = None, damaged + 1
            if fit is None:
                lacking.append(unit)
                self._owners.setdefault(unit.key, []).append(plan)
            else:
                self.fits[unit.key] = fit
        if damaged:
            notice(f"{plan.name!r} has {count(damaged, 'damaged fit')} in the cache, to be redone.")
        return lacking

    def enter(self, unit: Unit, outcome: Outcome) -> None:
        """Take a unit's outcome, and store a fit at once."""
        owners = self._owners[unit.key]
        if isinstance(outcome, Failure):
            for plan in owners:
                self.failed.setdefault(plan, (unit, outcome))
            return
        self.fits[unit.key] = outcome
        self.fresh.add(unit.key)
        if unit.keep:
            self.session.kept[unit.key] = outcome
        else:
            self.session.kept.pop(unit.key, None)
        if cache := self._cache(owners[0]):
            cache.save(unit.key, outcome, unit.member)

    def wants(self, unit: Unit) -> bool:
        """Whether a lacking unit is still to be fitted."""
        owners = self._owners[unit.key]
        return unit.key not in self.fresh and any(plan not in self.failed for plan in owners)

    def forget(self, plan: MemberPlan, others: Sequence[MemberPlan]) -> None:
        """Free the memory of a member's fits, less those that it shares with ``others``."""
        keys = {unit.key for unit in plan.units} - {u.key for one in others for u in one.units}
        self.fresh -= keys
        for key in keys:
            self.fits.pop(key, None)

    def announce(self, plan: MemberPlan, *, upper: bool) -> None:
        """Say why a member that was fitted before must be fitted again."""
        if plan.unreadable and self.session.cache:
            notice(
                f"{plan.name!r} runs uncached and on its own, since it holds something that cannot "
                f"be fingerprinted ({plan.unreadable}). Create that inside fit instead."
            )
        if cache := self._cache(plan):
            before = cache.last_run(plan.name)
            # A combiner takes no time, and is fitted again whenever anything below it is.
            if (
                before
                and plan.units[0].job.travels
                and (why := reasons(before, plan.record(), upper))
            ):
                self.session.progress.say(
                    f"Fitting {plan.name!r} again: {' and '.join(why)} changed."
                )
            # Now as well as at the end, so that the fits of a killed run do not look outdated.
            self.record(plan)

    def record(self, plan: MemberPlan) -> None:
        if cache := self._cache(plan):
            cache.record_run(plan.name, plan.record())

    def _cache(self, plan: MemberPlan) -> Cache | None:
        return None if plan.unreadable else self.session.cache

    def _recall(self, plan: MemberPlan, unit: Unit) -> Fit | None:
        if unit.key in self.session.kept or unit.keep:
            return self.session.kept.get(unit.key)
        cache = self._cache(plan)
        fit = self.fits.get(unit.key) or (cache.load(unit.key) if cache else None)
        if fit is not None and not unit.job.could_give(fit, len(unit.valid)):
            raise DamagedError
        return fit
