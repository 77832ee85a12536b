"""`Stack`, and `load`. Each verb hands over to the folder that owns its job."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kstack._typing import (
    Array,
    ColumnOption,
    CrossValidation,
    FilePath,
    Table,
    TableLike,
    TaskType,
)
from kstack.combiners.base import Combiner
from kstack.data.dataset import Dataset, join_targets
from kstack.data.folds import Folds, names_a_file
from kstack.data.validation import check_seed, make_dataset, reading_options
from kstack.engine.cache import cache_folders
from kstack.engine.levels import (
    AnyMember,
    Definition,
    Level,
    LevelLike,
    Levels,
    MemberLike,
    Mode,
    as_member,
    as_members,
)
from kstack.engine.pool import count_cores
from kstack.engine.predict import (
    fill_test_predictions,
    predict_rows,
    require_models,
    warn_if_unable,
)
from kstack.engine.results import Results
from kstack.engine.run import deadline_after, run_levels, validate_levels
from kstack.engine.runner import Progress, Resources
from kstack.engine.tasks import RunContext
from kstack.exceptions import KstackError
from kstack.io.audit import audit_level, flag_in_sample
from kstack.io.competition import Competition, GuessedMetric, read_folder
from kstack.io.export import export, login_name
from kstack.io.importing import Importer
from kstack.io.prediction_file import folds_from
from kstack.io.saved import SavedStack, is_saved_stack, read_stack, write_stack
from kstack.io.sources import FoundFiles, absolute_paths
from kstack.io.submission import Sample, make_form, write_submission
from kstack.io.third_party import RawPredictions
from kstack.members.base import FoldResult, LevelData
from kstack.members.imported import Missing
from kstack.members.model import Model
from kstack.messages import count, notice, some
from kstack.report.html import in_notebook
from kstack.report.leaderboard import leaderboard
from kstack.report.tables import classification_report, correlations, target_number
from kstack.scoring.metrics import Metric
from kstack.scoring.predictions import Predictions
from kstack.tuning.history import TuningHistory

if TYPE_CHECKING:
    from kstack.report.plots import Plots
    from kstack.tuning.spaces import Space
    from kstack.tuning.storage import Study


class Stack:
    """Levels of models, each fitted on the out-of-fold predictions of the one below.

    Parameters
    ----------
    train, test : DataFrame, path of a CSV or Parquet file, array or sparse matrix
    target : column name, list of names, or array
        Several binary or several numeric targets are each fitted and combined on their own,
        and the score is their mean. Each is fitted and scored on the rows that have its label.
    id : column name, or a pair of arrays (train ids, test ids), optional
    metric : str or Metric, optional
        By default "auc", "logloss" or "rmse", by task. It decides what a submission holds.
    task : {"binary", "multiclass", "regression"}, optional
        By default it follows from the metric and the target.
    pos_label : optional
        The class whose probability is predicted, of two. By default the one that the target or
        the sample's column is named after, and otherwise the last in sorted order.
    cv : int, splitter, list of (train, valid) pairs, fold column or prediction file, optional
        A number means shuffled folds, stratified for classes, that keep ``groups`` whole.
        In a fold column, -1 marks rows that are never validated. With no ``cv``, ``groups`` or
        ``time``, five folds imitate the test table: they run forward if its dates come later,
        keep entities whole if it has only new ones, and are otherwise shuffled.
    seed : int, default=42
        Shuffles the folds, and seeds each estimator that has no seed of its own.
    groups, sample_weight : column name or array, optional
        Like the target, the id and the fold column, a column named here is never a feature.
    meta : list of column names, optional
        Columns that are kept beside the features, for metrics, functions and ``Model(target=)``.
        One that the test table lacks is never shown for a row that is being predicted.
    target_weights : dict, optional
        What each of several targets counts for in the score, by name.
    time : column name or array, optional
        Dates or numbers by which the folds run forward, in any row order. It stays a feature.
    decimal : {".", ","}, optional
        The decimal mark of numbers such as 1,234, where the tables do not show it.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The order in dates such as 01/02/24, where the tables do not show it.
    keep_raw : list of column names, optional
        Text columns to take as they are, and not to read as numbers or dates, nor to respell.
    author : str, optional
        Your name on exported files. By default, the login name.
    cache : path, list of paths or None, default=".kstack"
        Of a list, the first is written to and the others are only read.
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
        train: TableLike,
        test: TableLike | None = None,
        *,
        target: ColumnOption,
        id: ColumnOption | None = None,
        metric: str | Metric | None = None,
        task: TaskType | None = None,
        pos_label: Hashable | None = None,
        cv: CrossValidation | None = None,
        seed: int = 42,
        groups: ColumnOption | None = None,
        time: ColumnOption | None = None,
        sample_weight: ColumnOption | None = None,
        meta: Collection[Hashable] = (),
        target_weights: Mapping[str, float] | None = None,
        decimal: Literal[".", ","] | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
        keep_raw: Collection[Hashable] = (),
        author: str | None = None,
        cache: FilePath | Sequence[FilePath] | None = ".kstack",
        n_jobs: int | None = -1,
        verbose: bool = True,
    ) -> None:
        seed = check_seed(seed)
        dataset = make_dataset(
            train,
            test,
            reading_options(decimal, date_order, keep_raw),
            target=target,
            id=id,
            metric=metric,
            task=task,
            pos_label=pos_label,
            cv=cv,
            groups=groups,
            time=time,
            sample_weight=sample_weight,
            meta=meta,
            target_weights=target_weights,
        )
        definition = Definition(dataset, folds_from(cv, dataset, seed), seed)
        files = absolute_paths([train, test, cv if names_a_file(cv) else None])
        resources = Resources(cache_folders(cache), count_cores(n_jobs), Progress(verbose))
        self._set_up(Results(definition), resources, None, author, files)
        self._introduce(metric)

    def _set_up(
        self,
        results: Results,
        resources: Resources,
        sample: Sample | None,
        author: str | None,
        files: Sequence[str],
    ) -> None:
        self._results, self._resources, self._sample = results, resources, sample
        self._author = author
        #: The files that it was read from, which nothing that it writes may replace.
        self._files = list(files)
        self._history = TuningHistory()
        #: The fold results that still have their models, by cache key.
        self._kept: dict[str, FoldResult] = {}

    @classmethod
    def from_folder(cls, path: FilePath, **options: Any) -> Self:
        """A stack for a competition's download.

        Finds train, test and the sample submission, and from them the id and the target. With
        no ``metric``, a sample that holds labels means accuracy, and one that holds K labels in
        a cell means MAP@K. ``options`` are those of `Stack`, and override what is found.
        """
        return cls.from_competition(read_folder(path, options))

    @classmethod
    def from_competition(cls, competition: Competition) -> Self:
        """A stack that knows its sample submission, for the command."""
        stack = cls(competition.train, competition.test, **competition.options)
        make_form(stack.dataset, competition.sample)
        stack._sample = competition.sample
        stack._files += absolute_paths(competition.files)
        return stack

    # Defining the stack.

    def add_level(
        self,
        models: LevelLike,
        *,
        level: int | None = None,
        inputs: Sequence[str] | None = None,
        passthrough: bool = False,
        cv: CrossValidation | None = None,
        nested: bool | None = None,
        all_targets: bool = False,
    ) -> Self:
        """Add a level on top.

        Parameters
        ----------
        models : dict or list of estimators, functions of a `Fold`, `Model`s and combiners
        level : int, optional
            The level to replace. A level with exactly the same names is replaced unasked, so
            a notebook cell can be run twice.
        inputs : list of str, optional
            The members that it sees, from any lower level. By default, the level below.
        passthrough : bool, default=False
            Whether its estimators also see the original features.
        cv : optional
            Its own folds, in any form that `Stack` takes.
        nested : bool, optional
            Whether each fold learns from lower models that were fitted without its validation
            rows, which takes further fits. By default, if a member learns from the features or
            ``meta``, or has an offset or pseudo-labels. It could otherwise decode those labels.
        all_targets : bool, default=False
            Whether its estimators see the predictions for every target, and not only their own.
        """
        levels, members, dataset = self._levels, as_members(models), self.dataset
        number = self._level_with(members) if level is None else level
        if isinstance(cv, str) and not names_a_file(cv):
            dataset = dataset.with_fold_column(cv)
        if cv is not None:
            cv = int(cv) if isinstance(cv, Integral) else folds_from(cv, dataset, self._seed)
        names = None if inputs is None else _as_names(inputs)
        new = Level(members, names, passthrough, cv, nested, all_targets)
        changed = levels.with_level_keeping_imports(number, new)
        changed.seen_by(number)
        replaced = levels[number].members if number <= len(levels) else {}
        verb = "Replaced" if number <= len(levels) else "Added"
        text = f"{verb} level {number}: {some(members, 10)}."
        if not self._history.tuned.isdisjoint(replaced):
            text += " That undoes its tuning; the same tune() restores it at no cost."
        if dataset is not self.dataset:  # What was fitted has seen the fold column as a feature.
            definition = replace(self._results.definition, dataset=dataset)
            self._results = self._results.after_change(definition, 1, self.members)
        self._change(changed, self._history.without([*replaced, *members]), number, members)
        self._say(text)
        return self

    def add(self, name: str, model: MemberLike, *, level: int = 1) -> Self:
        """Add one member to a level, or replace the one of that name."""
        self._add_members({name: as_member(name, model)}, level)
        return self

    def add_predictions(
        self,
        source: RawPredictions | FoundFiles,
        *,
        test: RawPredictions | None = None,
        name: str | None = None,
        id: Hashable | None = None,
        column: Hashable | Sequence[Hashable] | None = None,
        kind: str | None = None,
        cv: CrossValidation | None = None,
        missing: Missing = "error",
        check: bool = True,
        level: int = 1,
    ) -> Self:
        """Add predictions that were made elsewhere. If any file is bad, nothing is added.

        Parameters
        ----------
        source : path, folder, glob, list of those, array or frame
            kstack's own files, or anyone's out-of-fold predictions.
        test : path, array or frame, optional
            The test half of ``source``. For a file, it is looked for beside it.
        name : str, optional
            Needed for an array or a frame. A file is named after its author and member, or itself.
        id, column : column names, optional
            The ids and the predictions, where they are not found by name or by their values.
        kind : {"probability", "logit", "margin", "rank", "label", "value", "log"}, optional
            What the numbers are, where that is not recognised.
        cv : optional
            The folds that they were made on, such as ``stack.folds``, if the source does not say.
        missing : {"error", "drop", "fill"}, default="error"
            For rows without a prediction: refuse, leave those rows out of the levels above, or
            give them the member's mean.
        check : bool, default=True
            Whether to refuse other labels and predictions that seem misaligned.
        level : int, default=1
        """
        importer = Importer(
            results=self._results,
            test=test,
            name=name,
            id=id,
            column=column,
            kind=kind,
            cv=cv,
            missing=missing,
            check=check,
            level=level,
        )
        members = importer.import_members(source)
        if not members:
            return self
        scored = {name: one.on(self.folds, self.dataset) for name, one in members.items()}
        self._add_members(members, level)
        for member in scored.values():
            self._say(f"Imported {member.name!r}: {member.summary}.")
        if level == 1:
            self._results.predictions.update(flag_in_sample(self._results.predictions | scored))
        return self

    def remove(self, name: str) -> Self:
        """Drop one member. Its fits stay in the cache."""
        levels = self._levels
        self._change(levels.without(name), self._history, levels.number_of(name), [name])
        return self

    # Fitting.

    def run(
        self,
        mode: Mode | None = None,
        *,
        holdout: float | None = None,
        time_limit: float | None = None,
        keep_models: bool = False,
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
        time_limit : float, optional
            Seconds. Members are fitted in the order given, and then their further seeds. One
            that would overrun is skipped or stopped, and the levels above go without it. One
            member always finishes, even past the limit.
        keep_models : bool, default=False
            Whether to hold the fitted models in memory, for `predict` and `save`. The cache has
            no models, so what it would have supplied is fitted again.
        refresh : list of str
            Members to fit again. All their cached fits and studies are outdated from now on.
        """
        deadline, refresh = deadline_after(time_limit, "time_limit"), _as_names(refresh)
        definition = self._results.definition.with_mode(mode, holdout)
        for name in refresh:
            definition.levels.number_of(name)
        results = Results(definition, duplicates=dict(self._results.duplicates))
        later = keep_models or bool(self._kept)
        validated = validate_levels(results, predicts_later=later)
        if keep_models:
            warn_if_unable(results.levels)
        context = RunContext(self._seed, keep_models)
        with self._resources.runner(context, self._kept, refresh) as runner:
            self._results = results
            run_levels(
                results,
                validated,
                runner,
                audit=audit_level,
                predicts_later=later,
                deadline=deadline,
            )
        self._kept = results.in_use(self._kept)
        return self

    def tune(
        self,
        name: str,
        *,
        n_trials: int = 50,
        timeout: float | None = None,
        space: "Space | None" = None,
        keep: int = 0,
        goal: Literal["solo", "stack"] = "solo",
    ) -> "Study":
        """Replace a member by its best setting, if that beats it, and return the study.

        Parameters
        ----------
        n_trials : int, default=50
            In all, the member as given among them. The same call again costs nothing, and a
            larger number carries on.
        timeout : float, optional
            Seconds for this call.
        space : callable, optional
            From an Optuna trial to a dict of parameters. The boosters, forests, linear models,
            neighbours, SVMs and MLPs have one built in.
        keep : int, default=0
            How many further trials to add as members, at most, for what they add to the blend.
        goal : {"solo", "stack"}, default="solo"
            Whether a trial is scored alone, or in a blend with the rest of its level.
        """
        from kstack.tuning.search import SearchOptions, tune

        definition = replace(self._results.definition, levels=self._levels)
        options = SearchOptions(name, n_trials, timeout, space, keep, goal)
        levels, history, study = tune(definition, self._history, options, self._resources)
        old, new = self._levels.members, levels.members
        changed = [one for one in {**old, **new} if old.get(one) is not new.get(one)]
        self._change(levels, history, levels.number_of(name) if changed else len(levels), changed)
        return study

    # Reading the results.

    def __repr__(self) -> str:
        levels = (f"\n  level {n}: {some(level.members, 10)}" for n, level in self._results.levels)
        return f"Stack: {self.dataset}; {self._results.definition.mode}{''.join(levels)}"

    def _repr_html_(self) -> str:
        return in_notebook(self._results)

    def __getitem__(self, name: str) -> Predictions:
        """A member's predictions and scores. An import's only version needs no hash suffix."""
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        """The members' names, from level 1 up."""
        return iter(self._results)

    @property
    def results(self) -> Results:
        """The predictions and models so far, and the members that were skipped or failed."""
        return self._results

    @property
    def dataset(self) -> Dataset:
        """The checked tables, targets and metric, for the default recipe and the command."""
        return self._results.dataset

    @property
    def author(self) -> str:
        """The name on exported files."""
        return self._author or login_name()

    @property
    def task(self) -> TaskType:
        """Which of binary, multiclass and regression the target poses."""
        return self.dataset.task

    @property
    def folds(self) -> Folds:
        """The splits of level 1, as ``(train_rows, valid_rows)``. Valid as any ``cv=``."""
        return self._results.definition.first_folds

    @property
    def members(self) -> dict[str, Model | Combiner]:
        """What the stack fits, by name, with the settings that tuning has left."""
        return {name: member for _, level in self._levels for name, member in level.to_fit.items()}

    @property
    def final(self) -> Predictions:
        """The best member of the top level, compared on the same rows."""
        return self._results.final

    def leaderboard(self) -> pd.DataFrame:
        """Each member's level, score, spread over folds, rows, source, seconds and note."""
        return leaderboard(self._results.select(), self._levels.numbers)

    def correlations(self, level: int | None = None) -> pd.DataFrame:
        """How alike the errors of each pair of members are, on one level or on all."""
        return correlations(self._results, level)

    def classification_report(self, model: str | None = None) -> pd.DataFrame:
        """Out-of-fold precision, recall, F1 and support of `final`, or of ``model``.

        There is a row for each class, or for each of several binary targets, and then the micro,
        macro and weighted averages.
        """
        return classification_report(self._results.member(model))

    @property
    def plot(self) -> "Plots":
        """The pictures, such as ``stack.plot.scores()``."""
        from kstack.report.plots import Plots

        return Plots(lambda: self._results)

    def features(self, level: int, *, target: Hashable | None = None) -> tuple[Table, Table | None]:
        """The training and test tables that a level sees, or that a new top level would.

        With several targets, they are those for ``target``, and by default for the first.
        """
        levels = self._results.levels
        if level == len(levels) + 1:
            levels = levels.with_level(level, Level({}))
        seen, passthrough = levels.seen_by(level), levels[level].passthrough
        if level == 1 or passthrough:
            self.dataset.require_features()
        fill_test_predictions(self._results, seen, self._resources.cores)
        below = list(self._results.select(seen).values()) if level > 1 else []
        data = LevelData(self.dataset, self.folds, below, passthrough, levels[level].all_targets)
        if target is None:
            target = self.dataset.targets[0].name
            if below and len(self.dataset.targets) > 1 and not data.all_targets:
                notice(f"Each target has its own table. This is that of {target!r}; pass target=.")
        number = target_number(self.dataset, target)
        X_test = None if data.test is None else data.test.table(number).copy()
        return data.train.table(number).copy(), X_test

    # Predicting new rows.

    def predict(self, X: TableLike, *, model: str | None = None) -> Array:
        """Labels or values for new rows, by `final` or by ``model``.

        It needs ``run(keep_models=True)``. Labels follow the member's fitted decision.
        """
        member = self._predict(X, self._results.member(model).name)
        assert member.test is not None
        if self.dataset.targets[0].classes is None:
            return np.array(self.dataset.metric.convert(member.test))
        each = zip(self.dataset.targets, self.dataset.by_target(member.test_labels()), strict=True)
        return join_targets([target.labels[codes] for target, codes in each])

    def predict_proba(self, X: TableLike, *, model: str | None = None) -> Array:
        """Probabilities for new rows: a column for each class, or for each of several targets."""
        member = self._results.member(model)
        if member.kind != "probability":
            raise KstackError(
                f"{member.name!r} predicts {member.kind}s, not probabilities. Use predict(), or "
                "choose another member with model=."
            )
        test = np.array(self._predict(X, member.name).test)
        return np.column_stack([1 - test, test]) if test.ndim == 1 else test

    # Writing files.

    def write_submission(
        self,
        path: FilePath = "submission.csv",
        *,
        sample: FilePath | pd.DataFrame | None = None,
        model: str | None = None,
        decision: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Write the test predictions of `final`, or of ``model``, and return what was written.

        ``sample`` is a path or a frame whose header, ids and order to follow. A stack made by
        `from_folder` knows its own. ``decision`` is a threshold, class multipliers or cut points
        to use in place of the member's fitted ones.
        """
        name = self._results.member(model).name
        fill_test_predictions(self._results, [name], self._resources.cores)
        form = self._sample if sample is None else Sample.of(sample)
        self._refuse_overwriting(path, form.path if form else None)
        frame = write_submission(self[name], path, form, decision)
        self._say(f"Wrote {path}: {count(len(frame), 'row')} from {name!r}.")
        return frame

    def export(self, folder: FilePath, *, models: Collection[str] | None = None) -> list[Path]:
        """Write a prediction file for each of ``models``, and return the paths.

        By default they are the stack's own level 1: what it fits, and arrays that were added.
        """
        if models is None:
            level = self._results.levels[1]
            files = {name for name, member in level.imports.items() if member.from_file}
            models = [name for name in level.members if name not in files]
        if not models:
            raise KstackError("There is nothing of the stack's own to export. Name some models=.")
        names = [self[name].name for name in _as_names(models)]
        fill_test_predictions(self._results, names, self._resources.cores)
        paths = export(self._results, names, self.author, folder)
        self._say(f"Exported {count(len(paths), 'file')} to {folder}.")
        return paths

    def report(self, path: FilePath = "report.html") -> Path:
        """Write the leaderboard and the pictures that apply as one page, and return its path."""
        from kstack.report.page import write_report

        self._refuse_overwriting(path)
        return write_report(self._results, path)

    def save(self, path: FilePath) -> None:
        """Write the stack with its fitted models, for `kstack.load`. The file holds pickles."""
        require_models(self._results, [self.final.name])
        file = Path(path).expanduser()
        if not (file.is_file() and is_saved_stack(file)):
            self._refuse_overwriting(path)
        verbose, files = self._resources.progress.verbose, self._input_files()
        write_stack(SavedStack(self._results, self._sample, self._author, verbose, files), path)

    @property
    def _levels(self) -> Levels:
        return self._results.definition.levels.without(*self._results.duplicates)

    @property
    def _seed(self) -> int:
        return self._results.definition.seed

    def _level_with(self, names: Collection[str]) -> int:
        """The level with exactly these names, as when a cell is run twice; or else a new one."""
        trials = self._history.trials
        same = (
            number for number, level in self._levels if level.to_fit.keys() - trials == set(names)
        )
        return next(same, len(self._levels) + 1)

    def _add_members(self, members: Mapping[str, AnyMember], level: int) -> None:
        levels, history = self._levels, self._history
        for name in members:
            levels, history = history.undo(levels, name)
        dropped_trials = self._levels.members.keys() - levels.members.keys()
        lowest = min([level, *map(self._levels.number_of, dropped_trials)])
        self._change(levels.with_members(level, members), history, lowest, members)

    def _change(
        self, levels: Levels, history: TuningHistory, level: int, names: Collection[str]
    ) -> None:
        """Take new levels, and forget the results that a change of ``names`` outdates."""
        definition = replace(self._results.definition, levels=levels, tuned=history.tuned)
        self._results, self._history = self._results.after_change(definition, level, names), history

    def _predict(self, X: TableLike, name: str) -> Predictions:
        return predict_rows(self._results, [name], X, self._resources.cores)[name]

    def _input_files(self) -> list[str]:
        """The tables, the sample and the prediction files that the stack was read from."""
        sources: list[object] = [*self._files, self._sample and self._sample.path]
        for _, level in self._levels:
            sources += [file for member in level.imports.values() for file in member.files]
            for member in level.to_fit.values():
                if isinstance(member, Model):
                    sources += [*(member.data or ()), *(member.extra_rows or ())]
        return absolute_paths(sources)

    def _refuse_overwriting(self, path: FilePath, sample: Path | None = None) -> None:
        for file in (*self._input_files(), *absolute_paths([sample])):
            with suppress(OSError):  # One of the two does not exist.
                if Path(path).expanduser().samefile(file):
                    raise KstackError(
                        f"{path} is the sample or a table of this stack, or one of its prediction "
                        "files. Write to another path."
                    )

    def _say(self, text: str) -> None:
        self._resources.progress.say(text)

    def _introduce(self, metric: str | Metric | None) -> None:
        """Say what is predicted, and what was decided without being asked for."""
        source = "the default" if metric is None else ""
        if isinstance(metric, GuessedMetric):
            source = "guessed from the sample"
        folds = self._results.definition.cv
        forward = ", forward in time" if folds.forward and len(folds) > 1 else ""
        self._say(f"{self.dataset.describe(source)}; {count(len(folds), 'fold')}{forward}.")
        if reason := self.dataset.shift.reason_for_folds:
            say = self._say if self._resources.progress.verbose else notice
            say(reason)


def load(path: FilePath, test: TableLike | None = None) -> Stack:
    """Open a stack that `Stack.save` wrote. The file holds pickles, so open only your own.

    With ``test``, those rows take the place of the saved test rows, and are predicted by the
    saved models.
    """
    saved, cores = read_stack(path), count_cores(-1)
    if test is not None:
        final = saved.results.final.name
        saved = saved.with_test(test)
        fill_test_predictions(saved.results, [final], cores)
    stack, files = Stack.__new__(Stack), absolute_paths([path, test, *saved.files])
    resources = Resources((), cores, Progress(saved.verbose))
    stack._set_up(saved.results, resources, saved.sample, saved.author, files)
    return stack


def _as_names(names: Collection[str]) -> tuple[str, ...]:
    """One name or several, each once."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
