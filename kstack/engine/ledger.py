"""The fits of one level: those that the cache has, those made now, and those that failed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kstack.engine.cache import Cache, DamagedError
from kstack.engine.keys import digest, reasons, table_digest
from kstack.engine.member import MemberPlan
from kstack.engine.reads import ReadChecker, Reads, TracedFit, describe
from kstack.engine.session import Session
from kstack.engine.unit import Failure, Outcome, Unit
from kstack.messages import count, notice
from kstack.problem.job import Fit
from kstack.problem.problem import Problem

#: Two fits agree if they differ by less than this share of their largest prediction.
_ROUNDING = 1e-5


class Ledger:
    """Members that are alike share their keys, and so their fits and their failures."""

    def __init__(self, session: Session, problem: Problem | None = None) -> None:
        self.session, self._problem = session, problem
        self.fits: dict[str, Fit] = {}
        self.failed: dict[MemberPlan, tuple[Unit, Failure]] = {}
        #: The keys that were fitted in this run.
        self.fresh: set[str] = set()
        #: All that the user's code read for these fits.
        self.reads: dict[str, str] = {}
        #: The members whose kept models do not give the predictions that the cache has.
        self.irreproducible: set[MemberPlan] = set()
        self._owners: dict[str, list[MemberPlan]] = {}
        self._checker = ReadChecker()
        #: For each member, a file or a variable that has changed since a stored fit read it.
        self._changed: dict[MemberPlan, str] = {}
        #: For each member, what its fits in this run have read so far.
        self._traced: dict[MemberPlan, Reads] = {}

    def lacking(self, plan: MemberPlan, units: Sequence[Unit]) -> list[Unit]:
        """Load what is stored, and return the units that must be fitted."""
        stored: dict[Unit, Fit | None] = {}
        damaged = 0
        for unit in () if plan.name in self.session.refresh else units:
            try:
                stored[unit] = self._recall(plan, unit)
            except DamagedError:
                damaged += 1
        lacking, changed = [], self._changed.get(plan)
        for unit in units:
            fit = stored.get(unit)
            # A fit may have used what another one read, without opening the file itself.
            unsure = changed and isinstance(fit, TracedFit) and changed not in fit.reads
            if fit is None or (unsure and unit.key not in self.fresh):
                lacking.append(unit)
                self._owners.setdefault(unit.key, []).append(plan)
            else:
                self._hold(unit, fit)
        if damaged:
            notice(f"{plan.name!r} has {count(damaged, 'damaged fit')} in the cache, to be redone.")
        return lacking

    def enter(self, unit: Unit, outcome: Outcome) -> list[Unit]:
        """Take a unit's outcome, and store a fit at once. Return the units no longer wanted."""
        owners = self._owners[unit.key]
        if isinstance(outcome, Failure):
            failing = [plan for plan in owners if plan not in self.failed]
            self.failed |= dict.fromkeys(failing, (unit, outcome))
            units = [one for plan in failing for one in plan.units if one.key in self._owners]
            return [one for one in units if not self.wants(one)]
        fit = self._with_earlier_reads(owners[0], outcome)
        if unit.keep and (stored := self._validated(unit)):
            # Its predictions may have been scored, exported and built upon.
            if not _agree(stored, fit):
                self._report_irreproducible(owners)
            fit = replace(stored, model=fit.model)
        elif cache := self._cache(owners[0]):
            cache.save(unit.key, fit, unit.member)
        self._hold(unit, fit)
        self.fresh.add(unit.key)
        if unit.keep:
            self.session.kept[unit.key] = fit
        else:
            self.session.kept.pop(unit.key, None)
        return [unit]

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
                f"{plan.name!r} runs uncached and on its own, since it cannot be fingerprinted "
                f"({plan.unreadable}). Create locks and open files inside fit, and refer to your "
                "own functions and modules by their names."
            )
        if cache := self._cache(plan):
            before = cache.last_run(plan.name)
            why = list(reasons(before, plan.record(), upper)) if before else []
            if plan in self._changed:
                why.append(describe(self._changed[plan]))
            # A combiner takes no time, and is fitted again whenever anything below it is.
            if why and plan.units[0].job.travels:
                self.session.progress.say(
                    f"Fitting {plan.name!r} again: {' and '.join(why)} changed."
                )
            # Now as well as at the end, so that the fits of a killed run do not look outdated.
            self.record(plan)

    def record(self, plan: MemberPlan) -> None:
        """Store what a member is in this run, and which fits it uses."""
        if cache := self._cache(plan):
            cache.record_run(plan.name, plan.record())
            self.record_use(plan.name, [plan], "run")

    def record_use(self, name: str, plans: Sequence[MemberPlan], purpose: str) -> None:
        """Keep some fits from pruning, until the next use for this purpose on the same table."""
        if cache := self._cache(plans[0]):
            problem, digests = self._problem, self.session.digests
            table = plans[0].record()["data"] if problem is None else table_digest(problem, digests)
            keys = [unit.key for plan in plans for unit in plan.units]
            cache.record_use(name, digest(table, purpose), keys)

    def _cache(self, plan: MemberPlan) -> Cache | None:
        return None if plan.unreadable else self.session.cache

    def _hold(self, unit: Unit, fit: Fit) -> None:
        self.fits[unit.key] = fit
        if isinstance(fit, TracedFit):
            self.reads |= fit.reads

    def _recall(self, plan: MemberPlan, unit: Unit) -> Fit | None:
        kept, cache = self.session.kept.get(unit.key), self._cache(plan)
        if kept is not None and self._is_current(plan, kept):
            if not (cache and cache.was_refreshed(plan.name)):
                return kept
            # Another stack may have refreshed the member since this one kept its models.
            stored = self._load(plan, unit)
            if stored is not None and _agree(stored, kept):
                return kept
        if unit.keep:
            return None
        return self.fits[unit.key] if unit.key in self.fresh else self._load(plan, unit)

    def _load(self, plan: MemberPlan, unit: Unit) -> Fit | None:
        cache = self._cache(plan)
        if cache is None:
            return None
        fit = cache.load(unit.key, plan.name, lambda fit: self._is_current(plan, fit))
        if fit is not None and not unit.job.could_give(fit, len(unit.valid)):
            raise DamagedError
        return fit

    def _is_current(self, plan: MemberPlan, fit: Fit) -> bool:
        """Whether all that a fit read is as it was."""
        if not isinstance(fit, TracedFit):
            return not plan.may_read  # kstack 0.1.0 did not note reads.
        appeared = (name for name in plan.named_reads if name not in fit.reads)
        if changed := self._checker.first_change(fit.reads) or next(appeared, None):
            self._changed[plan] = changed
        return changed is None

    def _validated(self, unit: Unit) -> Fit | None:
        """The stored fit of a unit that was fitted again only for its model."""
        try:
            stored = [self._load(plan, unit) for plan in self._owners[unit.key]]
        except DamagedError:
            return None
        return None if None in stored else stored[0]

    def _with_earlier_reads(self, plan: MemberPlan, fit: Fit) -> Fit:
        """A member may hold on to what an earlier fit read."""
        if not isinstance(fit, TracedFit):
            return fit
        self._traced[plan] = {**self._traced.get(plan, {}), **fit.reads}
        return replace(fit, reads=self._traced[plan])

    def _report_irreproducible(self, plans: Sequence[MemberPlan]) -> None:
        for plan in plans:
            if plan not in self.irreproducible:
                self.irreproducible.add(plan)
                notice(
                    f"{plan.name!r} was fitted again to keep its models, and they disagree with "
                    "its cached predictions: something in it is not seeded, or has changed unseen. "
                    "The cached predictions are kept, and predict() uses the new models. To take "
                    f"the new predictions, call run(keep_models=True, refresh=[{plan.name!r}])."
                )


def _agree(first: Fit, second: Fit) -> bool:
    """Whether two fits' predictions are equal to within rounding."""
    return all(
        one.shape == other.shape
        and np.allclose(one, other, rtol=0, atol=_ROUNDING * np.abs(one).max(initial=0))
        for one, other in ((first.valid, second.valid), (first.test, second.test))
    )
