"""`Stack.tune`: from a member's name to a study, and to the settings that are worth keeping."""

import secrets
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from numbers import Integral
from pathlib import Path

with warnings.catch_warnings():
    # In a notebook without widgets, Optuna's own progress bar complains as it is imported.
    warnings.filterwarnings("ignore", "IProgress not found")
    import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from kstack.combiners.base import Combiner
from kstack.combiners.weights import BestWeights
from kstack.engine.fingerprint import UnreadableError, digest, fingerprint
from kstack.engine.levels import Definition, Levels
from kstack.engine.nesting import Nesting
from kstack.engine.results import Results, level_data
from kstack.engine.run import deadline_after, member_error, policy_for, run_levels, validate_levels
from kstack.engine.runner import Resources, Runner
from kstack.engine.tasks import RunContext
from kstack.exceptions import KstackError
from kstack.io.audit import audit_level
from kstack.members.base import LevelData
from kstack.members.combiner import blend
from kstack.members.imported import Imported
from kstack.members.model import Model
from kstack.members.parameters import with_params
from kstack.messages import count, notice, some, suggest
from kstack.scoring.kinds import GET_PROBABILITIES, TAKES
from kstack.scoring.predictions import Predictions
from kstack.tuning.history import TuningHistory
from kstack.tuning.racing import Candidate, Objective, Racing
from kstack.tuning.sampling import Sampler
from kstack.tuning.spaces import Space, built_in
from kstack.tuning.storage import (
    explaining_disk_errors,
    is_current,
    note_reads,
    open_study,
    quiet_optuna,
)

_GOALS = ("solo", "stack")
#: A trial with less weight than this in the blend is not worth a member.
_LEAST_WEIGHT = 0.02


@dataclass(frozen=True)
class SearchOptions:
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


def tune(
    definition: Definition, history: TuningHistory, options: SearchOptions, resources: Resources
) -> tuple[Levels, TuningHistory, optuna.Study]:
    """The levels with the member's best setting and any further trials, and the study."""
    deadline, name = deadline_after(options.timeout, "timeout"), options.name
    space_digest = _digest_of(options.space, "space=")
    levels, history = history.undo(definition.levels, name, space_digest)
    definition = replace(definition, levels=levels, tuned=history.tuned)
    member, metric = levels.member(name), definition.dataset.metric
    if isinstance(member, Imported):
        raise KstackError(f"{name!r} is imported, so there is nothing to fit. Tune one of yours.")
    space = options.space or built_in(name, member)
    direction = StudyDirection.MAXIMIZE if metric.greater_is_better else StudyDirection.MINIMIZE
    with quiet_optuna(), resources.runner(RunContext(definition.seed)) as runner:
        sampler = Sampler(space, definition.seed, direction)
        sampler.as_given(member)  # A faulty space fails here, before any fit.
        level, others = _run_other_members(Results(definition), options, runner)
        objective = Objective(
            name, member, level, runner, others if options.goal == "stack" else ()
        )
        as_given = objective.tasks(member)
        identity = digest(
            [task.key for task in as_given.tasks],
            space_digest if options.space else _digest_of(space, "The space"),
            _digest_of(metric, "The metric"),
            [runner.context.digests(other.oof) for other in objective.partners],
            definition.seed,
            *map(runner.context.digests, definition.dataset.metric_inputs),
        )
        attrs = {"metric": metric.name, "goal": options.goal}
        # A study that is outdated is left as it is, and the next one begins beside it.
        while True:
            with open_study(resources.caches, identity, name, direction, attrs) as (study, file):
                with explaining_disk_errors(file):
                    usable = is_current(study, name, runner.store.cache, may_read=as_given.may_read)
                if usable:
                    _extend(study, file, objective, sampler, options.n_trials, deadline)
                    break
            identity = digest(identity)
        best = _best(study)
        assert best is not None
        winner = with_params(member, sampler.replay(best)) if best.number else None
        more = _worth_keeping(study, objective, sampler, others, options.keep)
        chosen = [objective.tasks(one) for one in (winner or member, *more.values())]
        runner.store.record_use(
            chosen, f"tune {space_digest}", level.dataset, runner.context.digests
        )
    if len(study.trials) > 2 and len({trial.value for trial in study.trials}) == 1:
        notice(
            f"Every trial of {name!r} scored exactly the same. Check the parameters' spelling: "
            "LightGBM and XGBoost ignore names that they do not know."
        )
    resources.progress.say(_summary(name, study, more))
    return *history.apply(levels, name, space_digest, winner, more), study


def _digest_of(value: object, what: str) -> str:
    try:
        found = fingerprint(value)
    except UnreadableError as error:
        notice(f"{what} cannot be fingerprinted ({error}), so this study cannot be resumed.")
        return secrets.token_hex()
    return digest(found.parameters, found.code)


def _run_other_members(
    results: Results, options: SearchOptions, runner: Runner
) -> tuple[LevelData, list[Predictions]]:
    """Run the levels below the member, and the rest of its level if that counts.

    Returns what the member is given, and the predictions of that rest.
    """
    name, metric = options.name, results.dataset.metric
    number = results.levels.number_of(name)
    validated = validate_levels(results, top=number)
    kind = validated[-1].pop(name)[0].expected_kind()
    levels = results.levels
    students = levels.with_students([name])  # They cannot run without it.
    others = [other for other in levels[number].members if other not in students]
    if options.goal == "stack" and not others:
        raise KstackError(
            f"goal='stack' tunes {name!r} for a blend with the rest of level {number}, and it is "
            "alone there. Add the others first, or use goal='solo'."
        )
    if options.goal == "solo" and kind not in TAKES[metric.needs]:
        raise KstackError(
            f"{name!r} predicts {kind}s, which have no {metric.name}. {GET_PROBABILITIES}, or "
            "tune it with goal='stack'."
        )
    needed = others
    if options.goal == "solo" and not options.keep:
        needed = [other for other in others if name in levels.with_students([other])]
    validated[-1] = {other: one for other, one in validated[-1].items() if other in needed}
    run_levels(results, validated if needed else validated[:-1], runner, audit=audit_level)
    rest = [results[other] for other in others if other in results.predictions]
    level = Nesting(results, runner).with_splits(
        level_data(results, number), number, [name], partial(policy_for, runner, inf)
    )
    if level is None:
        raise member_error(others, runner, results)
    return level, rest


def _best(study: optuna.Study) -> FrozenTrial | None:
    """The best trial that ran every fold, and of equals the first."""
    whole = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
    return min(whole, key=lambda trial: sign * trial.values[0], default=None)


def _extend(
    study: optuna.Study,
    file: Path | None,
    objective: Objective,
    sampler: Sampler,
    n_trials: int,
    deadline: float,
) -> None:
    """Bring the study up to its number of trials."""
    runner, stored = objective.runner, study.trials
    missing = max(n_trials - len(stored), 0)
    with runner.progress.bar(f"Tuning {objective.name}", missing, "trial") as bar:

        def store(trial: FrozenTrial) -> None:
            with explaining_disk_errors(file):
                note_reads(study, runner.reads)
                study.add_trial(trial)
            if trial.state == TrialState.COMPLETE and (best := _best(study)):
                bar.set_postfix_str(f"best {best.value:.5f}", refresh=False)
            bar.update()

        if missing:
            best = _best_candidate(study, objective, sampler)
            runner.run(
                Racing(
                    objective,
                    sampler,
                    stored,
                    best,
                    n_trials=n_trials,
                    on_trial=store,
                    deadline=deadline,
                )
            )
    trials = study.get_trials(deepcopy=False)
    if all(trial.state == TrialState.FAIL for trial in trials[1:] or trials):
        if file:
            file.unlink()  # Or the next call would find the failures, whatever had been fixed.
        error = trials[-1].user_attrs.get("error")
        raise KstackError(f"Every trial of {objective.name!r} failed. The last: {error}")


def _best_candidate(
    study: optuna.Study, objective: Objective, sampler: Sampler
) -> Candidate | None:
    """The study's best trial with all its folds, which are fitted again if the cache lacks them."""
    if (best := _best(study)) is None:
        return None
    candidate = objective.candidate(sampler.replay(best), best.number)
    return candidate if objective.complete([candidate], objective.n_folds) else None


def _worth_keeping(
    study: optuna.Study,
    objective: Objective,
    sampler: Sampler,
    others: Sequence[Predictions],
    keep: int,
) -> dict[str, Model | Combiner]:
    """The trials with the most weight in a blend with the winner and the rest of the level.

    Racing prunes most trials that differ from the winner, and those are the ones that add to it.
    So each is weighed on the split that it ran first, and the likely ones then run the rest.
    """
    if not keep:
        return {}
    best, n_folds = _best(study), objective.n_folds
    numbers = {
        objective.candidate(sampler.replay(trial), trial.number): trial.number
        for trial in study.get_trials(deepcopy=False)
        if trial.value is not None and trial != best
    }
    winner = _best_candidate(study, objective, sampler)
    # Unlike a metric that moves in steps, log loss gives each member its due.
    combiner = BestWeights(None if objective.level.dataset.task == "regression" else "logloss")

    def weigh(candidates: Sequence[Candidate], splits: Sequence[int]) -> dict[Candidate, float]:
        predictions = [objective.predictions(one, splits) for one in (winner, *candidates) if one]
        weights = blend([*others, *predictions], combiner).weights
        assert weights is not None
        return dict(zip(candidates, weights.iloc[len(weights) - len(candidates) :], strict=True))

    def heaviest(weights: Mapping[Candidate, float], most: int) -> list[Candidate]:
        ranked = sorted(weights, key=lambda one: -weights[one])
        return [one for one in ranked[:most] if weights[one] >= _LEAST_WEIGHT]

    started, on_first_split = objective.complete(list(numbers), 1), dict[Candidate, float]()
    for split in range(n_folds):
        on_first_split |= weigh([one for one in started if one.first_splits(1) == [split]], [split])
    likely = objective.complete(heaviest(on_first_split, 2 * keep), n_folds)
    kept = heaviest(weigh(likely, range(n_folds)), keep)
    return {f"{objective.name}_{numbers[one]}": one.member for one in kept}


def _summary(name: str, study: optuna.Study, more: Collection[str]) -> str:
    trials, best = study.get_trials(deepcopy=False), _best(study)
    assert best is not None
    states = [trial.state for trial in trials]
    tally = f"{count(len(trials), 'trial')}, {states.count(TrialState.PRUNED)} pruned"
    if failed := [trial for trial in trials if trial.state == TrialState.FAIL]:
        tally += f", {len(failed)} failed ({failed[0].user_attrs.get('error')})"
    metric = study.user_attrs["metric"]
    if study.user_attrs["goal"] == "stack":
        metric += " of the blend"
    before = "" if trials[0].value is None else f" from {trials[0].value:.5f}"
    values = ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in best.params.items()
    )
    outcome = f"went{before} to {best.value:.5f} with {values}"
    if not best.number:
        outcome = f"stays at {best.value:.5f}, as it was not beaten"
    added = f" Added {some(more, 10)}." if more else ""
    return f"Tuned {name!r} ({tally}): {metric} {outcome}.{added}"
