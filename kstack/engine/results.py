"""`Results`: what a run leaves behind, and how a member's fold results become its predictions."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.parallel import Parallel, delayed

from kstack._typing import Array, Batch, Kind
from kstack.data.dataset import Dataset
from kstack.data.folds import Folds, folds_above
from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.engine.levels import Definition, Levels
from kstack.engine.reads import Reads
from kstack.engine.tasks import MemberTasks
from kstack.exceptions import KstackError
from kstack.members.base import FoldResult, LevelData, Prepared
from kstack.members.imported import VERSION_MARK
from kstack.scoring.kinds import downcast
from kstack.scoring.predictions import NOT_NESTED, Predictions, best_of, common_rows, normalize_rows

#: Predictions with more numbers than this are held in float32.
_LARGE = 1_000_000


@dataclass(frozen=True)
class FoldEnsemble:
    """The fitted models whose mean predicts one target: those of the folds, or the refits."""

    models: Sequence[Callable[[Batch], Array]]
    #: Whether they predict on the log1p scale.
    log: bool
    thread_safe: bool
    #: What was fitted, and a digest of the user's code in it as that was for the fits.
    spec: object
    code: str
    #: The files and environment variables that this code read for the fits.
    reads: Reads

    @property
    def is_outdated(self) -> bool:
        """Whether that code has been edited since. The models would run it as it is now."""
        return bool(self.code) and _code_of(self.spec) != self.code

    def predict(self, batch: Batch, cores: int) -> Array:
        parallel = Parallel(cores if self.thread_safe else 1, backend="threading")
        mean = _mean(parallel(delayed(model)(batch) for model in self.models))
        return np.expm1(mean) if self.log else mean


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What ``stack.results`` holds: all that runs have left for the stack as it is now.

    Index it by a member's name, or iterate over the names, as you would the stack.

    Attributes
    ----------
    predictions : dict of Predictions
        Those of the members that are up to date.
    models : dict
        After ``run(keep_models=True)``, each member's fitted models for each target.
    skipped : list of str
        The members that the last run had no time for, and those that need them.
    failed : dict of str
        The cause for each member that failed in the last run.
    duplicates : dict of str
        Imports that are left out, each with the name of the member that it repeats.
    """

    definition: Definition
    predictions: dict[str, Predictions] = field(default_factory=dict)
    models: dict[str, Sequence[FoldEnsemble]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    duplicates: dict[str, str] = field(default_factory=dict)
    #: Each member's class and parameters at its run, since the user may go on to edit them.
    parameters: dict[str, object] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Predictions:
        """A member's predictions. The only version of an import needs no hash in its name."""
        if name in self.predictions:
            return self.predictions[name]
        members = self.definition.levels.members
        versions = [full for full in members if full.startswith(f"{name}{VERSION_MARK}")]
        if name not in members and len(versions) == 1:
            return self[versions[0]]
        self.definition.levels.number_of(name)
        if name in self.duplicates:
            raise KstackError(
                f"The stack has no member {name!r}: it was a duplicate of "
                f"{self.duplicates[name]!r}. Use that one."
            )
        if name in self.skipped:
            raise KstackError(
                f"The last run had no time for {name!r}, or for what it needs. Call run() with a "
                "longer time_limit, or with none."
            )
        raise KstackError(
            f"{name!r} has no results for the stack as it is now. Call run(); it fits only "
            "what the cache lacks."
        )

    def __iter__(self) -> Iterator[str]:
        """The members' names, from level 1 up."""
        return iter(self.levels.members)

    def __repr__(self) -> str:
        return (
            f"<Results of {len(self.predictions)} of {len(self.definition.levels.members)} members>"
        )

    @property
    def dataset(self) -> Dataset:
        return self.definition.dataset

    @property
    def levels(self) -> Levels:
        """The definition's levels, less the members that are skipped or duplicates."""
        return self.definition.levels.without(*self.skipped, *self.duplicates)

    @property
    def final(self) -> Predictions:
        """The best member of the top level, compared on the same rows."""
        levels = self.levels
        return best_of([self[name] for name in levels[len(levels) or 1].members])

    def member(self, name: str | None) -> Predictions:
        """The member of that name, or else `final`."""
        return self.final if name is None else self[name]

    def select(self, names: Collection[str] | None = None) -> dict[str, Predictions]:
        """Some members, by default all. Each must be up to date."""
        names = self.levels.members if names is None else names
        if not names:
            raise KstackError("The stack has no members. Call add_level(), and then run().")
        return {name: self[name] for name in names}

    def in_use(self, kept: Mapping[str, FoldResult]) -> dict[str, FoldResult]:
        """Those of some fold results whose models are among ``models``."""
        ensembles = [one for by_target in self.models.values() for one in by_target]
        used = {id(model) for ensemble in ensembles for model in ensemble.models}
        return {key: result for key, result in kept.items() if id(result.model) in used}

    def after_change(self, definition: Definition, level: int, names: Collection[str]) -> "Results":
        """The results that still hold once the members ``names`` of a level have changed."""
        # What stands on a level that lacked a member for want of time is outdated too.
        level = min([level, *map(self.definition.levels.number_of, self.skipped)])
        numbers = definition.levels.numbers
        unchanged = numbers.keys() - definition.levels.with_students(names)
        n_levels = min(len(definition.levels), len(self.definition.levels))
        if level <= n_levels and definition.is_nested(level) != self.definition.is_nested(level):
            level -= 1  # All the members of a level are nested, or none.
        valid = {name for name in unchanged if numbers[name] <= level}
        return Results(
            definition,
            predictions={name: one for name, one in self.predictions.items() if name in valid},
            models={name: one for name, one in self.models.items() if name in valid},
            failed={name: one for name, one in self.failed.items() if name in valid},
            duplicates={name: one for name, one in self.duplicates.items() if name in unchanged},
            parameters=dict(self.parameters),
        )


def level_data(results: Results, number: int, *, predicts_later: bool = False) -> LevelData:
    """What a level is given, once the members that it sees have their results."""
    definition, levels = results.definition, results.levels
    first_folds, teachers = definition.first_folds, dict(results.predictions)
    if number == 1:
        return LevelData(
            results.dataset, first_folds, predicts_later=predicts_later, teachers=teachers
        )
    level, below = levels[number], [results[name] for name in levels.seen_by(number)]
    if not below:
        raise KstackError(
            f"Level {number} has no members to learn from. Add one below it, or replace the "
            f"level with add_level(..., level={number})."
        )
    highest = max(below, key=lambda member: levels.number_of(member.name))
    base = level.cv if isinstance(level.cv, Folds) else highest.folds
    n_splits = level.cv if isinstance(level.cv, int) else None
    folds = folds_above(base, common_rows(below), results.dataset, definition.seed, n_splits)
    leaks = (
        level.nested is False
        and definition.needs_nesting(number)
        and first_folds.is_cross_validation
    )
    return LevelData(
        results.dataset,
        folds,
        below,
        level.passthrough,
        all_targets=level.all_targets,
        predicts_later=predicts_later,
        teachers=teachers,
        caveats=(NOT_NESTED,) if leaks else (),
    )


def aggregate(
    member: MemberTasks,
    results: Mapping[str, FoldResult],
    level: LevelData,
    n_seeds: int,
    splits: Sequence[int] | None = None,
) -> Predictions:
    """Average a member's first ``n_seeds`` over all its splits or some, and join its targets."""
    dataset, folds = level.dataset, member.folds
    indices = range(len(folds)) if splits is None else splits
    if splits is not None:
        folds = replace(folds, splits=tuple(folds[index] for index in splits))
    used: list[FoldResult] = []
    for_test: list[list[FoldResult]] = []
    by_target = []
    for target, prepared in enumerate(member.prepared):
        by_split = [_over_seeds(member, results, target, index, n_seeds) for index in indices]
        of_folds = [result for seeds in by_split for result in seeds]
        refits = _refits(member, results, target, n_seeds)
        valid = [_mean([result.valid for result in seeds]) for seeds in by_split]
        test = _mean([result.test for result in refits or of_folds])
        arrays = [folds.out_of_fold(valid), test, *valid]
        by_target.append([np.expm1(array) for array in arrays] if prepared.log else arrays)
        used += [*of_folds, *refits]
        for_test.append(refits or of_folds)

    kind: Kind = "margin" if any(result.kind == "margin" for result in used) else used[0].kind
    oof, test, *valid = (dataset.from_targets(arrays) for arrays in zip(*by_target, strict=True))
    oof, test = (normalize_rows(values, kind, dataset) for values in (oof, test))
    if oof.size > _LARGE:
        oof, test = downcast(oof), downcast(test)
    converged = all(result.info.get("converged") is not False for result in used)
    weights = _combiner_weights(for_test, level)
    caveats = [*level.caveats, *(text for below in level.below for text in below.caveats)]
    return Predictions(
        name=member.name,
        oof=oof,
        test=None if level.test is None else test,
        kind=kind,
        dataset=dataset,
        folds=folds,
        source="cached",
        threshold=next(result.threshold for result in used if result.kind == kind),
        weights=None if weights is None else weights.mean(axis=1).rename("weight"),
        weights_by_target=weights,
        n_seeds=n_seeds,
        seconds=sum(result.seconds for result in dict.fromkeys(used)),
        notes=() if converged else ("did not converge",),
        caveats=tuple(dict.fromkeys(caveats)),
        by_split=valid if folds.times_validated.max() > 1 else None,
    )


def kept_models(
    member: MemberTasks, results: Mapping[str, FoldResult], n_seeds: int
) -> list[FoldEnsemble] | None:
    """The models that predict new rows, for each target. None unless all of them were kept."""
    ensembles = []
    for target, prepared in enumerate(member.prepared):
        used = _refits(member, results, target, n_seeds) or [
            result
            for index in range(len(member.folds))
            for result in _over_seeds(member, results, target, index, n_seeds)
        ]
        if any(result.model is None for result in used):
            return None
        ensembles.append(_ensemble(prepared, used))
    return ensembles


def _over_seeds(
    member: MemberTasks, results: Mapping[str, FoldResult], target: int, index: int, n_seeds: int
) -> list[FoldResult]:
    return [results[by_target[target][index].key] for by_target in member.by_seed[:n_seeds]]


def _refits(
    member: MemberTasks, results: Mapping[str, FoldResult], target: int, n_seeds: int
) -> list[FoldResult]:
    if not member.prepared[target].refit:
        return []
    return _over_seeds(member, results, target, len(member.folds), n_seeds)


def _ensemble(member: Prepared, results: Sequence[FoldResult]) -> FoldEnsemble:
    return FoldEnsemble(
        models=[result.model for result in results],
        log=member.log,
        thread_safe=member.suits_threads,
        spec=member.spec,
        code=_code_of(member.spec),
        reads={name: found for one in results for name, found in (one.reads or {}).items()},
    )


def _code_of(spec: object) -> str:
    try:
        return fingerprint(spec).code
    except UnreadableError:
        return ""


def _mean(arrays: Sequence[Array]) -> Array:
    total = np.zeros(arrays[0].shape)
    for array in arrays:
        total += array
    return total / len(arrays)


def _combiner_weights(
    by_target: Sequence[Sequence[FoldResult]], level: LevelData
) -> pd.DataFrame | None:
    """Each member's mean weight in a combiner's fits, with a column for each target."""
    weights: list[Any] = [result.info.get("weights") for fits in by_target for result in fits]
    if None in weights or set(map(len, weights)) != {len(level.below)}:
        return None
    means = np.reshape(weights, (len(by_target), -1, len(level.below))).mean(axis=1)
    names = [member.name for member in level.below]
    return pd.DataFrame(means.T, names, [target.name for target in level.dataset.targets])
