"""The member interface: what a level gives its members, and what the engine asks of them.

`Member.prepare` makes every check that needs no fit, and returns a `Prepared` for each target.
`Prepared.fit` takes a `FoldContext`, and returns a `FoldResult`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Literal, TypeAlias

import pandas as pd

from kstack._typing import Array, Batch, FitInfo, Kind, Rows, Subset, Table
from kstack.data.dataset import Dataset
from kstack.data.folds import Folds
from kstack.data.tables import append_columns, select, take, take_optional
from kstack.data.target import Target, perfect_predictors
from kstack.scoring.kinds import to_log
from kstack.scoring.predictions import Predictions

#: The versions of kstack's own numerics, which are part of each cache key. When a change alters
#: predictions, raise the version of the kind of fit that it affects. If it affects only some fits
#: of a kind, add a narrower kind, so that all the others stay cached.
VERSIONS = {
    "estimators": 1,
    "lightgbm": 1,
    "xgboost": 1,
    "catboost": 1,
    "the recipe's steps": 1,
    "combiners": 1,
    "functions": 1,
    "decisions among many classes": 2,
    "scikit-learn's stacking": 1,
    # Narrower kinds. Each holds only the fits that its version 2 changed.
    "boosters that depend on their threads": 2,
    "catboost's automatic learning rate": 2,
    "catboost's class order": 2,
    "catboost's model shrinkage": 2,
    "margins of a single class": 2,
    "stopping on a single class": 2,
    "stopping on training rows": 2,
    "stopping options": 2,
    "warm starts": 2,
    "weights for a target's own classes": 2,
}

#: What picks an early-stopped fit's round: halves of its validation rows, or else a holdout of its
#: training rows, after which it may be fitted again on all of those.
Stopping: TypeAlias = Literal["validation", "holdout", "holdout, then all"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """The training rows, or the rows to predict, as a level sees them."""

    dataset: Dataset
    is_test: bool
    #: The members that the level sees, and their predictions for these rows. Level 1 sees none.
    below: Mapping[str, Predictions]
    predictions: Mapping[str, Array]
    passthrough: bool = False
    #: Whether each target's table has the predictions for the other targets too.
    all_targets: bool = False
    # Members that get the very same table have it hashed, and sent to workers, only once.
    _tables: dict[Hashable, Table] = field(default_factory=dict, init=False)

    def table(
        self,
        target: int | None,
        *,
        log: bool = False,
        features: Sequence[Hashable] | None = None,
        X: Table | None = None,
    ) -> Table:
        """The level's table: the predictions below it, and any features that are passed through.

        Parameters
        ----------
        target : int or None
            The target whose predictions it holds, or None for all.
        log : bool, default=False
            Whether the predictions are on the log1p scale.
        features : list, optional
            The columns to keep. A member's name stands for all of that member's columns.
        X : table, optional
            Takes the place of the stack's features, and is passed through at any level.
        """
        if self.all_targets:
            target = None
        if X is not None:
            return self._select(self._join(X, target, log), features, target)
        with_id_parts = self.dataset.uses_id_parts(features)
        key = (target, log, with_id_parts) if self.predictions else with_id_parts
        if key not in self._tables:
            self._tables[key] = self._join(self._features(with_id_parts), target, log)
        if features is None:
            return self._tables[key]
        selected = key, tuple(features)
        if selected not in self._tables:
            self._tables[selected] = self._select(self._tables[key], features, target)
        return self._tables[selected]

    @property
    def meta(self) -> pd.DataFrame | None:
        """The ``meta`` columns that may be shown for these rows when they are predicted."""
        return self.dataset.meta_test if self.is_test else self.dataset.predictor_meta

    def arrays(self, target: int) -> list[Array]:
        """Each member's predictions for one target."""
        return [self.dataset.by_target(values)[target] for values in self.predictions.values()]

    def column_names(self, features: Iterable[Hashable], target: int | None) -> list[Hashable]:
        """Column names, with each member's name replaced by the names of its columns."""
        names: list[Hashable] = []
        for name in features:
            if isinstance(name, str) and name in self.predictions:
                names += self._columns(name, target)
            else:
                names.append(name)
        return names

    def _features(self, with_id_parts: bool) -> Table | None:
        dataset = self.dataset
        if with_id_parts:
            return dataset.X_test_with_id_parts if self.is_test else dataset.X_with_id_parts
        if self.predictions and not self.passthrough:
            return None
        return dataset.X_test if self.is_test else dataset.X

    def _join(self, X: Table | None, target: int | None, log: bool) -> Table:
        if not self.predictions:
            return X
        columns: dict[str, Array] = {}
        for member in self.predictions:
            takes_log = log and self.below[member].kind == "value"
            for name, values in self._columns(member, target).items():
                columns[name] = to_log(values) if takes_log else values
        frame = pd.DataFrame(columns)
        return frame if X is None else append_columns(frame, X)

    def _select(
        self, table: Table, features: Sequence[Hashable] | None, target: int | None
    ) -> Table:
        return table if features is None else select(table, self.column_names(features, target))

    def _columns(self, member: str, target: int | None) -> dict[str, Array]:
        values = self.predictions[member]
        if target is not None:
            values = self.dataset.by_target(values)[target]
        if values.ndim == 1:
            return {member: values}
        return {f"{member}_{name}": values[:, k] for k, name in enumerate(self.dataset.columns)}


@dataclass(frozen=True, eq=False)
class LevelData:
    """What a level's members are given: its folds, and the predictions or features it sees."""

    dataset: Dataset
    folds: Folds
    #: The members that the level sees. Level 1 sees none.
    below: Sequence[Predictions] = ()
    passthrough: bool = False
    all_targets: bool = False
    #: Whether the fitted models will predict new rows after the run.
    predicts_later: bool = False
    #: Whether fits predict the test rows. Those that only serve a nested level do not.
    predicts_test: bool = True
    stopping: Stopping = "validation"
    #: The members whose test predictions make pseudo-labelled rows: the teachers, and those below.
    teachers: Mapping[str, Predictions] = field(default_factory=dict)
    #: What each split is given instead, where that must be free of its validation labels.
    by_split: Sequence["LevelData"] = ()
    #: Reasons to doubt the score of any member of the level.
    caveats: tuple[str, ...] = ()
    _leaks: dict[Hashable, list[Hashable]] = field(default_factory=dict, init=False)

    @cached_property
    def train(self) -> Inputs:
        """The training rows, with the out-of-fold predictions below."""
        return self._inputs({member.name: member.oof for member in self.below}, is_test=False)

    @cached_property
    def test(self) -> Inputs | None:
        """The test rows, if there are any and every member below has predicted them."""
        return self._test_inputs(self.below) if self.predicts_test else None

    @cached_property
    def pseudo(self) -> Inputs | None:
        """The test rows, as a member learns them with pseudo-labels."""
        return self._test_inputs([self.teachers[member.name] for member in self.below])

    @property
    def predicts(self) -> bool:
        """Whether there are, or will be, any rows beyond the training rows."""
        return self.predicts_later or self.test is not None

    def leaking_features(self, X: Table, target: Target) -> list[Hashable]:
        """The first few features in ``X`` that each alone predict the target perfectly."""
        key = id(X), id(target)  # Members often share one table, which is then searched once.
        if key not in self._leaks:
            stacked = {
                *self.train.predictions,
                *self.train.column_names(self.train.predictions, None),
            }
            columns = perfect_predictors(X, target, self.dataset.group_names)
            self._leaks[key] = list(islice((name for name in columns if name not in stacked), 3))
        return self._leaks[key]

    def _test_inputs(self, members: Sequence[Predictions]) -> Inputs | None:
        tests = {member.name: member.test for member in members if member.test is not None}
        if self.dataset.X_test is None or len(tests) < len(members):
            return None
        return self._inputs(tests, is_test=True)

    def _inputs(self, predictions: Mapping[str, Array], *, is_test: bool) -> Inputs:
        return Inputs(
            dataset=self.dataset,
            is_test=is_test,
            below={member.name: member for member in self.below},
            predictions=predictions,
            passthrough=self.passthrough,
            all_targets=self.all_targets,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldContext:
    """The rows and the resources of one fit."""

    #: The positions of the training and validation rows.
    train: Rows
    valid: Rows
    #: The number of the split, or None for a refit on all rows.
    index: int | None
    seed: int = 0
    #: Which of the member's seeds this is, from 0.
    repeat: int = 0
    n_threads: int = 1
    #: The `FoldResult.info` of each fit that this one depends on, as a refit does on its folds.
    upstream: Sequence[FitInfo] = ()


@dataclass(frozen=True, eq=False)
class FoldResult:
    """What one fit leaves behind. The cache holds all of it but the model."""

    valid: Array
    test: Array
    kind: Kind
    #: Above this, a binary prediction means the positive class.
    threshold: float = 0.5
    info: FitInfo = field(default_factory=dict)
    seconds: float = 0.0
    #: If it is kept: a function from a `Batch` of new rows to what ``test`` would hold for them.
    model: Any = None
    #: A digest of each file and variable that the fit read. None if it was not traced.
    reads: Mapping[str, str] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Prepared(ABC):
    """One member on one target, checked and ready to fit: all that its folds have in common."""

    #: What is fitted, with every option that changes a prediction. It is part of the cache key.
    spec: Any
    X: Table
    X_test: Table | None = None
    target: Target
    weights: Array | None
    #: Whether fits predict on the log1p scale.
    log: bool = False
    n_seeds: int = 1
    #: Whether test rows are predicted by one more fit, on all rows.
    refit: bool = False
    #: How many times the folds' rounds that refit trains for.
    refit_factor: float = 1.0

    #: Whether that refit needs what the folds found out, such as their best rounds.
    refit_needs_folds: ClassVar[bool] = True
    #: Whether a fit is worth sending, with its data, to another process.
    worth_a_process: ClassVar[bool] = True
    #: Whether a fit may depend on the number of its split.
    sees_index: ClassVar[bool] = False
    #: Whether a fit needs its own copy of the globals and closures that its code refers to.
    may_train_globals: ClassVar[bool] = False

    @abstractmethod
    def fit(self, fold: FoldContext) -> FoldResult:
        """Fit on a fold's training rows, and predict its validation and test rows."""

    @abstractmethod
    def expected_kind(self) -> Kind:
        """The kind of prediction that a fit will give, as far as that is known beforehand."""

    def take(self, rows: Rows) -> Table:
        """Some rows of ``X``."""
        return take(self.X, rows)

    def training_data(self, rows: Rows) -> Subset:
        """What a fit on some rows learns from."""
        rows = self.target.labelled_rows(rows)
        return Subset(self.take(rows), self.target.y[rows], take_optional(self.weights, rows))

    def caveats(self, level: LevelData) -> Iterable[str]:
        """Reasons to doubt its score, which also hold for whatever is built on it."""
        return ()

    # What the cache needs.

    @abstractmethod
    def key_data(self) -> Sequence[object]:
        """Every table and array that a fit reads, apart from the target and the weights."""

    @abstractmethod
    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        """The entries of `VERSIONS` that the fit on one split depends on."""

    def seeds(self, seed: int, repeat: int) -> Sequence[int]:
        """The seeds that a fit ends up with."""
        return ()

    def is_valid_result(self, result: FoldResult, n_valid: int) -> bool:
        """Whether a stored result has the shapes that a fit would give."""
        n_test = 0 if self.X_test is None else self.X_test.shape[0]
        columns = (self.target.n_outputs,) if self.target.n_outputs > 1 else ()
        return (result.valid.shape, result.test.shape) == ((n_valid, *columns), (n_test, *columns))

    # What the pool needs.

    def cost(self, n_rows: int) -> float:
        """A rough guess at the seconds of one fit on one core."""
        return 0.0

    def table_bytes(self) -> int:
        """The least memory that a fit needs for its table."""
        return 0

    @cached_property
    def gains_from_threads(self) -> bool:
        """Whether one fit is faster on several cores."""
        return False

    @cached_property
    def suits_threads(self) -> bool:
        """Whether fits can share a process: they release the GIL and keep no global state."""
        return True

    @cached_property
    def sets_global_threads(self) -> bool:
        """Whether a fit's thread count holds for its whole process, as LightGBM's does."""
        return False

    @cached_property
    def asks_for_gpu(self) -> bool:
        """Whether a fit is set to a GPU, and does not merely take one if there is one."""
        return False

    @cached_property
    def gpus(self) -> Sequence[int] | None:
        """The GPUs that a fit names. An empty list means any GPU, and None means the CPU."""
        return None


class Member(ABC):
    """Something that a level fits."""

    @abstractmethod
    def prepare(self, level: LevelData) -> Sequence[Prepared]:
        """Make every check that needs no fit, and return what is fitted for each target."""

    @abstractmethod
    def batch(self, inputs: Inputs, target: int) -> Batch:
        """What its fitted models for one target take, to predict some rows."""

    @property
    def stops_early(self) -> bool:
        """Whether its fits pick a round by labels that they do not learn."""
        return False

    def needs_nesting(self, members: Collection[str], passthrough: bool, dataset: Dataset) -> bool:
        """Whether, above level 1, it learns from more than the predictions of ``members``."""
        return False

    def why_cannot_predict(self) -> str | None:
        """Why it cannot predict new rows, if it cannot."""
        return None
