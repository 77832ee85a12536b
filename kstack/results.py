"""The half of `Stack` that reads what a run has left, as tables, pictures, new rows and files."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kstack.combiners.base import Combiner
from kstack.engine.apply import apply, fill_tests, require_models
from kstack.engine.layout import Level
from kstack.engine.run import Plan
from kstack.engine.session import Resources
from kstack.exchange.export import export, login_name
from kstack.exchange.sample import Sample
from kstack.exchange.saved import Saved, is_saved_stack, save
from kstack.exchange.sources import absolute_paths
from kstack.exchange.submission import write_submission
from kstack.messages import KstackError, count, some
from kstack.models.model import Model
from kstack.problem.folds import Folds
from kstack.problem.imported import VERSION_MARK
from kstack.problem.predictions import Predictions, best_of
from kstack.problem.problem import Problem, side_by_side
from kstack.problem.types import Array, FilePath, Table, Task
from kstack.report.classes import classification_report
from kstack.report.correlations import correlations
from kstack.report.leaderboard import leaderboard
from kstack.report.markup import in_notebook

if TYPE_CHECKING:
    from kstack.report.plots import Plots


class Results:
    """A plan, and the predictions of those of its members that are up to date."""

    _plan: Plan
    _results: dict[str, Predictions]
    _resources: Resources
    _author: str | None
    _sample: Sample | None
    #: The files that it was read from, which nothing that it writes may replace.
    _files: list[str]

    def __repr__(self) -> str:
        levels = (f"\n  level {n}: {some(level.members, 10)}" for n, level in self._plan.layout)
        return f"Stack: {self.problem}; {self._plan.mode}{''.join(levels)}"

    def _repr_html_(self) -> str:
        return in_notebook(self._plan, self._results)

    @property
    def problem(self) -> Problem:
        """The checked tables, targets and metric, for kstack's own fronts."""
        return self._plan.problem

    @property
    def _author_name(self) -> str:
        return self._author or login_name()

    @property
    def task(self) -> Task:
        """Which of binary, multiclass and regression the target poses."""
        return self.problem.task

    @property
    def folds(self) -> Folds:
        """The splits of level 1, as ``(train_rows, valid_rows)``. Valid as any ``cv=``."""
        return self._plan.first_folds

    def __getitem__(self, name: str) -> Predictions:
        """A member's predictions and scores. The only version of an import needs no hash."""
        members = self._plan.whole.numbers
        if name not in members:
            versions = [own for own in members if own.startswith(f"{name}{VERSION_MARK}")]
            name = versions[0] if len(versions) == 1 else name
        self._plan.whole.number_of(name)
        if name not in self._plan.layout.numbers:
            raise KstackError(
                f"The last run had no time for {name!r}, or for what it needs. Call run() with a "
                "longer time_limit, or with none."
            )
        if name not in self._results:
            raise KstackError(
                f"{name!r} has no results for the stack as it is now. Call run(); it fits only "
                "what the cache lacks."
            )
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        """The members' names, from level 1 up."""
        return iter(self._plan.layout.numbers)

    @property
    def members(self) -> dict[str, Model | Combiner]:
        """What the stack fits, by name, with the settings that tuning has left."""
        return {name: one for _, level in self._plan.whole for name, one in level.own.items()}

    @property
    def final(self) -> Predictions:
        """The best member of the top level, compared on the same rows."""
        layout = self._plan.layout
        return best_of([self[name] for name in layout[len(layout) or 1].members])

    def leaderboard(self) -> pd.DataFrame:
        """Each member's level, score, spread over folds, rows, source, seconds and note."""
        return leaderboard(self._all(self._plan.layout.numbers), self._plan.layout.numbers)

    def correlations(self, level: int | None = None) -> pd.DataFrame:
        """How alike the errors of each pair of members are, on one level or on all."""
        layout = self._plan.layout
        names = layout.numbers if level is None else layout[level].members
        return correlations(list(self._all(names).values()))

    def classification_report(self, model: str | None = None) -> pd.DataFrame:
        """Out-of-fold precision, recall, F1 and support of `final`, or of ``model``.

        There is a row for each class, or for each of several binary targets, and then the micro,
        macro and weighted averages.
        """
        return classification_report(self.final if model is None else self[model])

    @property
    def plot(self) -> "Plots":
        """The pictures, such as ``stack.plot.scores()``."""
        from kstack.report.plots import Plots

        return Plots(self)

    def report(self, path: FilePath = "report.html") -> Path:
        """Write the leaderboard and the pictures that apply as one page, and return its path."""
        from kstack.report.page import write_report

        self._refuse_overwriting(path)
        return write_report(self, path)

    def features(self, level: int) -> tuple[Table, Table | None]:
        """The training and test tables that a level sees, or that a new top level would."""
        plan = self._plan
        if level == 1 or (level <= len(plan.layout) and plan.layout[level].passthrough):
            plan.problem.require_features()
        if level == len(plan.layout) + 1:
            plan = replace(plan, layout=plan.layout.with_level(level, Level({})))
        seen = plan.layout.seen_by(level)
        below = self._with_tests(seen) if seen else {}
        X, X_test = plan.inputs(level, below).tables(None)
        return X.copy(), None if X_test is None else X_test.copy()

    def predict(self, X: Any, *, model: str | None = None) -> Array:
        """Labels or values for new rows, by `final` or by ``model``.

        It needs ``run(keep_models=True)``. Labels follow the member's fitted decision.
        """
        member = self._applied(X, model)
        assert member.test is not None
        if self.problem.targets[0].classes is None:
            return np.array(self.problem.metric.convert(member.test))
        each = zip(self.problem.targets, self.problem.by_target(member.test_labels()), strict=True)
        return side_by_side([target.labels[codes] for target, codes in each])

    def predict_proba(self, X: Any, *, model: str | None = None) -> Array:
        """Probabilities for new rows: a column for each class, or for each of several targets."""
        member = self.final if model is None else self[model]
        if member.kind != "probability":
            raise KstackError(
                f"{member.name!r} predicts {member.kind}s, not probabilities. Use predict(), or "
                "choose another member with model=."
            )
        test = np.array(self._applied(X, model).test)
        return np.column_stack([1 - test, test]) if test.ndim == 1 else test

    def save(self, path: FilePath) -> None:
        """Write the stack with its fitted models, for `kstack.load`. The file holds pickles."""
        require_models(self._plan.layout, self._results, [self.final.name])
        file = Path(path).expanduser()
        if not (file.is_file() and is_saved_stack(file)):
            self._refuse_overwriting(path)
        verbose, files = self._resources.progress.verbose, tuple(self._input_files())
        save(Saved(self._plan, self._results, self._sample, self._author, verbose, files), path)

    def export(self, folder: FilePath, *, models: Collection[str] | None = None) -> list[Path]:
        """Write a prediction file for each of ``models``, and return the paths.

        By default they are the stack's own level 1: what it fits, and arrays that were added.
        """
        layout = self._plan.layout
        if models is None:
            files = {name for name, member in layout[1].imports.items() if member.from_file}
            models = [name for name in layout[1].members if name not in files]
        if not models:
            raise KstackError("There is nothing of the stack's own to export. Name some models=.")
        names = [self[name].name for name in as_names(models)]
        paths = export(self._with_tests(names), layout, self._author_name, folder)
        self._say(f"Exported {count(len(paths), 'file')} to {folder}.")
        return paths

    def write_submission(
        self,
        path: FilePath = "submission.csv",
        *,
        sample: Any = None,
        model: str | None = None,
        decision: Any = None,
    ) -> pd.DataFrame:
        """Write the test predictions of `final`, or of ``model``, and return what was written.

        ``sample`` is a path or a frame whose header, ids and order to follow. A stack made by
        `from_folder` knows its own. ``decision`` is a threshold, class multipliers or cut points
        to use in place of the member's fitted ones.
        """
        name = (self.final if model is None else self[model]).name
        member = self._with_tests([name])[name]
        form = self._sample if sample is None else Sample.of(sample)
        self._refuse_overwriting(path, form.path if form else None)
        frame = write_submission(member, path, form, decision)
        self._say(f"Wrote {path}: {count(len(frame), 'row')} from {member.name!r}.")
        return frame

    def _input_files(self) -> list[str]:
        """The tables, the sample and the prediction files that the stack was read from."""
        sources: list[Any] = [*self._files, self._sample and self._sample.path]
        for _, level in self._plan.whole:
            sources += [file for member in level.imports.values() for file in member.files]
            for member in level.own.values():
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

    def _with_tests(self, names: Collection[str]) -> dict[str, Predictions]:
        """Some members. After `load`, those that `final` does without predict the test rows now."""
        self._results |= fill_tests(
            self._plan, self._results, self._all(names), self._resources.cores
        )
        return self._all(names)

    def _applied(self, X: Any, model: str | None) -> Predictions:
        name = (self.final if model is None else self[model]).name
        return apply(self._plan, self._results, [name], X, self._resources.cores)[name]

    def _all(self, names: Collection[str]) -> dict[str, Predictions]:
        if not names:
            raise KstackError("The stack has no members. Call add_level(), and then run().")
        return {name: self[name] for name in names}


def as_names(names: Collection[str]) -> tuple[str, ...]:
    """One name or several, each once."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
