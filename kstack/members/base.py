"""The member interface: what a level gives its members, and what the engine asks of them.

`Member.prepare` makes every check that needs no fit, and returns a `Prepared` for each target.
`Prepared.fit` takes a `Fold`, and returns a `FoldResult`.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import pandas as pd

from kstack._typing import Array, FitInfo, Kind, Rows, Subset, Table
from kstack.data.dataset import Dataset
from kstack.data.folds import Folds
from kstack.data.tables import append_columns, select, take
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """The training rows, or the rows to predict, as a level sees them."""

    dataset: Dataset
    is_test: bool
    #: The predictions for these rows of each member that the level sees. Level 1 sees none.
    predictions: Mapping[str, Array]
    passthrough: bool = False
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
            for name, values in self._columns(member, target).items():
                columns[name] = to_log(values) if log else values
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
    #: Whether the fitted models will predict new rows after the run.
    predicts_later: bool = False
    _leaks: dict[Hashable, list[Hashable]] = field(default_factory=dict, init=False)

    @cached_property
    def train(self) -> Inputs:
        """The training rows, with the out-of-fold predictions below."""
        oof = {member.name: member.oof for member in self.below}
        return Inputs(
            dataset=self.dataset, is_test=False, predictions=oof, passthrough=self.passthrough
        )

    @cached_property
    def test(self) -> Inputs | None:
        """The test rows, if there are any and every member below has predicted them."""
        tests = {member.name: member.test for member in self.below if member.test is not None}
        if self.dataset.X_test is None or len(tests) < len(self.below):
            return None
        return Inputs(
            dataset=self.dataset, is_test=True, predictions=tests, passthrough=self.passthrough
        )

    @property
    def predicts(self) -> bool:
        """Whether there are, or will be, any rows beyond the training rows."""
        return self.predicts_later or self.test is not None

    def leaking_features(self, X: Table, target: Target) -> list[Hashable]:
        """The first few features in ``X`` that each alone predict the target perfectly."""
        key = id(X), id(target)  # Members often share one table, which is then searched once.
        if key not in self._leaks:
            number = self.dataset.targets.index(target)
            stacked = self.train.column_names(self.train.predictions, number)
            columns = perfect_predictors(X, target, self.dataset.group_names)
            self._leaks[key] = list(islice((name for name in columns if name not in stacked), 3))
        return self._leaks[key]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fold:
    """The data and the resources of one fit. Each table is copied out when it is first read."""

    source: "Prepared" = field(repr=False)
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

    @property
    def X(self) -> Table:
        return self._training_data.X

    @property
    def y(self) -> Array:
        return self._training_data.y

    @property
    def sample_weight(self) -> Array | None:
        return self._training_data.weights

    @property
    def X_valid(self) -> Table:
        return self.source.take(self.valid)

    @property
    def X_test(self) -> Table | None:
        return self.source.X_test

    @cached_property
    def _training_data(self) -> Subset:
        return self.source.training_data(self.train)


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
    #: If it is kept: a function from new rows to what ``test`` would hold for them.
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

    #: Whether that refit needs what the folds found out, such as their best rounds.
    refit_needs_folds: ClassVar[bool] = True
    #: Whether a fit is worth sending, with its data, to another process.
    worth_a_process: ClassVar[bool] = True

    @abstractmethod
    def fit(self, fold: Fold) -> FoldResult:
        """Fit on a fold's training rows, and predict its validation and test rows."""

    @abstractmethod
    def expected_kind(self) -> Kind:
        """The kind of prediction that a fit will give, as far as that is known beforehand."""

    def take(self, rows: Rows) -> Table:
        """Some rows of ``X``."""
        return take(self.X, rows)

    def training_data(self, rows: Rows) -> Subset:
        """What a fit on some rows learns from."""
        weights = None if self.weights is None else self.weights[rows]
        return Subset(self.take(rows), self.target.y[rows], weights)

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
    def table(self, inputs: Inputs, target: int) -> Table:
        """What its fitted models for one target take, to predict some rows."""

    def why_cannot_predict(self) -> str | None:
        """Why it cannot predict new rows, if it cannot."""
        return None
