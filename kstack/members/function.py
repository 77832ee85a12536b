"""The user's own training code as a member: a function or a generator of a `Fold`."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kstack._pickling import UNCOPYABLE, Snapshot
from kstack._typing import Array, Batch, Kind, Rows, Subset, Table
from kstack.data.ids import text_of
from kstack.data.tables import take, take_optional
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.base import FoldContext
from kstack.members.early_stopping import Stopper, hold_out
from kstack.members.estimator import Output, ResponseMethod, Wrapper
from kstack.members.introspection import clone, estimator_type
from kstack.members.preprocessing import Preparation, learn_encoding
from kstack.members.stopped_fits import StopsEarly
from kstack.messages import some
from kstack.scoring.kinds import TAKES
from kstack.scoring.metrics import Scoring, find_metric

#: The patience of a generator that has no ``early_stopping=``, and so runs to its end.
ALL_EPOCHS = sys.maxsize
#: The estimator's method whose output is read as a function's of each kind.
_METHODS: dict[Kind, str] = {
    "probability": "predict_proba",
    "margin": "decision_function",
    "rank": "decision_function",
    "label": "predict",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fold:
    """What a member's function is given for one fit. It holds no label of a validation row.

    Attributes
    ----------
    X : DataFrame, array or sparse matrix
        The training rows, as they are in the table unless the member has ``encode=``. Any extra and
        pseudo-labelled rows come last. Like all the rest, it is this fit's own copy.
    y : ndarray
        Values, or classes as 0 to K - 1 in the order of ``classes``. Under ``multi_output=True`` it
        has a column for each target, with NaN where a label is missing.
    classes : ndarray or None
    targets : list of str
        The name of the target that ``y`` holds, or of each of its columns.
    sample_weight : ndarray or None
    groups : ndarray or None
        A number for each row's group.
    meta : DataFrame or None
        The training rows' ``meta`` columns.
    X_valid, X_test : table or None
        The features of the rows that will be predicted.
    index : int or None
        The number of the split, or None for a refit on all rows. The further splits that nesting
        and pseudo-labels need are numbered after those.
    seed : int
        The stack's seed, counted up by ``seeds=``.
    n_threads : int
        How many cores this fit may use.
    """

    X: Table
    y: Array
    classes: Array | None = None
    targets: Sequence[str] = ()
    sample_weight: Array | None = None
    groups: Rows | None = None
    meta: pd.DataFrame | None = None
    X_valid: Table | None = None
    X_test: Table | None = None
    index: int | None = 0
    seed: int = 0
    n_threads: int = 1
    #: How many of the first rows are the stack's own, and whether and how those run in time.
    _n_own_rows: int | None = None
    _forward: bool = False
    _times: Rows | None = None

    def __repr__(self) -> str:
        return f"<Fold {self.index}: {len(self.y):,} training rows, {self.X.shape[1]:,} features>"

    def split(self, test_size: float = 0.1) -> tuple["Fold", "Fold"]:
        """Two folds, one to learn from and one to stop on, with a share of the training rows.

        Groups stay whole, and under forward splits the share is the latest rows. No extra or
        pseudo-labelled row is set aside.
        """
        if not 0 < test_size < 1:
            raise KstackError(f"test_size={test_size!r} must be a share between 0 and 1.")
        own = np.arange(len(self.y))[: self._n_own_rows]
        split = hold_out(own, test_size, self.groups, forward=self._forward, times=self._times)
        if not len(split.train):
            raise KstackError("The training rows are a single group, so none can be set aside.")
        aside, added = split.eval_sets[0], np.arange(len(own), len(self.y))
        return self._take(split.train, added), self._take(aside, added[:0])

    def _take(self, own: Rows, added: Rows) -> "Fold":
        rows = np.concatenate([own, added])
        return replace(
            self,
            X=take(self.X, rows),
            y=self.y[rows],
            sample_weight=take_optional(self.sample_weight, rows),
            groups=take_optional(self.groups, rows),
            meta=take_optional(self.meta, rows),
            _n_own_rows=len(own),
            _times=take_optional(self._times, own),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedFunction(StopsEarly):
    """A `Model` on one target, whose estimator is a function. A generator has a patience."""

    #: The ``meta`` of the training rows, and what a predictor is shown of it and of the test rows'.
    meta: pd.DataFrame | None
    predictor_meta: pd.DataFrame | None
    meta_test: pd.DataFrame | None
    #: What the metric that stops a generator reads of each row.
    metric_data: Table | None
    #: The name of each column of its target, and what each counts for in that metric.
    target_names: Sequence[str]
    target_weights: Array | None

    sees_index = True
    may_train_globals = True

    @cached_property
    def response(self) -> ResponseMethod:
        return _response_for(self.spec.kind, self.target)

    def expected_kind(self) -> Kind:
        return self._result_kind(self.spec.kind or self.response.expected_kind())

    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        return ["functions"]

    def seeds(self, seed: int, repeat: int) -> Sequence[int]:
        return [seed + repeat]

    def cost(self, n_rows: int) -> float:
        return 0.1 + 2e-7 * n_rows * float(self.X.shape[1])  # As for a booster's hundred rounds.

    def table_bytes(self) -> int:
        return 0

    @cached_property
    def gains_from_threads(self) -> bool:
        return True

    @cached_property
    def suits_threads(self) -> bool:
        return False

    def _new_model(
        self, fold: FoldContext, eval_sets: Sequence[Rows] = (), stopper: Stopper | None = None
    ) -> "_FunctionWrapper":
        own = self._learned(fold.train)
        no_training_rows = Fold(
            X=None,
            y=np.empty(0),
            classes=None if self.target.task == "regression" else self.target.labels.copy(),
            targets=list(self.target_names),
            X_valid=self.take(fold.valid),
            X_test=None if self.X_test is None else self.X_test.copy(),
            index=fold.index,
            seed=fold.seed + fold.repeat,
            n_threads=fold.n_threads,
            _n_own_rows=len(own),
            _forward=self.forward,
            _times=take_optional(self.times, own),
        )
        return _FunctionWrapper(
            self,
            no_training_rows,
            eval_sets=[(rows, self._batch(rows)) for rows in eval_sets],
            stopper=stopper,
            n_epochs=self._fixed_rounds(fold),
        )

    def loss(self, output: Output, rows: Rows) -> float:
        """What a generator is stopped on: the signed metric, as a mean over any targets."""
        metric = _stopping_metric(self.spec.metric, output.kind, self.target)
        values = np.expm1(output.values) if self.log else output.values
        pairs = [(self.target.y[rows], values)]
        if self.target.y.ndim == 2:
            pairs = list(zip(self.target.y[rows].T, values.T, strict=True))
        scores = np.full(len(pairs), np.nan)
        for number, (y, y_pred) in enumerate(pairs):
            if not (known := ~np.isnan(y)).any():
                continue
            y = y[known] if self.target.task == "regression" else y[known].astype(np.intp)
            on_rows = metric.on(take_optional(self.metric_data, rows[known]))
            weights = take_optional(self.weights, rows[known])
            scores[number] = on_rows.measure(self.target, y, y_pred[known], weights)
        shares = np.ones(len(pairs)) if self.target_weights is None else self.target_weights
        defined = ~np.isnan(scores)
        return -metric.sign * float(shares[defined] @ scores[defined] / shares[defined].sum())

    @property
    def _max_rounds(self) -> int:
        return ALL_EPOCHS

    def _subset(self, rows: Rows) -> Subset:
        return super()._subset(rows)._replace(meta=take_optional(self.meta, rows))

    @property
    def _train_batch(self) -> Batch:
        return Batch(self.X, self.offset, self.predictor_meta)

    @property
    def _test_batch(self) -> Batch:
        return Batch(self.X_test, self.offset_test, self.meta_test)

    def _optional_key_data(self) -> dict[str, Sequence[object]]:
        # The metric's data is the groups or part of the meta, which are in the key already.
        meta = [self.meta, self.predictor_meta, self.meta_test]
        shown = [self.forward, self.target_names, self.target_weights]
        return super()._optional_key_data() | {"meta": meta, "function": shown}


@dataclass(frozen=True)
class FittedFunction:
    """The predictor that a function returned, with what is needed to call it and read it."""

    predictor: Any
    target: Target
    kind: Kind | None
    encoding: Preparation | None
    #: The classes that the training rows had, as positions among the target's.
    codes: Array
    #: The names of the targets, and of the ``meta`` columns that the training rows had.
    target_names: Sequence[str]
    meta_names: Sequence[Hashable]

    def __call__(self, batch: Batch) -> Array:
        return self.predict(batch).values

    def predict(self, batch: Batch) -> Output:
        X = batch.X.copy() if self.encoding is None else self.encoding(batch.X.copy())
        declared = estimator_type(self.predictor)
        if declared == "classifier" or (not declared and hasattr(self.predictor, "predict_proba")):
            output = self._predict_with_classifier(X)
        else:
            output = self._read(self._call(X, batch.meta))
        output = output.for_rows(batch.X.shape[0])
        if batch.offset is None:
            return output
        return output._replace(values=output.values + batch.offset)

    def _call(self, X: Table, meta: pd.DataFrame | None) -> Any:
        function = getattr(self.predictor, "predict", self.predictor)
        if not callable(function):
            raise KstackError(
                f"The function gave {type(function).__name__}, and must return or yield a fitted "
                "estimator or a function of the rows to predict, as in: return model.predict."
            )
        if _takes_meta(function):
            return self._call_with_meta(function, X, meta)
        try:
            return function(X)
        except TypeError as error:
            if not inspect.isroutine(self.predictor):
                error.add_note(
                    f"If a {type(self.predictor).__name__} takes no such table, return a function "
                    "that converts it, as in: lambda X: booster.predict(xgb.DMatrix(X))."
                )
            raise

    def _call_with_meta(
        self, function: Callable[..., Any], X: Table, meta: pd.DataFrame | None
    ) -> Any:
        if meta is None:
            raise KstackError("Its predictor takes (X, meta). Pass meta=[...] to the stack.")
        try:
            return function(X, meta.copy())
        except (KeyError, AttributeError) as error:
            for name in self.meta_names:
                if name not in meta and repr(name) in str(error):
                    raise KstackError(
                        f"Its predictor reads the meta column {name!r}, which the test rows or the "
                        "new rows lack, and which is therefore not shown. Add it to them."
                    ) from error
            raise

    def _in_order(self, y_pred: Any) -> Any:
        """A Series or a frame with its rows in their order, and any named columns in theirs."""
        if not isinstance(y_pred, pd.Series | pd.DataFrame):
            return y_pred
        rows = y_pred.index.get_level_values(-1)  # groupby().apply() puts its keys first.
        if rows.dtype.kind == "i" and np.array_equal(np.sort(rows), np.arange(len(rows))):
            y_pred = y_pred.iloc[rows.argsort()]
        if isinstance(y_pred, pd.DataFrame) and not isinstance(y_pred.columns, pd.RangeIndex):
            by_class = self.target.task != "regression" and self.target.y.ndim == 1
            wanted = list(map(text_of, self.target.labels if by_class else self.target_names))
            given = list(map(text_of, y_pred.columns))
            if sorted(given) == sorted(wanted):
                y_pred = y_pred.iloc[:, [given.index(name) for name in wanted]]
        return y_pred.to_numpy(copy=True)

    def _predict_with_classifier(self, X: Table) -> Output:
        response = ResponseMethod.of(self.predictor, self.target)
        if not response.classifies:
            return self._read(self._call(X, None))
        y_pred = getattr(self.predictor, response.method)(X)
        if not response.has_classes:
            return response.read(
                y_pred, getattr(self.predictor, "classes_", self.codes), self.codes
            )
        classes = np.asarray(getattr(self.predictor, "classes_", self.codes))
        known = self.target.values if self.target.task == "regression" else self._all_codes
        if classes.dtype.kind not in "biuf" or not np.isin(classes, known).all():
            raise KstackError(
                f"Its classifier has the classes {some(classes)}. Fit it on fold.y, or return a "
                "function that gives a column for each of fold.classes."
            )
        return response.read(y_pred, classes, self.target.codes(classes).astype(np.intp))

    def _read(self, y_pred: Any) -> Output:
        """The output of a function, which is of the member's kind."""
        kind, y_pred = self.kind, self._in_order(y_pred)
        is_regressor = estimator_type(self.predictor) == "regressor"
        if kind is None and self.target.task == "binary" and is_regressor:
            return ResponseMethod(self.target, "predict", False).read(
                y_pred, self.codes, self.codes
            )
        response, codes = _response_for(kind, self.target), self.codes
        if response.has_classes and np.shape(y_pred)[1:] != (max(len(codes), 2),):
            codes = self._all_codes  # It has a column for the classes that the fold lacks too.
        if kind == "label" and response.has_classes:
            y_pred, codes = _whole_numbers(y_pred), self._all_codes
        output = response.read(y_pred, codes, codes)
        if response.expected_kind() == "probability" and output.kind != "probability":
            raise KstackError(
                "Its predictions leave the range 0 to 1, so they are not probabilities. Convert "
                "them, or say what they are: Model(function, kind='margin')."
            )
        return output._replace(kind="rank", threshold=0.5) if kind == "rank" else output

    @property
    def _all_codes(self) -> Array:
        return np.arange(len(self.target.labels))


@dataclass(eq=False)
class _FunctionWrapper(Wrapper):
    """Calls a member's function once. A generator is followed epoch by epoch."""

    member: PreparedFunction
    #: All but its training rows.
    fold: Fold
    eval_sets: Sequence[tuple[Rows, Batch]]
    stopper: Stopper | None
    #: How many epochs to train for, where no stopper decides.
    n_epochs: int | None
    #: For the epochs that may be asked for, the predictor and its output on the first eval set.
    _snapshots: dict[int, tuple[Snapshot, Array]] = field(default_factory=dict, init=False)

    def fit(self, train: Subset, fit_params: dict[str, Any]) -> None:
        member, spec = self.member, self.member.spec
        # Boosters take missing values beside categories, and most other code takes neither.
        allow_nan = spec.encode == "category"
        encoding = learn_encoding(train.X, spec.encode or "none", allow_nan=allow_nan)
        codes = np.unique(train.y) if member.response.has_classes else np.arange(0)
        fold = self._fold_for(train, encoding)
        made = clone(spec.estimator)(fold, **fit_params)
        self._last = FittedFunction(
            predictor=made,
            target=member.target.without_rows(),
            kind=spec.kind,
            encoding=encoding,
            codes=codes,
            target_names=member.target_names,
            meta_names=[] if member.meta is None else list(member.meta.columns),
        )
        if inspect.isgenerator(made) and spec.patience:
            with closing(made):
                self._follow(made, fold)
        elif inspect.isgenerator(made):
            raise KstackError(
                "It returns a generator. Give it Model(..., early_stopping=), or pass the "
                "generator function itself, with any arguments in functools.partial."
            )
        elif spec.patience:
            raise KstackError("It has early_stopping=, so it must yield a predictor each epoch.")

    def predict(self, batch: Batch, rounds: int | None) -> Output:
        return self.kept(rounds).predict(batch)

    def kept(self, rounds: int | None) -> FittedFunction:
        if rounds is None:
            return self._last
        snapshot, _ = self._snapshots[rounds]
        return replace(self._last, predictor=snapshot.restore())

    def _fold_for(self, train: Subset, encoding: Preparation | None) -> Fold:
        tables = {"X": train.X, "X_valid": self.fold.X_valid, "X_test": self.fold.X_test}
        if encoding is not None:
            tables = {name: None if X is None else encoding(X) for name, X in tables.items()}
        y = train.y if train.offset is None else train.y - train.offset
        return replace(
            self.fold,
            y=y,
            sample_weight=train.weights,
            groups=train.groups,
            meta=train.meta,
            **tables,
        )

    def _follow(self, epochs: Iterable[object], fold: Fold) -> None:
        """Take a generator's epochs until it is stopped, and copy the best ones so far."""
        epoch, stopper = 0, self.stopper
        outputs: list[Output] = []
        for epoch, predictor in enumerate(epochs, 1):
            self._last = replace(self._last, predictor=predictor)
            if stopper is None:
                if epoch == self.n_epochs:
                    break
                continue
            outputs = [self._last.predict(batch) for _, batch in self.eval_sets]
            pairs = zip(outputs, self.eval_sets, strict=True)
            done = stopper.done([self.member.loss(output, rows) for output, (rows, _) in pairs])
            wanted = {*stopper.best, stopper.best_overall()}
            self._snapshots = {k: one for k, one in self._snapshots.items() if k in wanted}
            if epoch in wanted:
                self._snapshots[epoch] = _snapshot_of(predictor, fold), outputs[0].values.copy()
            if done:
                break
        if not epoch:
            raise KstackError("It yielded no predictor. Yield one after each epoch.")
        if stopper is not None:
            self._check_snapshot(stopper.best_overall(), outputs[0].values)

    def _check_snapshot(self, epoch: int, at_end: Array) -> None:
        """Refuse a predictor whose copy has gone on training with the original."""
        _, at_best = self._snapshots[epoch]
        if np.array_equal(at_best, at_end):
            return
        if np.array_equal(self.predict(self.eval_sets[0][1], epoch).values, at_end):
            raise KstackError(
                "Its best epoch cannot be restored, since its predictor reads a model that is an "
                "attribute of a class or a module. Create the model inside the generator, and "
                "yield a lambda that uses it."
            )


def _snapshot_of(predictor: object, fold: Fold) -> Snapshot:
    """A copy of a predictor, whose model is about to go on training. It shares the fold."""
    try:
        return Snapshot(predictor, shared=[fold, fold.X, fold.X_valid, fold.X_test])
    except UNCOPYABLE as error:
        raise KstackError(
            f"The predictor that it yields cannot be copied to keep its best epoch ({error}). "
            "Let it refer only to the model, and not to a loader, a file or a lock."
        ) from error


def _response_for(kind: Kind | None, target: Target) -> ResponseMethod:
    """How to read a function's output of some kind, by default probabilities or values."""
    if target.task == "regression":
        return ResponseMethod(target, "predict", classifies=False, ranks=kind in ("margin", "rank"))
    return ResponseMethod(target, _METHODS[kind or "probability"], classifies=True)


def _stopping_metric(metric: Scoring | None, kind: Kind, target: Target) -> Scoring:
    """The stack's metric, unless it needs a decision or cannot score this kind."""
    if metric is not None and metric.needs != "label" and kind in TAKES[metric.needs]:
        return metric
    if target.task == "regression":
        return find_metric("rmse" if kind == "value" else "spearman")
    return find_metric("logloss" if kind == "probability" else "auc")


def _takes_meta(function: Callable[..., object]) -> bool:
    """Whether a predictor takes meta. A second argument such as ``net=net`` is not for that."""
    try:
        arguments = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return False
    positional = [one for one in arguments if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return len(positional) > 1 and (
        positional[1].default is positional[1].empty or positional[1].name == "meta"
    )


def _whole_numbers(labels: Any) -> Array:
    """Class codes as integers, which is how `ResponseMethod` tells labels from scores."""
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf" or (labels % 1).any():
        raise KstackError("Under kind='label' it must predict classes as 0 to K - 1, like fold.y.")
    return np.asarray(labels, np.intp)
