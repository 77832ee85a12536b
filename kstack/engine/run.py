"""Running a stack: validate every level, and then fit the levels from the bottom up."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from numbers import Real
from typing import TypeAlias

import numpy as np
import psutil

from kstack.data.folds import Folds
from kstack.engine.levels import describe_member, prepare_member, prepare_splits
from kstack.engine.nesting import Nesting
from kstack.engine.results import Results, aggregate, kept_models, level_data
from kstack.engine.runner import LongestFirst, Policy, Runner
from kstack.engine.tasks import MemberTasks, RunContext
from kstack.engine.time_limit import TimeLimit
from kstack.exceptions import KstackError, MemberError
from kstack.members.base import LevelData, Prepared
from kstack.members.combiner import PreparedCombiner
from kstack.members.imported import Imported
from kstack.messages import count, notice, some
from kstack.scoring.predictions import (
    BUILT_ON_TUNED,
    TUNED,
    TUNING_NOTES,
    Predictions,
)

#: A level's members by name, each prepared for each target.
PreparedLevel: TypeAlias = dict[str, Sequence[Prepared]]

#: Under a time limit, the least and the most of what is left that is kept for the levels above.
_RESERVE = (0.03, 0.4)
#: The seconds that it takes to stop one level and prepare the next.
_BETWEEN_LEVELS = 0.5


def deadline_after(seconds: float | None, option: str) -> float:
    """The time on the monotonic clock when a limit that starts now runs out."""
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise KstackError(f"{option}={seconds!r} must be a number of seconds above zero, or None.")
    return inf if seconds is None else time.monotonic() + seconds


def validate_levels(
    results: Results, *, predicts_later: bool = False, top: int | None = None
) -> list[PreparedLevel]:
    """Prepare each level up to ``top``, so that a mistake shows before any fit.

    The levels above the first are prepared on placeholders, and again when their turn comes.
    """
    results.dataset.require_features()
    levels = results.levels.levels[:top]
    if not levels:
        raise KstackError("The stack has no members. Call add_level() before run().")
    placeholders = replace(results, predictions={})
    prepared = []
    for number, level in enumerate(levels, 1):
        stages, to_fit = results.definition.levels.stages(number), level.to_fit
        members: PreparedLevel = {}
        data = level_data(placeholders, number, predicts_later=predicts_later)
        for stage in stages:
            if members:  # These are students of the members so far.
                data = replace(data, teachers={**data.teachers, **_placeholders(members, data)})
            members |= {name: prepare_member(name, to_fit[name], data) for name in stage}
        prepared.append(members)
        for name, member in level.imports.items():
            member.require_rows(data.folds, data.dataset)
            placeholders.predictions[name] = member.on(data.folds, data.dataset)
        if number < len(levels):
            placeholders.predictions.update(_placeholders(members, data))
    _check_memory(prepared[0], level_data(placeholders, 1))
    return prepared


def run_levels(
    results: Results,
    validated: Sequence[PreparedLevel],
    runner: Runner,
    *,
    audit: Callable[[Results, int], None],
    predicts_later: bool = False,
    deadline: float = inf,
) -> None:
    """Fit the ``validated`` members, and enter them in ``results`` level by level.

    ``audit`` is called on each level with imports, once it has its results. ``deadline`` is on the
    monotonic clock. If a member fails, the rest of its level finishes, and then `MemberError` is
    raised.
    """
    nesting = None
    for number, prepared in enumerate(validated, 1):
        if not _has_inputs(results, number):
            continue
        data = level_data(results, number, predicts_later=predicts_later)
        imports = results.definition.levels[number].imports
        for names, ends in _stages(results, validated, number, data.folds, deadline):
            given = replace(data, teachers=dict(results.predictions))
            has_students = any(map(results.definition.levels.teachers_of, names))
            if has_students or results.definition.is_nested(number):
                nesting = nesting or Nesting(results, runner)
                until = _level_deadline(ends, [prepared], data.folds)
                nested = nesting.with_splits(
                    given, number, names, partial(policy_for, runner, until)
                )
                if nested is None:
                    if not runner.failures:
                        _skip(results, names, "There was no time for the further fits that serve")
                    continue
                given = nested
            reusable = prepared if number == 1 and not has_students else {}
            members = _member_tasks(results, names, given, runner.context, reusable)
            runner.add(members)
            _announce(members, runner, given)
            at_least_one = not (results.predictions or imports)
            runner.run(policy_for(runner, ends, members, at_least_one), f"Level {number}")
            _collect(members, runner, given, results)

        for name in imports:
            if name not in results.duplicates:
                results.predictions[name] = imports[name].on(data.folds, data.dataset)
        if imports:
            audit(results, number)
        if runner.failures:
            raise member_error(prepared, runner, results)
        runner.clear()


def policy_for(
    runner: Runner, deadline: float, members: Sequence[MemberTasks], at_least_one: bool = False
) -> Policy:
    """The policy that runs some members by a deadline, which may be infinite."""
    if deadline == inf:
        return LongestFirst(runner, (task for member in members for task in member.tasks))
    return TimeLimit(runner, members, deadline, at_least_one=at_least_one)


def _has_inputs(results: Results, number: int) -> bool:
    """Whether a level can run. If all that it would see was skipped, its members are too."""
    levels = results.levels
    if number > len(levels):
        return False
    if number == 1 or not results.skipped or levels.seen_by(number):
        return True
    _skip(results, levels[number].members, "Their inputs were skipped, so leaving out")
    return False


def _stages(
    results: Results, validated: Sequence[PreparedLevel], number: int, folds: Folds, deadline: float
) -> Iterator[tuple[list[str], float]]:
    """The groups of a level's members that run in turn, each with the time when it must end.

    A student whose teacher has no results by then is left out.
    """
    definition = results.definition
    deadline = _level_deadline(deadline, validated[number:], folds)
    if folds.is_cross_validation and any(
        map(definition.is_nested, range(number + 1, len(validated) + 1))
    ):
        # Nesting will fit these members on K (K - 1) / 2 more splits, which are smaller.
        deadline = _share_of(deadline, 2 / max(len(folds), 4))
    stages, teachers_of = definition.levels.stages(number), definition.levels.teachers_of
    for n_done, stage in enumerate(stages):
        names = [name for name in stage if name in validated[number - 1]]
        skipped = [name for name in names if set(teachers_of(name)) & set(results.skipped)]
        _skip(results, skipped, "Their teachers were skipped, so leaving out")
        names = [name for name in names if set(teachers_of(name)) <= results.predictions.keys()]
        if names:
            yield names, _share_of(deadline, 1 / (len(stages) - n_done))


def _member_tasks(
    results: Results,
    names: Sequence[str],
    data: LevelData,
    context: RunContext,
    reusable: PreparedLevel,
) -> list[MemberTasks]:
    """Some members' tasks. Those that need a member that was skipped are skipped too.

    All but the ``reusable`` were prepared on placeholders, and are prepared again.
    """
    members, unable = [], []
    for name in names:
        member = results.definition.levels.member(name)
        assert not isinstance(member, Imported)
        try:
            prepared = reusable.get(name) or prepare_member(name, member, data)
        except KstackError:
            if not results.skipped:
                raise
            unable.append(name)
            continue
        by_split = prepare_splits(name, member, data)
        members.append(MemberTasks(name, prepared, data.folds, context, by_split=by_split))
    _skip(results, unable, "Their inputs were skipped, so leaving out")
    return members


def _skip(results: Results, names: Collection[str], why: str) -> None:
    if names:
        notice(f"{why} {some(names, 10)}. Run again to carry on from the cache.")
        results.skipped.extend(names)


def _announce(members: Sequence[MemberTasks], runner: Runner, data: LevelData) -> None:
    """Say why each member that was fitted before must be fitted again."""
    for member in members:
        if not any(map(runner.is_pending, member.tasks)):
            continue
        if member.unreadable and runner.store.cache:
            notice(
                f"{member.name!r} runs uncached and on its own, since it cannot be fingerprinted "
                f"({member.unreadable}). Create locks and open files inside fit, and refer to your "
                "own functions and modules by their names."
            )
        changes = runner.store.cache_miss_reasons(member, upper_level=bool(data.below))
        # A combiner takes no time, and is fitted again whenever anything below it is.
        if changes and not isinstance(member.prepared[0], PreparedCombiner):
            runner.progress.say(f"Fitting {member.name!r} again: {' and '.join(changes)} changed.")
        # Now as well as at the end, so that the fits of a killed run do not look outdated.
        runner.store.record_run(member, data.dataset, runner.context.digests)


def _collect(
    members: Sequence[MemberTasks], runner: Runner, data: LevelData, results: Results
) -> None:
    """Enter each member of a level in the results: as finished, skipped or failed."""
    skipped = []
    for member in members:
        name = member.name
        if member in runner.failures:
            results.failed[name] = runner.failures[member][1].cause
        elif n_seeds := runner.finished_seeds(member):
            runner.store.record_run(member, data.dataset, runner.context.digests)
            tuned = name in results.definition.tuned
            teachers = [results[one] for one in results.definition.levels.teachers_of(name)]
            results.predictions[name] = _predictions(
                member, n_seeds, runner, data, teachers, tuned=tuned
            )
            results.parameters[name] = describe_member(results.definition.levels.member(name))
            if models := kept_models(member, runner.results, n_seeds):
                results.models[name] = models
        else:
            skipped.append(name)
    _skip(results, skipped, "There was no time for")


def _predictions(
    member: MemberTasks,
    n_seeds: int,
    runner: Runner,
    data: LevelData,
    teachers: Sequence[Predictions],
    *,
    tuned: bool,
) -> Predictions:
    """A member's predictions, with the notes that the leaderboard shows."""
    notes = []
    if tuned:
        notes.append(TUNED)
    elif any(note in TUNING_NOTES for other in (*data.below, *teachers) for note in other.notes):
        notes.append(BUILT_ON_TUNED)
    if member.unreadable and runner.store.cache:
        notes.append("not cached")
    if member in runner.store.irreproducible:
        notes.append("kept models disagree with the cache")
    if n_seeds < member.n_seeds:
        notes.append(f"{n_seeds} of {member.n_seeds} seeds")
    used = [task for repeat in range(n_seeds) for task in member.tasks_of_seed(repeat)]
    caveats = [text for prepared in member.prepared for text in prepared.caveats(data)]
    caveats += [text for teacher in teachers for text in teacher.caveats]
    predictions = aggregate(member, runner.results, data, n_seeds)
    return replace(
        predictions,
        source="fitted" if any(task.key in runner.fitted for task in used) else "cached",
        notes=(*notes, *predictions.notes),
        caveats=tuple(dict.fromkeys([*caveats, *predictions.caveats])),
    )


def member_error(names: Collection[str], runner: Runner, results: Results) -> MemberError:
    """The error for the runner's failures, on the level that has the members ``names``."""
    lines = []
    for member, (task, failure) in runner.failures.items():
        place = "its refit on all rows" if task.index is None else f"fold {task.index}"
        if member.name in results.predictions:  # Its usual fits have finished.
            place = "a further split, for nesting or pseudo-labels"
        if len(member.prepared) > 1:
            place += f" of target {task.prepared.target.name!r}"
        lines.append(f"Member {member.name!r} failed on {place}: {failure.describe()}")
    advice = "Fix or remove what failed, and run again."
    if n_finished := sum(name in results.predictions for name in names):
        advice = f"{count(n_finished, 'other member')} finished and will be kept. {advice}"
    error = MemberError("\n".join([*lines, advice]))
    error.causes = {member.name: failure.cause for member, (_, failure) in runner.failures.items()}
    for member, (_, failure) in runner.failures.items():
        if failure.traceback:
            error.add_note(f"\nIn {member.name!r}:\n{failure.traceback}")
    return error


def _level_deadline(deadline: float, above: Sequence[PreparedLevel], folds: Folds) -> float:
    """When a level must end, to leave time for those ``above``."""
    if not above or deadline == inf:
        return deadline
    members = [one for level in above for prepared in level.values() for one in prepared]
    n_rows = int(np.count_nonzero(folds.times_validated))
    needed = _BETWEEN_LEVELS + len(folds) * sum(member.cost(n_rows) for member in members) / 2
    least, most = (share * max(deadline - time.monotonic(), 0) for share in _RESERVE)
    return deadline - min(least + needed, most)


def _share_of(deadline: float, share: float) -> float:
    """When a share of the time until a deadline has passed."""
    now = time.monotonic()
    return min(now + share * (deadline - now), deadline)


def _placeholders(members: PreparedLevel, data: LevelData) -> Mapping[str, Predictions]:
    """Predictions of the right shape, kind and coverage, all zero."""
    dataset = data.dataset
    columns = (dataset.n_outputs,) if dataset.n_outputs > 1 else ()
    oof = np.zeros((dataset.n_rows, *columns), np.float32)
    oof[data.folds.times_validated == 0] = np.nan
    test = None if data.test is None else np.zeros((dataset.n_test, *columns), np.float32)
    return {
        name: Predictions(
            name=name,
            oof=oof,
            test=test,
            kind=prepared[0].expected_kind(),
            dataset=dataset,
            folds=data.folds,
            source="fitted",
        )
        for name, prepared in members.items()
    }


def _check_memory(members: PreparedLevel, data: LevelData) -> None:
    """Refuse a first level that cannot fit in memory.

    Only what a run is sure to hold counts, at four bytes a number, so no refusal is wrong.
    """
    dataset, folds, memory = data.dataset, data.folds, _total_memory()
    n_seeds = sum(prepared[0].n_seeds for prepared in members.values())
    per_seed = sum(len(valid) + dataset.n_test for _, valid in folds.splits)
    n_rows = n_seeds * per_seed + len(members) * (dataset.n_rows + dataset.n_test)
    size = 4 * dataset.n_outputs * n_rows
    cause = f"The predictions of level 1 would take {size / 1e9:,.0f} GB"
    cure = "Use fewer members, seeds or folds, or blending"
    for name, prepared in members.items():
        if (table := prepared[0].table_bytes()) > size:
            size = table
            cause = f"The table of {name!r} would take {size / 1e9:,.0f} GB once it is dense"
            cure = "Pass a SciPy sparse matrix, as from frame.sparse.to_coo(), or fewer features"
    if size > memory:
        raise KstackError(f"{cause}, and this machine has {memory / 1e9:,.0f} GB. {cure}.")


def _total_memory() -> int:
    """This machine's memory and swap, in bytes."""
    try:
        swap = psutil.swap_memory().total
    except (RuntimeError, OSError):  # As on Windows with its performance counters switched off.
        swap = 0
    return int(psutil.virtual_memory().total + swap)
