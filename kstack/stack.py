"""`Stack`: the verbs that build and run it. Those that read it are in `results`."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

from kstack.engine.apply import in_use, warn_of_limits
from kstack.engine.deadline import deadline_after
from kstack.engine.devices import count_cores
from kstack.engine.layout import Layout, Level, as_member, as_members
from kstack.engine.progress import Progress
from kstack.engine.run import Plan
from kstack.engine.session import Resources, cache_folders
from kstack.exchange.folder import Download, GuessedMetric, read_folder
from kstack.exchange.importing import Request, import_members
from kstack.exchange.native import folds_from
from kstack.exchange.saved import read
from kstack.exchange.sources import absolute_paths
from kstack.exchange.submission import make_form
from kstack.messages import count, notice, some
from kstack.problem.imported import Missing, flag_in_sample
from kstack.problem.intake import check_seed, make_problem, reading_options
from kstack.problem.job import Fit
from kstack.problem.metrics import Metric
from kstack.problem.splitting import names_a_file
from kstack.problem.types import FilePath, Task
from kstack.results import Results, as_names

if TYPE_CHECKING:
    from kstack.tuning.storage import Study


class Stack(Results):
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
        train: Any,
        test: Any = None,
        *,
        target: Any,
        id: Any = None,
        metric: str | Metric | None = None,
        task: Task | None = None,
        pos_label: Any = None,
        cv: Any = None,
        seed: int = 42,
        groups: Any = None,
        time: Any = None,
        sample_weight: Any = None,
        decimal: Literal[".", ","] | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
        keep_raw: Collection[Hashable] = (),
        author: str | None = None,
        cache: FilePath | Sequence[FilePath] | None = ".kstack",
        n_jobs: int | None = -1,
        verbose: bool = True,
    ) -> None:
        seed = check_seed(seed)
        problem = make_problem(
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
        )
        self._plan = Plan(problem, Layout(), folds_from(cv, problem, seed), seed)
        self._resources = Resources(cache_folders(cache), count_cores(n_jobs), Progress(verbose))
        self._author = author
        self._kept: dict[str, Fit] = {}
        self._sample = None
        self._files = absolute_paths([train, test, cv if names_a_file(cv) else None])
        self._results = {}
        self._introduce(metric)

    @classmethod
    def from_folder(cls, path: FilePath, **options: Any) -> Self:
        """A stack for a competition's download.

        Finds train, test and the sample submission, and from them the id and the target. With
        no ``metric``, a sample that holds labels means accuracy, and one that holds K labels in
        a cell means MAP@K. ``options`` are those of `Stack`, and override what is found.
        """
        return cls.from_download(read_folder(path, options))

    @classmethod
    def from_download(cls, download: Download) -> Self:
        """A stack that knows its sample submission, for kstack's own fronts."""
        stack = cls(download.train, download.test, **download.options)
        make_form(stack.problem, download.sample)
        stack._sample = download.sample
        stack._files += absolute_paths(download.files)
        return stack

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
        layout, members = self._plan.whole, as_members(models)
        number = layout.place_for(members) if level is None else level
        names = None if inputs is None else as_names(inputs)
        problem = self.problem
        if isinstance(cv, str) and not names_a_file(cv):
            problem = problem.with_fold_column(cv)
        if cv is not None:
            cv = int(cv) if isinstance(cv, Integral) else folds_from(cv, problem, self._plan.seed)
        changed = layout.with_own(number, Level(members, names, passthrough, cv))
        changed.seen_by(number)
        if problem is not self.problem:  # What was fitted has seen the fold column as a feature.
            self._plan = replace(self._plan, problem=problem)
            self._change(layout, 1, self.members)
        self._change(changed, number, members)
        verb = "Added" if number > len(layout) else "Replaced"
        undone = number <= len(layout) and layout[number].tuned
        tuning = " That undoes its tuning; the same tune() restores it at no cost." * bool(undone)
        self._say(f"{verb} level {number}: {some(members, 10)}.{tuning}")
        return self

    def add(self, name: str, model: Any, *, level: int = 1) -> Self:
        """Add one member to a level, or replace the one of that name."""
        self._change(
            self._plan.whole.with_members(level, {name: as_member(name, model)}), level, [name]
        )
        return self

    def add_predictions(
        self,
        source: Any,
        *,
        test: Any = None,
        name: str | None = None,
        id: Hashable | None = None,
        column: Any = None,
        kind: str | None = None,
        cv: Any = None,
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
        request = Request(test, name, id, column, kind, cv, missing, check, level)
        members = import_members(source, request, self._plan, self._results)
        if not members:
            return self
        scored = {name: one.on(self.folds, self.problem) for name, one in members.items()}
        self._change(self._plan.whole.with_members(level, members), level, members)
        for member in scored.values():
            self._say(f"Imported {member.name!r}: {member.summary}.")
        if level == 1:
            self._results = flag_in_sample(self._results | scored)
        return self

    def remove(self, name: str) -> Self:
        """Drop one member. Its fits stay in the cache."""
        layout = self._plan.whole
        self._change(layout.without(name), layout.number_of(name), [name])
        return self

    def run(
        self,
        mode: Literal["stacking", "blending"] | None = None,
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
            that would overrun is skipped or stopped, and the levels above go without it.
        keep_models : bool, default=False
            Whether to hold the fitted models in memory, for `predict` and `save`. The cache has
            no models, so what it would have supplied is fitted again.
        refresh : list of str
            Members to fit again. All their cached fits and studies are outdated from now on.
        """
        deadline = deadline_after(time_limit, "time_limit")
        plan = replace(
            self._plan.with_mode(mode, holdout), rows_later=keep_models or bool(self._kept)
        )
        refresh = as_names(refresh)
        for name in refresh:
            plan.layout.number_of(name)
        plan = replace(plan, layout=plan.layout.as_fitted())
        jobs = plan.rehearse()
        if keep_models:
            warn_of_limits(plan.layout)
        options = {"refresh": refresh, "keep_models": keep_models, "kept": self._kept}
        with self._resources.session(plan.seed, **options) as session:
            self._plan, self._results = plan, {}
            for progress in plan.run(jobs, session, deadline):
                self._plan, self._results = progress
        self._kept = in_use(self._kept, self._results)
        return self

    def tune(
        self,
        name: str,
        *,
        n_trials: int = 50,
        timeout: float | None = None,
        space: Callable[[Any], Mapping[str, Any]] | None = None,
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
        from kstack.tuning.tune import Tuning, tune

        tuning = Tuning(name, n_trials, timeout, space, keep, goal)
        layout, study = tune(self._plan, tuning, self._resources)
        number = layout.number_of(name)
        old, new = self._plan.whole[number].members, layout[number].members
        changed = [one for one in {**old, **new} if old.get(one) is not new.get(one)]
        self._change(layout, number if changed else len(layout), changed)
        return study

    def _introduce(self, metric: str | Metric | None) -> None:
        """Say what is predicted, and what was decided without being asked for."""
        source = "the default" if metric is None else ""
        if isinstance(metric, GuessedMetric):
            source = "guessed from the sample"
        folds = self._plan.cv
        forward = ", forward in time" if folds.forward and len(folds) > 1 else ""
        self._say(f"{self.problem.describe(source)}; {count(len(folds), 'fold')}{forward}.")
        if reason := self.problem.shift.reason_for_folds:
            (self._say if self._resources.progress.verbose else notice)(reason)

    def _change(self, layout: Layout, level: int, names: Collection[str]) -> None:
        """Take a new layout, and forget the results that the change at ``level`` outdates."""
        ran = self._plan.layout.numbers
        # What stands on a level that lacked a member for want of time is outdated too.
        level = min([level, *(at for n, at in self._plan.whole.numbers.items() if n not in ran)])
        self._plan = self._plan.with_layout(layout)
        kept = {name for name, at in layout.numbers.items() if at <= level} - set(names)
        self._results = {name: result for name, result in self._results.items() if name in kept}


def load(path: FilePath, test: Any = None) -> Stack:
    """Open a stack that `Stack.save` wrote. The file holds pickles, so open only your own.

    With ``test``, those rows take the place of the saved test rows, and are predicted by the
    saved models.
    """
    stack, saved = Stack.__new__(Stack), read(path)
    stack._plan, stack._results = saved.plan, saved.results
    if test is not None:
        saved = saved.with_test(test, stack.final.name, count_cores(-1))
    stack._plan, stack._results, stack._kept = saved.plan, saved.results, {}
    stack._resources = Resources((), count_cores(-1), Progress(saved.verbose))
    stack._sample, stack._author = saved.sample, saved.author
    stack._files = absolute_paths([path, test, *saved.files])
    return stack
