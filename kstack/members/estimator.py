"""Fitting an estimator on one fold: the data that it gets, and how its output is read.

`PreparedEstimator.fit` clones the estimator into an `EstimatorWrapper`, which encodes the table
and the labels and fits it. A `ResponseMethod` turns its output into kstack's predictions.
`boosters.fitting` extends the first two for boosters, and `function` for the user's functions.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from kstack._typing import Array, Batch, Encoding, FitInfo, Kind, Rows, Subset, Table
from kstack.data.tables import concatenate_subsets, take_batch, take_optional
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members import introspection
from kstack.members.base import FoldContext, FoldResult, LevelData, Prepared, Stopping
from kstack.members.extra_rows import ExtraRows
from kstack.members.introspection import (
    booster_for,
    clone,
    is_pipeline,
    iter_boosters,
    iter_estimators,
    last_step,
    takes_raw_table,
)
from kstack.members.preprocessing import (
    InputTags,
    Preparation,
    clip_huge_values,
    learn_encoding,
    learn_preparation,
)
from kstack.members.pseudo_labels import PseudoRows
from kstack.members.row_filter import RowFilter, TrainOn
from kstack.messages import some
from kstack.scoring.metrics import Scoring
from kstack.scoring.predictions import LEARNS_TEST_ROWS, PERFECT

#: A classifier predicts with the first of these that it has.
_RESPONSE_METHODS = ("predict_proba", "decision_function", "predict")


@dataclass(frozen=True)
class EstimatorSpec:
    """An unfitted estimator or a function, and the options of its `Model` that act inside a fit."""

    estimator: BaseEstimator
    fit_params: Mapping[str, Any]
    patience: int | None
    encode: Encoding | None = None
    #: ``train_on=``, if it is a function.
    train_on: TrainOn | None = None
    #: What a function says that it predicts.
    kind: Kind | None = None
    #: What scores a generator's epochs.
    metric: Scoring | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedEstimator(Prepared):
    """A `Model` on one target."""

    spec: EstimatorSpec
    #: The predictions that it adds to, for the training and the test rows.
    offset: Array | None = None
    offset_test: Array | None = None
    row_filter: RowFilter | None = None
    extra: ExtraRows | None = None
    pseudo: PseudoRows | None = None
    #: Whether its target is a ``meta`` column, and not the stack's.
    is_auxiliary: bool = False
    #: How the folds were split, which early stopping must respect. ``groups`` is None where no fit
    #: needs them.
    groups: Rows | None
    forward: bool
    times: Rows | None
    stopping: Stopping = "validation"

    def fit(self, fold: FoldContext) -> FoldResult:
        if self.row_filter and self.row_filter.mask is None:
            # The function in train_on= gives this fit's mask, and then the fit is like any other.
            rows = self.target.labelled_rows(fold.train)
            return replace(self, row_filter=self.row_filter.on(rows, self.spec.train_on)).fit(fold)
        if not len(self._learned(fold.train)):
            raise KstackError(
                "None of its training rows has a label and is kept by train_on=. Keep more rows, "
                "or use more folds."
            )
        if introspection.depends_on_threads(self.spec.estimator):
            fold = replace(fold, n_threads=1)
        constant = self._is_constant(fold.train)
        if constant and self.response.method == "decision_function":
            return self._constant_result(fold)  # The margins of a single class mean nothing.
        try:
            with introspection.holding_global_threads(self.spec.estimator, fold.n_threads):
                if result := self._fit_with_early_stopping(fold):
                    return result
                model = self._new_model(fold)
                model.fit(self.training_data(fold.train), self._fit_params(fold))
                return self._predict(model, fold)
        except Exception:
            # Each library refuses a constant target in its own way, some only when they predict.
            if constant:
                return self._constant_result(fold)
            raise

    def training_data(self, rows: Rows) -> Subset:
        """Some rows, and the extra and pseudo-labelled rows that go with them."""
        learned = self._learned(rows)
        own = self._subset(learned)
        if "sample_weight" in self.spec.fit_params:
            own = own._replace(weights=self._fit_param("sample_weight", learned))
        added = [part._replace(y=self._scaled(part.y)) for part in self._added_rows(rows)]
        return concatenate_subsets([own, *added])

    def expected_kind(self) -> Kind:
        return self._result_kind(self.response.expected_kind())

    def caveats(self, level: LevelData) -> Iterable[str]:
        for target in level.dataset.targets:
            if target is self.target or self.target not in level.dataset.targets:
                leaking = level.leaking_features(self.X, target)
                yield from (f"feature {name!r} {PERFECT}" for name in leaking)
        if self.extra and self.extra.are_test_rows:
            yield LEARNS_TEST_ROWS

    @cached_property
    def response(self) -> "ResponseMethod":
        """How it is expected to predict."""
        return ResponseMethod.of(last_step(self.spec.estimator), self.target)

    # What the cache needs.

    def key_data(self) -> Sequence[object]:
        stops = self.spec.patience is not None
        # The exact dtypes matter only to an estimator that is handed the frame as it is.
        raw = takes_raw_table(self.spec.estimator) or self.spec.encode == "none"
        is_frame = isinstance(self.X, pd.DataFrame)
        dtypes = [str(dtype) for dtype in self.X.dtypes] if raw and is_frame else None
        extra = self.extra and (self.extra.rows.X, self.extra.rows.y)
        data = [self.X, self.X_test, extra, self.groups, self.forward and stops, self.times, dtypes]
        if self.extra:
            data += self.extra.matches
        # Each counts only where it is used, so that a new option changes no other member's keys.
        for name, values in self._optional_key_data().items():
            if any(value is not None for value in values):
                data += [name, *values]
        return data

    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        yield from self._estimator_version_names
        if self.response.method == "decision_function" and self._is_constant(train):
            yield "margins of a single class"

    def seeds(self, seed: int, repeat: int) -> Sequence[int]:
        return [value for *_, value in introspection.plan_seeds(self.spec.estimator, seed, repeat)]

    # What the pool needs.

    def cost(self, n_rows: int) -> float:
        return introspection.guess_seconds(
            self.spec.estimator, n_rows, n_columns=self.X.shape[1], n_outputs=self.target.n_outputs
        )

    def table_bytes(self) -> int:
        dense = isinstance(self.X, pd.DataFrame) and not takes_raw_table(self.spec.estimator)
        return int(4 * self.X.size) if dense else 0

    @cached_property
    def gains_from_threads(self) -> bool:
        return introspection.gains_from_threads(self.spec.estimator)

    @cached_property
    def suits_threads(self) -> bool:
        return introspection.suits_threads(self.spec.estimator)

    @cached_property
    def sets_global_threads(self) -> bool:
        return bool(introspection.global_threads(self.spec.estimator))

    @cached_property
    def gpus(self) -> Sequence[int] | None:
        return introspection.gpus_of(self.spec.estimator)

    @cached_property
    def asks_for_gpu(self) -> bool:
        return introspection.gpus_of(self.spec.estimator, automatic=False) is not None

    # The steps of a fit.

    def _fit_with_early_stopping(self, fold: FoldContext) -> FoldResult | None:
        """The result, or None if the fold is not stopped early. See `StopsEarly`."""
        return None

    def _new_model(self, fold: FoldContext) -> "Wrapper":
        wrapper = EstimatorWrapper
        if introspection.is_skorch(last_step(self.spec.estimator)):
            from kstack.members.skorch import SkorchWrapper

            wrapper = SkorchWrapper
        return wrapper(self._clone(fold), self.target.without_rows(), self.spec.encode)

    def _clone(self, fold: FoldContext) -> BaseEstimator:
        """An unfitted copy of the estimator, with the fold's seed and thread count."""
        estimator = clone(self.spec.estimator)
        introspection.configure(estimator, fold.seed, fold.repeat, fold.n_threads)
        return estimator

    def _fit_params(self, fold: FoldContext) -> dict[str, Any]:
        names = (name for name in self.spec.fit_params if name != "sample_weight")
        return {name: self._fit_param(name, self._learned(fold.train)) for name in names}

    def _fit_param(self, name: str, rows: Rows) -> Any:
        value = self.spec.fit_params[name]
        if is_per_row(value, len(self.target.y)):
            return np.asarray(value)[rows]
        # A booster is a warm start, which must stay fitted.
        return copy.deepcopy(value) if booster_for(value) else clone(value)

    def _predict(
        self,
        model: "Wrapper",
        fold: FoldContext,
        *,
        info: FitInfo | None = None,
        rounds: int | None = None,
        valid: "Output | None" = None,
    ) -> FoldResult:
        """Predict the test rows, and the validation rows unless ``valid`` has their predictions."""
        if valid is None and len(fold.valid):
            valid = model.predict(self._batch(fold.valid), rounds)
        test = None if self.X_test is None else model.predict(self._test_batch, rounds)
        # A refit that is only kept for later rows predicts one row, to show its kind of output.
        example = valid or test or model.predict(self._batch(fold.train[:1]), rounds)
        no_rows = example.values[:0]
        return FoldResult(
            valid=no_rows if valid is None else valid.values.copy(),
            test=no_rows if test is None else test.values,
            kind=self._result_kind(example.kind),
            threshold=example.threshold,
            info=info or {},
            model=model.kept(rounds),
        )

    def _result_kind(self, kind: Kind) -> Kind:
        """The kind that the stack records: predictions of another target count as margins."""
        return "margin" if self.is_auxiliary else kind

    def _is_constant(self, train: Rows) -> bool:
        """Whether a fit on ``train`` sees a single value of the target."""
        y = self.target.y[self._learned(train)]
        if len(y) and np.ptp(y) == 0:
            y = np.concatenate([y, *(part.y for part in self._added_rows(train))])
        return len(y) == 0 or bool(np.ptp(y) == 0)

    def _constant_result(self, fold: FoldContext) -> FoldResult:
        value = self._scaled(self.target.y[self._learned(fold.train)[:1]])[0]
        row, kind, threshold = self.response.constant(value)
        model = ConstantModel(row)
        valid = np.repeat(row, len(fold.valid), axis=0)
        test = row[:0] if self.X_test is None else model(self._test_batch)
        return FoldResult(valid, test, self._result_kind(kind), threshold, model=model)

    # The rows of a fit.

    def _learned(self, rows: Rows) -> Rows:
        """Those of some rows that have a label, and that ``train_on=`` keeps."""
        rows = self.target.labelled_rows(rows)
        if self.row_filter is None or self.row_filter.mask is None:
            return rows
        return np.asarray(rows[self.row_filter.mask[rows]])

    def _subset(self, rows: Rows) -> Subset:
        """Some of the stack's rows, on the scale that the member learns."""
        return Subset(
            X=self.take(rows),
            y=self._scaled(self.target.y[rows]),
            weights=take_optional(self.weights, rows),
            offset=take_optional(self.offset, rows),
            groups=take_optional(self.groups, rows),
        )

    def _added_rows(self, train: Rows) -> list[Subset]:
        """The extra and the pseudo-labelled rows that a fit on ``train`` may learn from."""
        parts = [self.extra.usable_with(train)] if self.extra else []
        if self.pseudo:
            parts.append(self.pseudo.subset())
        return parts

    def _batch(self, rows: Rows) -> Batch:
        return take_batch(self._train_batch, rows)

    @property
    def _train_batch(self) -> Batch:
        return Batch(self.X, self.offset)

    @property
    def _test_batch(self) -> Batch:
        return Batch(self.X_test, self.offset_test)

    def _scaled(self, y: Array) -> Array:
        return np.log1p(y) if self.log else y

    def _optional_key_data(self) -> dict[str, Sequence[object]]:
        """The data of the options that a member may not use, by name."""
        extra, pseudo, row_filter = self.extra, self.pseudo, self.row_filter
        stops_otherwise = self.spec.patience and self.stopping != "validation"
        return {
            "offset": [self.offset, self.offset_test],
            "train_on": [row_filter.mask, row_filter.table] if row_filter else [],
            "extra rows": [extra.rows.weights, extra.rows.groups, extra.rows.meta] if extra else [],
            "pseudo-labels": [*pseudo.test, pseudo.rows, pseudo.y, pseudo.weights]
            if pseudo
            else [],
            "auxiliary target": [True] if self.is_auxiliary else [],
            "stopping": [self.stopping] if stops_otherwise else [],
        }

    @cached_property
    def _estimator_version_names(self) -> set[str]:
        """The entries of `VERSIONS` that hold for every split."""
        version_names = {"estimators"}
        for part in iter_estimators(self.spec.estimator):
            if booster := booster_for(part):
                version_names.add(booster.library)
            elif introspection.package_of(part) == "kstack":
                version_names.add("the recipe's steps")
        if introspection.depends_on_threads(self.spec.estimator):
            version_names.add("boosters that depend on their threads")
        return version_names


class Output(NamedTuple):
    """Predictions for some rows."""

    values: Array
    kind: Kind
    #: Above this, a binary prediction means the positive class.
    threshold: float = 0.5

    def for_rows(self, n_rows: int) -> "Output":
        """Itself, once it is clear that it has a prediction for each row."""
        if len(self.values) != n_rows:
            raise KstackError(f"It gave {len(self.values):,} predictions for {n_rows:,} rows.")
        return self


class Wrapper(ABC):
    """One fit of a member's code: it takes raw tables, and gives kstack's predictions."""

    @abstractmethod
    def fit(self, train: Subset, fit_params: dict[str, Any]) -> None:
        """Fit on a fold's training rows."""

    @abstractmethod
    def predict(self, batch: Batch, rounds: int | None) -> Output:
        """Predict as the model did after ``rounds``, or else at its end."""

    @abstractmethod
    def kept(self, rounds: int | None) -> Callable[[Batch], Array]:
        """The model to keep for new rows."""

    def info(self) -> FitInfo:
        """What a refit needs to know of an early-stopped fit, beyond its best round."""
        return {}


class EstimatorWrapper(Wrapper):
    """Fits a clone of an estimator, with the encoding that it needs."""

    #: What ``encode=`` has learned. It comes before any step of a pipeline.
    encoding: Preparation | None = None

    def __init__(self, estimator: BaseEstimator, target: Target, encode: Encoding | None) -> None:
        self.estimator = estimator
        #: The estimator itself, or the last step of its pipeline.
        self.last = last_step(estimator)
        self.target = target
        self.encode = encode
        self.response = ResponseMethod.of(self.last, target)
        #: The steps before the last, as a pipeline whose ``predict`` returns their output.
        self.transformers: Pipeline | None = None
        self.preparation: Preparation | None = None
        #: The classes that the last step knows, as it names them and as the target numbers them.
        self.classes: Array = np.arange(0)
        self.codes: Array = np.arange(0)

    def fit(self, train: Subset, fit_params: dict[str, Any]) -> None:
        if train.offset is not None:
            train = train._replace(y=train.y - train.offset)
        train, fit_params = self._last_step_inputs(train, fit_params)
        if self.encode is None and not takes_raw_table(self.estimator):
            self.preparation = learn_preparation(train.X, self._input_tags())
            train = train._replace(X=self.preparation(train.X))
        if train.weights is not None:
            fit_params["sample_weight"] = train.weights
        self.last.fit(*self._fit_arguments(train), **fit_params)
        self._read_classes()

    def predict(self, batch: Batch, rounds: int | None) -> Output:
        X = batch.X
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                # A copy, since an estimator may edit the table that it is given.
                y_pred = self._call_response(self._transform(X.copy()), batch.offset, rounds)
        except ValueError:
            # Trees work in single precision, and refuse a number that overflows it.
            clipped = clip_huge_values(X)
            if clipped is X:
                raise
            y_pred = self._call_response(self._transform(clipped), batch.offset, rounds)
        output = self.response.read(y_pred, self.classes, self.codes)
        return output.for_rows(X.shape[0])

    def kept(self, rounds: int | None) -> "FittedEstimator":
        return FittedEstimator(self, rounds)

    def _fit_arguments(self, train: Subset) -> tuple[Table, Array]:
        return train.X, train.y

    def _last_step_inputs(
        self, train: Subset, fit_params: dict[str, Any]
    ) -> tuple[Subset, dict[str, Any]]:
        """Fit all but the last step, and return that step's data and fit parameters."""
        X, y = train.X, train.y
        if self.encode is not None:
            allow_nan = bool(booster_for(self.last)) or introspection.allows_nan(self.last)
            self.encoding = learn_encoding(X, self.encode, allow_nan=allow_nan)
            X = X if self.encoding is None else self.encoding(X)
        if self.response.has_classes:
            y = self._encode_labels(y)
        if is_pipeline(self.estimator):
            stub = _LastStepStub()
            self.transformers, prefix = _with_last_step(self.estimator, stub)
            transformer_params, last_params = {}, {}
            for name, value in fit_params.items():
                if "__" in name and not name.startswith(prefix):
                    transformer_params[name] = value
                else:
                    last_params[name.removeprefix(prefix)] = value
            self.transformers.fit(X, y, **transformer_params)
            X, y = stub.pop_data()
            fit_params = last_params
        weights = fit_params.pop("sample_weight", train.weights)
        return train._replace(X=X, y=y, weights=weights), fit_params

    def _encode_labels(self, y: Array) -> Array:
        """The labels that the last step gets, for a target in the form of `Target.y`."""
        # Sorted by label, which is the order assumed for an estimator without classes_.
        present = np.unique(self.target.codes(y))
        self.codes = present[self.target.labels[present].argsort()]
        self.classes = self.target.labels[self.codes]
        # XGBoost inside a wrapper needs 0..K-1, and scikit-learn reads float labels as regression.
        wraps_booster = not booster_for(self.last) and any(iter_boosters(self.last))
        if wraps_booster or self.classes.dtype.kind == "f":
            self.classes = np.arange(len(self.codes))
        positions = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
        return np.asarray(self.classes[positions])

    def _input_tags(self) -> InputTags:
        has_booster = any(iter_boosters(self.last))
        return InputTags(
            "ordinal" if has_booster or introspection.has_trees(self.last) else "onehot",
            allow_nan=introspection.allows_nan(self.last),
            categories=getattr(self.last, "categorical_features", None) == "from_dtype",
            plain_names=has_booster,
        )

    def _read_classes(self) -> None:
        """Take the fitted estimator's response method, and its order of the classes."""
        self.response = ResponseMethod.of(self.last, self.target)
        if self.response.classifies and not self.response.has_classes:
            self.classes = getattr(self.last, "classes_", self.classes)
        elif self.response.classifies and hasattr(self.last, "classes_"):
            order = pd.Index(self.classes).get_indexer(pd.Index(self.last.classes_))
            if len(order) and (order >= 0).all():
                self.classes, self.codes = self.classes[order], self.codes[order]

    def _transform(self, X: Table) -> Table:
        """A raw table as the last step gets it."""
        if self.encoding is not None:
            X = self.encoding(X)
        if self.transformers is not None:
            X = self.transformers.predict(X)
        return X if self.preparation is None else self.preparation(X)

    def _call_response(self, X: Table, offset: Array | None, rounds: int | None) -> Any:
        y_pred = getattr(self.last, self.response.method)(X)
        return y_pred if offset is None else np.reshape(y_pred, offset.shape) + offset


@dataclass(frozen=True)
class ResponseMethod:
    """The method with which an estimator predicts a target, and how its output is read."""

    target: Target
    method: str
    #: Whether the estimator learns classes rather than values.
    classifies: bool
    #: Whether its numbers only put rows in order, as a ranker's do.
    ranks: bool = False

    @property
    def has_classes(self) -> bool:
        """Whether it learns the classes of a single target. Several targets are each 0 or 1."""
        return self.classifies and self.target.y.ndim == 1

    @classmethod
    def of(cls, estimator: object, target: Target) -> "ResponseMethod":
        """Choose the method. An estimator that does not declare its type follows the target."""
        if introspection.is_ranker(estimator):
            return cls(target, "predict", classifies=False, ranks=True)
        declared = introspection.estimator_type(estimator)
        if declared in ("classifier", "regressor"):
            classifies = declared == "classifier"
        else:
            classifies = target.task != "regression"
        names = _RESPONSE_METHODS if classifies else ("predict",)
        # A wrapper may not know which of its class's methods it has until it is fitted.
        for owner in (estimator, type(estimator)):
            for name in names:
                if hasattr(owner, name):
                    return cls(target, name, classifies)
        raise KstackError(
            f"{type(estimator).__name__} cannot predict. End the member with an estimator "
            f"that has one of {some(_RESPONSE_METHODS)}."
        )

    def expected_kind(self) -> Kind:
        """The kind of its predictions, unless its output shows otherwise."""
        if self.target.task == "regression" and not self.ranks:
            return "value"
        if self.method == "decision_function" or not self.classifies:
            return "margin"
        return "probability" if self.method == "predict_proba" else "label"

    def constant(self, y: float) -> Output:
        """One row of predictions, for a fold whose target is ``y`` in every row."""
        kind = self.expected_kind()
        if self.target.task == "regression" or not self.has_classes:
            return Output(np.array([y], np.float64), kind)
        row = np.eye(len(self.target.labels))[[int(y)]]
        return self._class_output(2 * row - 1 if kind == "margin" else row, kind)

    def read(self, y_pred: ArrayLike, classes: Array, codes: Rows) -> Output:
        """Turn what the method returned into predictions.

        ``classes`` is the estimator's classes in its order, and ``codes`` their positions among
        the target's classes.
        """
        if self.target.y.ndim == 2:
            return self._read_targets(y_pred, classes)
        raw = np.asarray(y_pred)
        if raw.ndim == 0:
            raise KstackError(
                f"It predicts {y_pred!r}, and not an array with an entry for each row."
            )
        if raw.ndim == 2 and raw.shape[1] == 1:
            raw = raw[:, 0]
        if not self.classifies:
            if raw.ndim != 1:
                raise KstackError(f"It predicts shape {raw.shape}, not one number for each row.")
            return Output(_finite_floats(raw), self.expected_kind(), 0.0 if self.ranks else 0.5)
        if self.method == "predict" and self.target.task == "binary" and raw.dtype.kind == "f":
            # An untagged object that predicts floats gives a score on the scale of the labels.
            middle = float(np.mean(classes)) if classes.dtype.kind in "iu" else 0.5
            scores = _finite_floats(raw)
            descending = codes[classes.argmax()] < codes[classes.argmin()]
            return Output(2 * middle - scores if descending else scores, "margin", middle)
        by_class, kind = self._by_class(raw, classes, codes)
        if self.target.task == "regression":
            # A classifier of an ordinal target predicts its expected value.
            if kind == "margin":
                by_class = np.eye(by_class.shape[1])[by_class.argmax(axis=1)]
            return Output(by_class @ self.target.values, "value")
        return self._class_output(by_class, kind)

    def _read_targets(self, y_pred: ArrayLike, classes: Array) -> Output:
        """The output of one fit on all the targets."""
        if self.method == "predict_proba" and isinstance(y_pred, list):
            # An array for each target, with a column for each class that the fold has of it.
            if not isinstance(classes, list):
                classes = np.tile([0, 1], (len(y_pred), 1))
            columns = [np.asarray(one) @ known for one, known in zip(y_pred, classes, strict=True)]
            y_pred = np.column_stack(columns)
        values, kind = _finite_floats(np.asarray(y_pred)), self.expected_kind()
        if values.shape[1:] != (self.target.n_outputs,):
            raise KstackError(
                f"It predicts shape {values.shape}, not a column for each of the "
                f"{self.target.n_outputs} targets."
            )
        if kind == "probability" and not _are_probabilities(values):
            kind = "margin"
        return Output(values, kind, 0.0 if kind == "margin" and self.classifies else 0.5)

    def _by_class(self, raw: Array, classes: Array, codes: Rows) -> tuple[Array, Kind]:
        """A column for each of the target's classes, and the kind of those columns."""
        kind: Kind
        if self.method == "predict":
            positions = pd.Index(classes).get_indexer(pd.Index(raw))
            if (positions < 0).any():
                raise KstackError(
                    f"It predicts {some(raw[positions < 0], 3)}, which are not among the labels."
                )
            raw, kind = np.eye(len(classes))[positions], "label"
        else:
            raw = _finite_floats(raw)
            # With a custom objective, a booster's predict_proba returns raw scores.
            bounded = self.method == "predict_proba" and _are_probabilities(raw)
            kind = "probability" if bounded else "margin"
            if raw.ndim == 1 and len(classes) > 1:
                raw = np.column_stack([1 - raw if bounded else -raw, raw])
        raw = raw.reshape(len(raw), -1)
        if raw.shape[1] != len(classes):
            raise KstackError(
                f"Its {self.method} gives {raw.shape[1]} columns for {len(classes)} classes. "
                "It must give one for each class."
            )
        # A class that the fold lacks has no probability, and a margin below all the others.
        by_class = np.zeros((len(raw), len(self.target.labels)), raw.dtype)
        if kind == "margin":
            by_class += raw.min(axis=1, keepdims=True) - 1
        by_class[:, codes] = raw
        return by_class, kind

    def _class_output(self, by_class: Array, kind: Kind) -> Output:
        values = by_class[:, 1] if self.target.task == "binary" else by_class
        return Output(values, kind, threshold=0.0 if kind == "margin" else 0.5)


@dataclass(frozen=True)
class FittedEstimator:
    """A kept model, which predicts as it did after ``rounds``, or else at its end."""

    wrapper: EstimatorWrapper
    rounds: int | None

    def __call__(self, batch: Batch) -> Array:
        with introspection.holding_global_threads(self.wrapper.estimator):
            return self.wrapper.predict(batch, self.rounds).values


@dataclass(frozen=True)
class ConstantModel:
    """A kept model for a fold whose target has a single value."""

    row: Array

    def __call__(self, batch: Batch) -> Array:
        return np.repeat(self.row, batch.X.shape[0], axis=0)


def without_step_prefixes(fit_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """Fit parameters, with each ``step__name`` shortened to ``name``."""
    return {name.rpartition("__")[2]: value for name, value in (fit_params or {}).items()}


def is_per_row(value: object, n_rows: int) -> bool:
    """Whether a fit parameter holds one entry for each training row."""
    return isinstance(value, list | np.ndarray | pd.Series | pd.DataFrame) and len(value) == n_rows


class _LastStepStub(BaseEstimator):  # type: ignore[misc]
    """Takes the place of a pipeline's last step, and hands back whatever reaches it.

    That way the pipeline itself runs its other steps, resamplers included, and the last step
    can be fitted separately, with eval sets that went through those steps.
    """

    def fit(self, X: Table, y: ArrayLike) -> Self:
        self.reached_ = X, np.asarray(y)
        return self

    def predict(self, X: Table) -> Table:
        return X

    def pop_data(self) -> tuple[Table, Array]:
        """Return what ``fit`` was given and forget it, since the pipeline may be kept."""
        data = self.reached_
        self.reached_ = None, np.arange(0)
        return data


def _with_last_step(pipeline: Pipeline, step: BaseEstimator) -> tuple[Pipeline, str]:
    """A shallow copy that ends in ``step``, and the prefix of that step's fit parameters."""
    name, last = pipeline.steps[-1]
    prefix = ""
    if is_pipeline(last):
        step, prefix = _with_last_step(last, step)
    copied = copy.copy(pipeline)
    copied.steps = [*pipeline.steps[:-1], (name, step)]
    return copied, f"{name}__{prefix}"


def _are_probabilities(values: Array) -> bool:
    return bool(((values > -1e-6) & (values < 1 + 1e-6)).all())


def _finite_floats(raw: Array) -> Array:
    values = raw if raw.dtype == np.float32 else raw.astype(np.float64)
    if not np.isfinite(values).all():
        raise KstackError(
            f"{np.mean(~np.isfinite(values)):.0%} of its predictions are NaN or infinite. "
            "Check its features and parameters."
        )
    return values
