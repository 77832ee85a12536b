"""Running one level: read what the cache has, fit the rest, and store each fit as it ends."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kstack.engine.assemble import assemble
from kstack.engine.cache import Cache, DamagedError
from kstack.engine.keys import Digests, reasons
from kstack.engine.member import MemberPlan
from kstack.engine.pool import run_units
from kstack.engine.progress import Progress
from kstack.engine.unit import Failure, Unit
from kstack.messages import KstackError, count, notice
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit, Job
from kstack.problem.predictions import Predictions


@dataclass(frozen=True)
class Session:
    """What all the levels of one run share."""

    cache: Cache | None
    seed: int
    cores: int
    progress: Progress
    #: The members to fit again whatever the cache holds.
    refresh: Collection[str] = ()
    digests: Digests = field(default_factory=Digests)


def run_level(
    number: int, jobs: Mapping[str, Sequence[Job]], inputs: Inputs, session: Session
) -> tuple[dict[str, Predictions], KstackError | None]:
    """The predictions of the members that finished, and an error that names any that did not."""
    run = _Run(number, inputs, session)
    plans = [
        MemberPlan(name, own, inputs.folds, session.seed, session.digests)
        for name, own in jobs.items()
    ]
    run.complete({plan: plan.units for plan in plans})
    run.complete(
        {plan: plan.plan_refits(run.fits) for plan in plans if plan.name not in run.failed}
    )
    results = {plan.name: run.finish(plan) for plan in plans if plan.name not in run.failed}
    return results, run.error(len(results))


class _Run:
    def __init__(self, number: int, inputs: Inputs, session: Session) -> None:
        self.number, self.inputs, self.session = number, inputs, session
        self.fits: dict[str, Fit] = {}
        self.failed: dict[str, tuple[Unit, Failure]] = {}
        #: The keys that were fitted in this run.
        self.fresh: set[str] = set()

    def complete(self, wanted: Mapping[MemberPlan, Sequence[Unit]]) -> None:
        """Get a fit for each unit. Members that are alike share their keys, and so their fits."""
        missing = {
            unit.key: (plan, unit)
            for plan, units in reversed(list(wanted.items()))
            for unit in self._lacking(plan, units)
        }
        units = [unit for _, unit in missing.values()]
        if not units:
            return
        title = f"Level {self.number}" + (", refit" if units[0].fold is None else "")
        with self.session.progress.bar(title, len(units)) as bar:
            for unit, outcome in run_units(units, self.session.cores, self.failed):
                if isinstance(outcome, Failure):
                    for plan, own in wanted.items():
                        if any(one.key == unit.key for one in own):
                            self.failed.setdefault(plan.name, (unit, outcome))
                else:
                    self.fits[unit.key] = outcome
                    self.fresh.add(unit.key)
                    if cache := self._cache(missing[unit.key][0]):
                        cache.save(unit.key, outcome, unit.member)
                bar.update()

    def finish(self, plan: MemberPlan) -> Predictions:
        if cache := self._cache(plan):
            cache.record_run(plan.name, plan.record())
        fitted = any(unit.key in self.fresh for unit in plan.units)
        notes = ["not cached"] if plan.unreadable and self.session.cache else []
        return assemble(
            plan.name, plan.harvests(self.fits), self.inputs, fitted=fitted, notes=notes
        )

    def error(self, n_finished: int) -> KstackError | None:
        if not self.failed:
            return None
        lines = []
        for name, (unit, failure) in self.failed.items():
            place = "its refit on all rows" if unit.fold is None else f"fold {unit.fold}"
            if len(self.inputs.problem.targets) > 1:
                place += f" of target {unit.job.target.name!r}"
            lines.append(f"Member {name!r} failed on {place}: {failure.cause}")
        kept = f"{count(n_finished, 'other member')} finished and will be kept. " * bool(n_finished)
        error = KstackError(
            "\n".join([*lines, f"{kept}Mend or remove what failed, and run again."])
        )
        for name, (_, failure) in self.failed.items():
            error.add_note(f"\nIn {name!r}:\n{failure.traceback}")
        return error

    def _cache(self, plan: MemberPlan) -> Cache | None:
        return None if plan.unreadable else self.session.cache

    def _lacking(self, plan: MemberPlan, units: Sequence[Unit]) -> Sequence[Unit]:
        """Load what the cache has, and say why the other units must be fitted."""
        first_phase = any(unit.fold is not None for unit in units)
        if plan.unreadable and self.session.cache and first_phase:
            notice(
                f"{plan.name!r} runs uncached and on its own, since it holds something that cannot "
                f"be fingerprinted ({plan.unreadable}). Create that inside fit instead."
            )
        cache = self._cache(plan)
        if cache is None or plan.name in self.session.refresh:
            return units
        lacking, damaged = [], 0
        for unit in units:
            try:
                fit = cache.load(unit.key)
                if fit is not None and not self._has_right_shape(fit, unit):
                    raise DamagedError
            except DamagedError:
                fit, damaged = None, damaged + 1
            if fit is None:
                lacking.append(unit)
            else:
                self.fits[unit.key] = fit
        if damaged:
            notice(f"{plan.name!r} has {count(damaged, 'damaged fit')} in the cache, to be redone.")
        if lacking and first_phase:
            before = cache.last_run(plan.name)
            if before and (why := reasons(before, plan.record(), bool(self.inputs.below))):
                self.session.progress.say(
                    f"Fitting {plan.name!r} again: {' and '.join(why)} changed."
                )
            # Now as well as at the end, so that the fits of a killed run do not look outdated.
            cache.record_run(plan.name, plan.record())
        return lacking

    def _has_right_shape(self, fit: Fit, unit: Unit) -> bool:
        target, X_test = unit.job.target, self.inputs.problem.X_test
        width = (len(target.labels),) if target.task == "multiclass" else ()
        n_test = 0 if X_test is None else X_test.shape[0]
        return (fit.valid.shape, fit.test.shape) == ((len(unit.valid), *width), (n_test, *width))
