"""`Stack.tune`: from a member's name to a study, and to a layout with the winner in it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from kstack.engine.deadline import deadline_after
from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.engine.keys import digest
from kstack.engine.layout import Layout, Member
from kstack.engine.ledger import Ledger
from kstack.engine.run import Plan
from kstack.engine.session import Resources, Session
from kstack.messages import KstackError, count, notice, some, suggest
from kstack.models.editing import edited
from kstack.problem.imported import Imported
from kstack.problem.inputs import Inputs
from kstack.problem.kinds import GET_PROBABILITIES, TAKES
from kstack.problem.predictions import Predictions
from kstack.tuning.judge import Judge
from kstack.tuning.keeping import worth_keeping
from kstack.tuning.proposals import Proposer
from kstack.tuning.race import Race
from kstack.tuning.spaces import Space, built_in
from kstack.tuning.storage import claim, disk_faults, hushed, note_reads, open_study

_GOALS = ("solo", "stack")


@dataclass(frozen=True)
class Tuning:
    """The arguments of `Stack.tune`."""

    name: str
    n_trials: int
    timeout: float | None
    space: Space | None
    keep: int
    goal: str

    def __post_init__(self) -> None:
        for option, least in (("n_trials", 1), ("keep", 0)):
            if not isinstance(value := getattr(self, option), Integral) or int(value) < least:
                raise KstackError(f"{option}={value!r} must be a whole number from {least} up.")
        if self.goal not in _GOALS:
            raise KstackError(f"There is no goal {self.goal!r}. {suggest(self.goal, _GOALS)}")
        if self.space is not None and not callable(self.space):
            raise KstackError(
                "space= takes a function from an Optuna trial to a dict of parameters, such as "
                "lambda trial: {'max_depth': trial.suggest_int('max_depth', 2, 8)}."
            )


def tune(plan: Plan, tuning: Tuning, resources: Resources) -> tuple[Layout, optuna.Study]:
    """The layout with the member's best setting and any further trials to keep, and the study."""
    deadline, name = deadline_after(tuning.timeout, "timeout"), tuning.name
    mark = _mark(tuning.space, "space=")
    layout = plan.whole.before_tuning(name, mark)
    plan, member = replace(plan.with_layout(layout), rows_later=False), layout.member(name)
    if isinstance(member, Imported):
        raise KstackError(f"{name!r} is imported, so there is nothing to fit. Tune one of yours.")
    space, metric = tuning.space or built_in(name, member), plan.problem.metric
    direction = StudyDirection.MAXIMIZE if metric.greater_is_better else StudyDirection.MINIMIZE
    with hushed(), resources.session(plan.seed) as session:
        proposer = Proposer(space, plan.seed, direction)
        proposer.as_given(member)  # A faulty space fails here, before any fit.
        inputs, others = _surroundings(plan, tuning, session)
        judge = Judge(inputs, others if tuning.goal == "stack" else ())
        race = Race(name, member, proposer, judge, Ledger(session, plan.problem))
        as_given = race.plan(member)
        identity = digest(
            [unit.key for unit in as_given.units],
            mark if tuning.space else _mark(space, "The space"),
            _mark(metric, "The metric"),
            [session.digests(other.oof) for other in judge.partners],
            plan.seed,
        )
        about = {"metric": metric.name, "goal": tuning.goal}
        # A study that is outdated is left as it is, and the next one begins beside it.
        while True:
            with open_study(resources.caches, identity, name, direction, about) as (study, file):
                with disk_faults(file):
                    usable = claim(study, name, session.cache, may_read=as_given.may_read)
                if usable:
                    _extend(study, file, race, tuning, deadline)
                    break
            identity = digest(identity)
        best = _best(study)
        assert best is not None
        winner = edited(member, proposer.replay(best)) if best.number else None
        more = worth_keeping(race, study.trials, best, others, tuning.keep) if tuning.keep else {}
        chosen = [race.plan(one) for one in (winner or member, *more.values())]
        race.ledger.record_use(name, chosen, f"tune {mark}")
    if len(study.trials) > 2 and len({trial.value for trial in study.trials}) == 1:
        notice(
            f"Every trial of {name!r} scored exactly the same. Check the parameters' spelling: "
            "LightGBM and XGBoost ignore names that they do not know."
        )
    resources.progress.say(_summary(name, study, more))
    return layout.with_tuned(name, mark, winner, more), study


def _mark(value: Any, what: str) -> str:
    try:
        mark = fingerprint(value)
    except UnreadableError as error:
        notice(f"{what} cannot be fingerprinted ({error}), so this study cannot be resumed.")
        return secrets.token_hex()
    return digest(mark.parameters, mark.code)


def _surroundings(plan: Plan, tuning: Tuning, session: Session) -> tuple[Inputs, list[Predictions]]:
    """What the member is given, and the rest of its level if that counts. It runs what it needs."""
    name, metric = tuning.name, plan.problem.metric
    number = plan.layout.number_of(name)
    upto = plan.with_layout(Layout(plan.layout.levels[:number]))
    kind = upto.rehearse()[-1][name][0].expected_kind()
    others = [one for one in plan.layout[number].members if one != name]
    if tuning.goal == "stack" and not others:
        raise KstackError(
            f"goal='stack' tunes {name!r} for a blend with the rest of level {number}, and it is "
            "alone there. Add the others first, or use goal='solo'."
        )
    if tuning.goal == "solo" and kind not in TAKES[metric.needs]:
        raise KstackError(
            f"{name!r} predicts {kind}s, which have no {metric.name}. {GET_PROBABILITIES}, or "
            "tune it with goal='stack'."
        )
    others = others if tuning.goal == "stack" or tuning.keep else []
    needed = upto.with_layout(
        upto.layout.without(*(one for one in upto.layout[number].members if one not in others))
    )
    results: Mapping[str, Predictions] = {}
    if needed.layout:
        *_, (needed, results) = needed.run(needed.rehearse(), session)
    copies = [one for one in upto.layout.numbers if one not in results and one != name]
    inputs = upto.with_layout(upto.layout.without(*copies)).inputs(number, results)
    return inputs, [results[one] for one in others if one in results]


def _best(study: optuna.Study) -> FrozenTrial | None:
    """The best trial that ran every fold, and of equals the first."""
    whole = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
    return min(whole, key=lambda trial: sign * trial.values[0], default=None)


def _extend(
    study: optuna.Study, file: Path | None, race: Race, tuning: Tuning, deadline: float
) -> None:
    """Bring the study up to its number of trials."""
    stored, progress = study.trials, race.ledger.session.progress
    missing = max(tuning.n_trials - len(stored), 0)
    with progress.bar(f"Tuning {tuning.name}", missing, "trial") as bar:
        for trial in race.run(stored, _best(study), tuning.n_trials, deadline) if missing else ():
            with disk_faults(file):
                note_reads(study, race.ledger.reads)
                study.add_trial(trial)
            if trial.state == TrialState.COMPLETE and (best := _best(study)):
                bar.set_postfix_str(f"best {best.value:.5f}", refresh=False)
            bar.update()
    trials = study.get_trials(deepcopy=False)
    if all(trial.state == TrialState.FAIL for trial in trials[1:] or trials):
        if file:
            file.unlink()  # Or the next call would find the failures, whatever had been mended.
        raise KstackError(
            f"Every trial of {tuning.name!r} failed. The last: {trials[-1].user_attrs.get('error')}"
        )


def _summary(name: str, study: optuna.Study, more: Mapping[str, Member]) -> str:
    trials, best = study.get_trials(deepcopy=False), _best(study)
    assert best is not None
    states = [trial.state for trial in trials]
    tally = f"{count(len(trials), 'trial')}, {states.count(TrialState.PRUNED)} dropped early"
    if failed := [trial for trial in trials if trial.state == TrialState.FAIL]:
        tally += f", {len(failed)} failed ({failed[0].user_attrs.get('error')})"
    metric = study.user_attrs["metric"] + " of the blend" * (study.user_attrs["goal"] == "stack")
    before = "" if trials[0].value is None else f" from {trials[0].value:.5f}"
    values = ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in best.params.items()
    )
    outcome = f"went{before} to {best.value:.5f} with {values}"
    if not best.number:
        outcome = f"stays at {best.value:.5f}, as it was not beaten"
    added = f" Added {some(more, 10)}." * bool(more)
    return f"Tuned {name!r} ({tally}): {metric} {outcome}.{added}"
