"""`Stack`: the levels, and the verbs that act on them."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd

from kstack.engine.cache import Cache
from kstack.engine.layout import Layout, Level, as_member, as_members
from kstack.engine.level import Session
from kstack.engine.pool import count_cores
from kstack.engine.progress import Progress
from kstack.engine.run import Plan
from kstack.exchange.folder import read_folder
from kstack.exchange.sample import Sample
from kstack.exchange.submission import make_form, write_submission
from kstack.messages import KstackError, count, some
from kstack.problem.folds import Folds, make_folds
from kstack.problem.intake import check_seed, make_problem
from kstack.problem.metrics import Metric
from kstack.problem.predictions import Predictions, best_of
from kstack.problem.problem import Problem
from kstack.problem.types import FilePath, Table, Task
from kstack.report.leaderboard import leaderboard


class Stack:
    """Levels of models, each fitted on the out-of-fold predictions of the one below.

    Parameters
    ----------
    train, test : DataFrame, path of a CSV or Parquet file, array or sparse matrix
    target : column name, list of names, or array
        Several binary or several numeric targets are each fitted and combined on their own,
        and the score is their mean.
    id : column name, or a pair of arrays (train ids, test ids), optional
    metric : str or Metric, optional
        By default "auc", "logloss" or "rmse", by task. It decides what a submission holds.
    task : {"binary", "multiclass", "regression"}, optional
        By default it follows from the metric and the target.
    cv : int, splitter, list of (train, valid) pairs, or fold column, default=5
        A number means shuffled folds, stratified for classes, that keep ``groups`` whole.
        In a fold column, -1 marks rows that are never validated.
    seed : int, default=42
        Shuffles the folds, and seeds each estimator that has no seed of its own.
    groups, sample_weight : column name or array, optional
        Like the target, the id and the fold column, a column named here is never a feature.
    cache : path or None, default=".kstack"
    n_jobs : int, default=-1
        How many cores to use in all; -1 is every one.
    verbose : bool, default=True

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Lasso, Ridge
    >>> from kstack import Average
    >>> X, y = load_diabetes(return_X_y=True)
    >>> stack = Stack(X, target=y, cache=None, verbose=False)
    >>> stack = stack.add_level([Ridge(0.1), Lasso(0.1)]).add_level([Average()]).run()
    >>> round(stack.final.score)
    55
    """

    def __init__(
        self,
        train: Any,
        test: Any = None,
        *,
        target: Any,
        id: Any = None,
        metric: str | Metric | None = None,
        task: Task | None = None,
        cv: Any = 5,
        seed: int = 42,
        groups: Any = None,
        sample_weight: Any = None,
        cache: FilePath | None = ".kstack",
        n_jobs: int | None = -1,
        verbose: bool = True,
    ) -> None:
        seed = check_seed(seed)
        problem = make_problem(
            train,
            test,
            target=target,
            id=id,
            metric=metric,
            task=task,
            groups=groups,
            sample_weight=sample_weight,
            fold_column=cv if isinstance(cv, str) else None,
        )
        self._plan = Plan(problem, Layout(), make_folds(cv, problem, seed), seed)
        self._cache = None if cache is None else Path(cache).expanduser().absolute()
        self._cores = count_cores(n_jobs)
        self._progress = Progress(verbose)
        self._sample: Sample | None = None
        self._results: dict[str, Predictions] = {}
        self._progress.say(f"{problem}; {count(len(self._plan.cv), 'fold')}.")

    @classmethod
    def from_folder(cls, path: FilePath, **options: Any) -> Self:
        """A stack for a competition's download.

        Finds train, test and the sample submission, and from them the id and the target. With
        no ``metric``, a sample that holds labels means accuracy, and one that holds K labels in
        a cell means MAP@K. ``options`` are those of `Stack`, and override what is found.
        """
        download = read_folder(path, options)
        stack = cls(download.train, download.test, **download.options)
        make_form(stack.problem, download.sample)
        stack._sample = download.sample
        return stack

    def __repr__(self) -> str:
        levels = (f"\n  level {n}: {some(level.members, 10)}" for n, level in self._plan.layout)
        return f"Stack: {self.problem}; {self._plan.mode}{''.join(levels)}"

    @property
    def problem(self) -> Problem:
        """The checked tables, targets and metric, for kstack's own fronts."""
        return self._plan.problem

    @property
    def task(self) -> Task:
        """ "binary", "multiclass" or "regression"."""
        return self.problem.task

    @property
    def folds(self) -> Folds:
        """The splits of level 1, as ``(train_rows, valid_rows)``. Valid as any ``cv=``."""
        return self._plan.first_folds

    def add_level(
        self,
        models: Any,
        *,
        level: int | None = None,
        inputs: Sequence[str] | None = None,
        passthrough: bool = False,
        cv: Any = None,
    ) -> Self:
        """Add a level on top.

        Parameters
        ----------
        models : dict or list of estimators, `Model`s and combiners
        level : int, optional
            The level to replace. A level with exactly the same names is replaced unasked, so
            a notebook cell can be run twice.
        inputs : list of str, optional
            The members that it sees, from any lower level. By default, the level below.
        passthrough : bool, default=False
            Whether its estimators also see the original features.
        cv : optional
            Its own folds, in any form that `Stack` takes.
        """
        layout, members = self._plan.layout, as_members(models)
        number = layout.place_for(members) if level is None else level
        names = None if inputs is None else _names(inputs)
        if cv is not None:
            cv = (
                int(cv)
                if isinstance(cv, Integral)
                else make_folds(cv, self.problem, self._plan.seed)
            )
        changed = layout.with_level(number, Level(members, names, passthrough, cv))
        changed.seen_by(number)
        self._change(changed, number, members)
        verb = "Added" if number > len(layout) else "Replaced"
        self._progress.say(f"{verb} level {number}: {some(members, 10)}.")
        return self

    def add(self, name: str, model: Any, *, level: int = 1) -> Self:
        """Add one member to a level, or replace the one of that name."""
        self._change(
            self._plan.layout.with_member(level, name, as_member(name, model)), level, [name]
        )
        return self

    def remove(self, name: str) -> Self:
        """Drop one member. Its fits stay in the cache."""
        layout = self._plan.layout
        self._change(layout.without(name), layout.number_of(name), [name])
        return self

    def run(
        self,
        mode: Literal["stacking", "blending"] | None = None,
        *,
        holdout: float | None = None,
        refresh: Collection[str] = (),
    ) -> Self:
        """Fit what the cache lacks.

        Parameters
        ----------
        mode : {"stacking", "blending"}, optional
            Blending fits level 1 once, and the levels above on its holdout. The mode is
            "stacking" at first, and stays as last set.
        holdout : float, optional
            The share of rows that blending holds out: 0.1 at first, and then as last set.
        refresh : list of str
            Members to fit again whatever the cache holds.
        """
        plan, refresh = self._plan.with_mode(mode, holdout), _names(refresh)
        for name in refresh:
            plan.layout.number_of(name)
        jobs = plan.rehearse()
        with nullcontext() if self._cache is None else Cache(self._cache) as cache:
            self._plan, self._results = plan, {}
            session = Session(cache, plan.seed, self._cores, self._progress, refresh)
            for member in plan.run(jobs, session):
                self._results[member.name] = member
        return self

    def __getitem__(self, name: str) -> Predictions:
        """A member's predictions and scores."""
        self._plan.layout.number_of(name)
        if name not in self._results:
            raise KstackError(
                f"{name!r} has no results for the stack as it is now. Call run(); it fits only "
                "what the cache lacks."
            )
        return self._results[name]

    def __contains__(self, name: object) -> bool:
        return name in self._plan.layout.numbers

    @property
    def final(self) -> Predictions:
        """The best member of the top level, compared on the same rows."""
        layout = self._plan.layout
        return best_of([self[name] for name in layout[len(layout) or 1].members])

    def leaderboard(self) -> pd.DataFrame:
        """Each member's level, score, spread over folds, rows, source, seconds and note."""
        levels = self._plan.layout.numbers
        if not levels:
            raise KstackError("The stack has no members. Call add_level(), and then run().")
        return leaderboard({name: self[name] for name in levels}, levels)

    def features(self, level: int) -> tuple[Table, Table | None]:
        """The training and test tables that a level sees, or that a new top level would."""
        plan = self._plan
        if level == len(plan.layout) + 1:
            plan = replace(plan, layout=plan.layout.with_level(level, Level({})))
        below = {name: self[name] for name in plan.layout.seen_by(level)}
        X, X_test = plan.inputs(level, below).tables(None)
        return X.copy(), None if X_test is None else X_test.copy()

    def write_submission(
        self, path: FilePath = "submission.csv", *, sample: Any = None, model: str | None = None
    ) -> pd.DataFrame:
        """Write the test predictions of `final`, or of ``model``, and return what was written.

        ``sample`` is a path or a frame whose header, ids and order to follow. A stack made by
        `from_folder` knows its own.
        """
        member = self.final if model is None else self[model]
        frame = write_submission(
            member, path, self._sample if sample is None else Sample.of(sample)
        )
        self._progress.say(f"Wrote {path}: {count(len(frame), 'row')} from {member.name!r}.")
        return frame

    def _change(self, layout: Layout, level: int, names: Collection[str]) -> None:
        """Take a new layout, and forget the results that the change at ``level`` outdates."""
        self._plan = replace(self._plan, layout=layout)
        kept = {name for name, at in layout.numbers.items() if at <= level} - set(names)
        self._results = {name: result for name, result in self._results.items() if name in kept}


def _names(names: Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
