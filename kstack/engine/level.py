"""Running one level: read what the cache has, fit the rest, and store each fit as it ends."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from kstack.engine.assemble import assemble
from kstack.engine.deadline import fit_until
from kstack.engine.ledger import Ledger
from kstack.engine.member import MemberPlan
from kstack.engine.pool import Pool
from kstack.engine.session import Session
from kstack.engine.unit import Unit
from kstack.messages import KstackError, count
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit, Job
from kstack.problem.predictions import Predictions


class MemberError(KstackError):
    """Some members failed, and the rest of their level finished."""

    #: By name.
    causes: Mapping[str, str]


@dataclass(frozen=True)
class LevelResult:
    finished: dict[str, Predictions]
    #: The members that there was no time for.
    skipped: Sequence[str]
    error: MemberError | None


def run_level(
    number: int,
    jobs: Mapping[str, Sequence[Job]],
    inputs: Inputs,
    session: Session,
    deadline: float = inf,
    *,
    at_least_one: bool = False,
) -> LevelResult:
    """Fit the members, by ``deadline`` on the monotonic clock unless one must still finish."""
    ledger, title = Ledger(session, inputs.problem), f"Level {number}"
    plans = [MemberPlan(name, own, inputs.folds, session) for name, own in jobs.items()]
    lacking = {plan: ledger.lacking(plan, plan.units) for plan in plans}
    # Of units that are alike, one is fitted: the first, unless another's model is to be kept.
    each = sorted((unit for own in lacking.values() for unit in own), key=lambda u: not u.keep)
    chosen = {unit.key: unit for unit in reversed(each)}
    lacking = {plan: [chosen[unit.key] for unit in own] for plan, own in lacking.items()}
    for plan in (plan for plan in plans if lacking[plan]):
        ledger.announce(plan, upper=bool(inputs.below))
    if deadline < inf:
        fit_until(deadline, lacking, ledger, title, at_least_one=at_least_one)
    else:
        fit_all([unit for units in lacking.values() for unit in units], ledger, title)
        refits = [
            unit
            for plan in plans
            for repeat in range(0 if plan in ledger.failed else plan.n_seeds)
            for unit in ledger.lacking(plan, plan.plan_refits(repeat, ledger.fits))
        ]
        fit_all(refits, ledger, f"{title}, refit")
    sound = [plan for plan in plans if plan not in ledger.failed]
    finished = {
        plan.name: _finish(plan, jobs[plan.name][0], ledger, inputs)
        for plan in sound
        if plan.n_seeds
    }
    skipped = [plan.name for plan in sound if not plan.n_seeds]
    return LevelResult(finished, skipped, _error(ledger, inputs, len(finished)))


def fit_all(units: Sequence[Unit], ledger: Ledger, title: str) -> None:
    """Fit some lacking units; side by side, the longest go first."""
    if not (units := list({unit.key: unit for unit in units}.values())):
        return
    pool = ledger.session.pool
    pool.expect(units)
    size, seconds = pool.size, dict[Job, float]()
    if size > 1:
        units.sort(key=lambda unit: -unit.cost)
    with ledger.session.progress.bar(title, len(units)) as bar:
        # Unlike a dict, it finds its first item at once however many have been removed.
        pending = OrderedDict((unit.key, unit) for unit in units if ledger.wants(unit))
        while waiting := pending.values():
            held = len(waiting) < 2 * size and _worth_holding(waiting, pool, size, seconds)
            for unit, outcome in pool.step(() if held else waiting):
                settled = ledger.enter(unit, outcome)
                pool.stop(settled)
                for one in settled:
                    pending.pop(one.key, None)
                bar.update()
                if isinstance(outcome, Fit):
                    seconds[unit.job] = outcome.seconds


def _worth_holding(
    units: Collection[Unit], pool: Pool, size: int, seconds: Mapping[Job, float]
) -> bool:
    """Whether the last few units should wait for the running ones, and then share all the cores.

    Equal fits end together, so the fifth fold of five would otherwise run on one core of two.
    """
    elapsed = {unit: pool.elapsed(unit) for unit in units}
    last = [unit for unit, own in elapsed.items() if own is None]
    waits = [seconds.get(unit.job, inf) - own for unit, own in elapsed.items() if own is not None]
    if not waits or not 0 < len(last) <= size // 2:
        return False
    # Twice the threads save about a third of a fit. One that is long overdue is not waited for.
    saved = min(seconds.get(unit.job, 0.0) / 3 * unit.job.gains_from_threads for unit in last)
    return max(map(abs, waits)) < saved


def _finish(plan: MemberPlan, job: Job, ledger: Ledger, inputs: Inputs) -> Predictions:
    ledger.record(plan)
    fitted = any(unit.key in ledger.fresh for unit in plan.units)
    notes = ["not cached"] if plan.unreadable and ledger.session.cache else []
    if plan in ledger.irreproducible:
        notes.append("kept models disagree with the cache")
    if plan.n_seeds < job.n_seeds:
        notes.append(f"{plan.n_seeds} of {job.n_seeds} seeds")
    return assemble(plan.name, plan.harvests(ledger.fits), inputs, fitted=fitted, notes=notes)


def _error(ledger: Ledger, inputs: Inputs, n_finished: int) -> MemberError | None:
    if not ledger.failed:
        return None
    lines = []
    for plan, (unit, failure) in ledger.failed.items():
        place = "its refit on all rows" if unit.fold is None else f"fold {unit.fold}"
        if len(inputs.problem.targets) > 1:
            place += f" of target {unit.job.target.name!r}"
        lines.append(f"Member {plan.name!r} failed on {place}: {failure.cause}")
    kept = f"{count(n_finished, 'other member')} finished and will be kept. " * bool(n_finished)
    error = MemberError("\n".join([*lines, f"{kept}Mend or remove what failed, and run again."]))
    error.causes = {plan.name: failure.cause for plan, (_, failure) in ledger.failed.items()}
    for plan, (_, failure) in ledger.failed.items():
        if failure.traceback:
            error.add_note(f"\nIn {plan.name!r}:\n{failure.traceback}")
    return error
