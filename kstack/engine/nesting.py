"""Inputs that carry none of a split's validation labels: nested levels, and pseudo-labels by fold.

A member's usual predictions for a split's training rows come from models that learned its
validation rows. `Nesting` replaces them by those of further fits, which go without those rows too.
Such a fit needs inputs of its own if it is above level 1, so the fits are first planned from the
top down, and then run from the bottom up.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TypeAlias
from zlib import crc32

import numpy as np

from kstack._typing import Array, Rows, Split
from kstack.data.folds import Folds, folds_above
from kstack.engine.levels import interface_of, prepare_member
from kstack.engine.results import Results, aggregate, level_data
from kstack.engine.runner import Policy, Runner
from kstack.engine.tasks import MemberTasks
from kstack.members.base import LevelData
from kstack.members.imported import Imported
from kstack.members.introspection import is_function
from kstack.members.model import Model
from kstack.messages import count, some
from kstack.scoring.predictions import IMPORTS_NOT_NESTED, Predictions

#: Further splits are numbered up to about this.
_MAX_INDEX = 10**6

PolicyFor: TypeAlias = Callable[[Sequence[MemberTasks]], Policy]


@dataclass(eq=False)
class _Sources:
    """Where the fits on one split of a level take their inputs from, if not from the usual fits."""

    #: Whether the fits are the level's own, and else whether they predict the test rows.
    is_outer: bool
    with_test: bool
    #: For a member below, some rows with the further fit that predicts them, or with their values.
    oof: dict[str, list[tuple[Rows, "_Fit | Array"]]] = field(default_factory=dict)
    #: For a teacher or a member below, the fit that predicts the test rows. None for an import.
    tests: dict[str, "_Fit | None"] = field(default_factory=dict)
    #: Whether an import has learned the validation rows, which cannot be helped.
    has_leaking_import: bool = False
    #: Whether a validation row's inputs depend on the labels of other validation rows.
    carries_labels: bool = False

    def fits(self) -> Iterator["_Fit"]:
        parts = (source for pairs in self.oof.values() for _, source in pairs)
        return (one for one in (*parts, *self.tests.values()) if isinstance(one, _Fit))


@dataclass(eq=False)
class _Fit:
    """A further fit of a member, which sees no label of the rows that it predicts."""

    name: str
    train: Rows
    valid: Rows
    index: int
    sources: _Sources
    #: Once it has run, its predictions for ``valid`` and for any test rows.
    values: Array | None = None
    test: Array | None = None


class Nesting:
    """Plans and runs the further fits of one run. Those that two splits share are made once."""

    def __init__(self, results: Results, runner: Runner) -> None:
        self._results, self._runner = results, runner
        self._fits: dict[Hashable, _Fit] = {}
        self._sources: dict[Hashable, _Sources] = {}
        #: Equal rows are one array, which is then held and hashed once.
        self._rows: dict[bytes, Rows] = {}
        self._levels = levels = results.definition.levels
        #: On level 1, a teacher's fits serve its students too, and a function may read `X_test`.
        self._always_with_test: set[str] = set()
        for name, member in levels[1].to_fit.items():
            self._always_with_test.update(levels.teachers_of(name))
            if isinstance(member, Model) and is_function(member.estimator):
                self._always_with_test.add(name)

    def with_splits(
        self, data: LevelData, number: int, names: Sequence[str], policy_for: PolicyFor
    ) -> LevelData | None:
        """What some members of a level are given, with what each of its splits is given instead.

        None if a further fit failed, or if the policy had no time for it.
        """
        teachers = tuple(
            dict.fromkeys(one for name in names for one in self._levels.teachers_of(name))
        )
        by_split = [
            self._plan(number, split, teachers, is_outer=True) for split in data.folds.splits
        ]
        if not self._run(self._pending(by_split), number, policy_for):
            return None
        if any(sources.has_leaking_import for sources in by_split):
            data = replace(data, caveats=(*data.caveats, IMPORTS_NOT_NESTED))
        if not any(one.oof or one.tests or one.carries_labels for one in by_split):
            return data
        return replace(data, by_split=[self._view(data, sources) for sources in by_split])

    # Planning.

    def _plan(
        self,
        number: int,
        split: Split,
        teachers: tuple[str, ...],
        *,
        is_outer: bool = False,
        with_test: bool = False,
    ) -> _Sources:
        """The inputs of a fit on one split of level ``number``."""
        train, valid = split
        key = number, id(train), id(valid), teachers, is_outer, with_test
        if key in self._sources:
            return self._sources[key]
        definition, below = self._results.definition, self._results.levels.seen_by(number)
        sources, hidden = _Sources(is_outer, with_test), self._mask(valid)
        if not is_outer or definition.is_nested(number):
            for name in below:
                # The usual value of a row on these levels is free of that row's own label.
                level = self._number(name)
                is_honest = is_outer and (level == 1 or definition.is_nested(level))
                needed = self._mask(train) if is_honest else self._mask(train) | hidden
                self._plan_oof(sources, name, needed, hidden)
                if is_honest and not sources.carries_labels:
                    sources.carries_labels = self._has_seen(name, valid, hidden)
        for name in (*teachers, *(below if teachers or with_test else ())):
            sources.tests[name] = self._plan_test(sources, name, hidden)
        sources.has_leaking_import |= any(fit.sources.has_leaking_import for fit in sources.fits())
        self._sources[key] = sources
        return sources

    def _plan_oof(self, sources: _Sources, name: str, needed: Array, hidden: Array) -> None:
        """Plan a member's values for the ``needed`` rows, free of the ``hidden`` rows' labels."""
        member = self._results[name]
        if self._is_import(name):
            sources.has_leaking_import |= self._has_seen(name, np.flatnonzero(needed), hidden)
            return
        parts: list[tuple[Rows, _Fit | Array]] = []
        cover = list(_cover(member.folds, needed, hidden))
        splits = [member.folds[index] for index, _ in cover]
        if any(hidden[train].all() for train, _ in splits):
            # With two folds, none is left to learn from, so the other rows are split afresh.
            others = self._mask(member.folds.rows) & ~hidden
            seed = self._results.definition.seed
            inner = folds_above(member.folds, others, self._results.dataset, seed)
            all_others = np.flatnonzero(others), np.flatnonzero(hidden)
            for train, valid in (*inner.splits, all_others):
                if len(rows := valid[needed[valid]]):
                    parts.append((rows, self._fit_without(name, (train, valid), hidden)))
            sources.oof[name] = parts
            return
        for (index, rows), (train, valid) in zip(cover, splits, strict=True):
            if self._split_has_seen(name, index, hidden):
                parts.append((rows, self._fit_without(name, (train, valid), hidden)))
            elif member.by_split is not None:  # Its usual value is a mean over other splits too.
                parts.append((rows, member.by_split[index][np.isin(valid, rows)]))
        if parts:
            sources.oof[name] = parts

    def _plan_test(self, sources: _Sources, name: str, hidden: Array) -> _Fit | None:
        """Plan a member's test predictions, free of the ``hidden`` rows' labels."""
        if self._is_import(name):
            sources.has_leaking_import = True
            return None
        folds, n_hidden = self._results[name].folds, np.count_nonzero(hidden)
        for index, split in enumerate(folds.splits):
            if np.count_nonzero(hidden[split[1]]) == n_hidden:
                # On level 1, that is the usual fit unless the validation rows stop it.
                is_usual = self._number(name) == 1 and not self._stops_on_validation(name)
                return self._fit(name, split, with_test=True, index=index if is_usual else None)
        rows = folds.in_time_order(folds.rows)
        train = rows[: hidden[rows].argmax()] if folds.forward else rows[~hidden[rows]]
        return self._fit(name, (train, np.flatnonzero(hidden)), with_test=True)

    def _fit_without(self, name: str, split: Split, hidden: Array) -> _Fit:
        """A fit on a split less the ``hidden`` rows, which it predicts too, so both share it."""
        train, valid = split
        return self._fit(name, (train[~hidden[train]], np.flatnonzero(hidden | self._mask(valid))))

    def _fit(
        self, name: str, split: Split, *, with_test: bool = False, index: int | None = None
    ) -> _Fit:
        train, valid = (self._rows.setdefault(rows.tobytes(), rows) for rows in split)
        with_test = with_test or name in self._always_with_test
        key = name, id(train), id(valid), with_test
        if key not in self._fits:
            if index is None:
                # It is part of a function's cache key, so it depends on nothing but the fit.
                checksum = crc32(train.tobytes() + bytes(with_test), crc32(valid.tobytes()))
                index = len(self._results[name].folds) + checksum % _MAX_INDEX
            teachers = tuple(self._levels.teachers_of(name))
            sources = self._plan(self._number(name), (train, valid), teachers, with_test=with_test)
            self._fits[key] = _Fit(name, train, valid, index, sources)
        return self._fits[key]

    def _has_seen(self, name: str, rows: Rows, hidden: Array) -> bool:
        """Whether a member's usual values for some rows may depend on a ``hidden`` row's label."""
        wanted = self._mask(rows)
        return any(
            wanted[valid].any() and self._split_has_seen(name, index, hidden)
            for index, (_, valid) in enumerate(self._results[name].folds.splits)
        )

    def _split_has_seen(self, name: str, index: int, hidden: Array) -> bool:
        train, valid = self._results[name].folds[index]
        if hidden[train].any() or (self._stops_on_validation(name) and hidden[valid].any()):
            return True
        number = self._number(name)
        if number == 1 or self._is_import(name):
            return False
        rows, below = np.concatenate([train, valid]), self._results.levels.seen_by(number)
        is_student = bool(self._levels.teachers_of(name))
        return is_student or any(self._has_seen(other, rows, hidden) for other in below)

    # Running.

    def _pending(self, by_split: Sequence[_Sources]) -> list[_Fit]:
        """The fits that some splits need, directly or not, and that have not run."""
        pending: dict[_Fit, None] = {}
        unvisited = [fit for sources in by_split for fit in sources.fits()]
        for fit in unvisited:
            if fit.values is None and fit not in pending:
                pending[fit] = None
                unvisited += fit.sources.fits()
        return list(pending)

    def _run(self, fits: Sequence[_Fit], number: int, policy_for: PolicyFor) -> bool:
        """Run the further fits for a level, and say whether all of them finished."""
        self._announce(fits, number)
        runner = self._runner
        for level in range(1, number + 1):
            for stage in self._levels.stages(level):
                by_name = {name: [fit for fit in fits if fit.name == name] for name in stage}
                by_name = {name: own for name, own in by_name.items() if own}
                if not by_name:
                    continue
                # Members that get the same view share its tables.
                view = cache(partial(self._view, level_data(self._results, level)))
                members = [self._tasks(own, view) for own in by_name.values()]
                runner.add(members)
                for member in members:
                    runner.store.record_further_fits(
                        member, self._results.dataset, runner.context.digests
                    )
                runner.run(policy_for(members), f"Level {level}, for level {number}")
                if any(runner.finished_seeds(one) < one.n_seeds for one in members):
                    return False
                for member, own in zip(members, by_name.values(), strict=True):
                    for position, fit in enumerate(own):
                        data = view(fit.sources)
                        done = aggregate(member, runner.results, data, member.n_seeds, [position])
                        fit.values, fit.test = done.oof[fit.valid], done.test
        return True

    def _announce(self, fits: Sequence[_Fit], number: int) -> None:
        further = Counter(
            fit.name for fit in fits if fit.index >= len(self._results[fit.name].folds)
        )
        costs = []
        for n_fits in sorted(set(further.values())):
            names = [name for name in further if further[name] == n_fits]
            each = "each of " if len(names) > 1 else ""
            costs.append(f"{count(n_fits, 'more fit')} of {each}{some(names)}")
        if costs:
            is_nested = self._results.definition.is_nested(number)
            cause = "is nested" if is_nested else "has pseudo-labels by fold"
            self._runner.progress.say(
                f"Level {number} {cause}, which takes {', and '.join(costs)}."
            )

    def _tasks(self, fits: Sequence[_Fit], view: Callable[[_Sources], LevelData]) -> MemberTasks:
        """The tasks for some fits of one member, with as many seeds as its usual fits have."""
        name = fits[0].name
        member, usual = self._results.levels.member(name), self._results[name]
        assert not isinstance(member, Imported)
        by_view = {
            sources: [
                replace(one, refit=False, n_seeds=usual.n_seeds)
                for one in prepare_member(name, member, view(sources))
            ]
            for sources in dict.fromkeys(fit.sources for fit in fits)
        }
        by_split = [by_view[fit.sources] for fit in fits]
        return MemberTasks(
            name,
            by_split[0],
            Folds(tuple((fit.train, fit.valid) for fit in fits), usual.folds.n_rows),
            replace(self._runner.context, keep_models=False),
            by_split=by_split,
            indices=[fit.index for fit in fits],
        )

    def _view(self, data: LevelData, sources: _Sources) -> LevelData:
        """What a level is given for the fits on one split.

        A further fit is stopped on a holdout of its training rows. So is one of the level's own
        whose validation inputs carry labels, and that one then learns from all its rows.
        """
        teachers = {
            name: replace(self._results[name], test=fit.test) if fit else self._results[name]
            for name, fit in sources.tests.items()
        }
        below = [teachers[one.name] if sources.with_test else one for one in data.below]
        view = replace(
            data,
            below=[_with_oof(one, sources.oof.get(one.name, ())) for one in below],
            teachers=teachers,
        )
        if not sources.is_outer:
            view = replace(view, predicts_test=sources.with_test)
        # Forward splits stop on training rows in any case.
        if data.folds.forward or (sources.is_outer and not sources.carries_labels):
            return view
        return replace(view, stopping="holdout, then all" if sources.is_outer else "holdout")

    # What is known of a member.

    def _number(self, name: str) -> int:
        return self._levels.number_of(name)

    def _is_import(self, name: str) -> bool:
        return isinstance(self._levels.member(name), Imported)

    def _stops_on_validation(self, name: str) -> bool:
        member = self._levels.member(name)
        if isinstance(member, Imported) or self._results[name].folds.forward:
            return False
        return interface_of(member).stops_early

    def _mask(self, rows: Rows) -> Array:
        mask = np.zeros(self._results.dataset.n_rows, bool)
        mask[rows] = True
        return mask


def _cover(folds: Folds, needed: Array, hidden: Array) -> Iterator[tuple[int, Rows]]:
    """The numbers of some splits, each with the ``needed`` rows that it is the first to validate.

    Of repeated folds, this takes the repeat that the ``hidden`` rows are folds of.
    """
    is_divided = [hidden[valid].any() and not hidden[valid].all() for _, valid in folds.splits]
    lacking = needed.copy()
    for index in sorted(range(len(folds)), key=is_divided.__getitem__):
        valid = folds[index][1]
        if len(rows := valid[lacking[valid]]):
            lacking[rows] = False
            yield index, rows


def _with_oof(member: Predictions, parts: Sequence[tuple[Rows, _Fit | Array]]) -> Predictions:
    """A member with other out-of-fold values for some rows."""
    if not parts:
        return member
    oof = member.oof.copy()
    for rows, source in parts:
        if isinstance(source, _Fit):
            assert source.values is not None
            oof[rows] = source.values[source.valid.searchsorted(rows)]
        else:
            oof[rows] = source
    return replace(member, oof=oof)
