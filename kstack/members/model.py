"""`Model`: an estimator with the options that say how the stack fits it, and their checks."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor

from kstack._typing import Array, Table
from kstack.data.dataset import Dataset
from kstack.data.tables import (
    align,
    as_table,
    column_for,
    column_named,
    names_in,
    parsing_like,
    select,
    without,
)
from kstack.exceptions import KstackError
from kstack.members.base import Inputs, LevelData, Member
from kstack.members.boosters.fitting import PreparedBooster
from kstack.members.estimator import (
    EstimatorSpec,
    PreparedEstimator,
    ResponseMethod,
    is_per_row,
    without_step_prefixes,
)
from kstack.members.extra_rows import (
    Matches,
    match_by_group,
    match_by_time,
    match_copies,
    usable_with,
)
from kstack.members.introspection import (
    booster_for,
    clone,
    is_pipeline,
    iter_estimators,
    last_step,
    package_of,
    takes_raw_table,
)
from kstack.members.preprocessing import refuse_collections
from kstack.messages import count, some
from kstack.scoring.metrics import takes_weights

#: Fit parameters that are refused: eval sets, and offsets that predictions would lack.
_EVAL_SETS = ("eval_set", "eval_X", "X_val", "early_stopping_rounds")
_OFFSETS = ("init_score", "base_margin", "baseline")


@dataclass(frozen=True, eq=False)
class Model(Member):
    """An estimator with options. A bare estimator in a level means ``Model(estimator)``.

    Parameters
    ----------
    estimator : object with ``fit`` and one of ``predict_proba``, ``decision_function``, ``predict``
        It is copied for each fit and never changed.
    features : list, optional
        The columns that it sees: names, or positions in a matrix. Above level 1, a member's
        name stands for all of that member's columns.
    data : (X, X_test), optional
        Its own tables, in place of the stack's. Rows join by id where the tables have the id
        column, and otherwise by position.
    extra_rows : (X, y), optional
        Rows that join each training part with weight 1, and are never scored. A fold leaves
        out those that repeat its validation rows, or that belong to their groups.
    seeds : int, default=1
        How many seeds to average, counting up from the estimator's own or else the stack's.
    early_stopping : int, optional
        Patience in rounds, for XGBoost, LightGBM or CatBoost, bare or at the end of a pipeline.
        By default it is the booster's own ``early_stopping_rounds``, if it has one.
    refit : bool, optional
        Whether test rows are predicted by a fit on all rows, instead of by the mean of the fold
        models. By default, only when the splits run forward in time.
    log_target : bool, optional
        Whether it learns ``log1p`` of the target. By default, only under ``rmsle``, and not if
        it is a ``TransformedTargetRegressor``. Predictions are in the original units either way.
    fit_params : dict, optional
        Passed to ``fit``. A value with one entry for each training row is cut to the fold.
        In a pipeline, a name without ``step__`` goes to the last step.
    """

    estimator: BaseEstimator
    _: KW_ONLY
    features: Sequence[Hashable] | None = None
    data: tuple[Table, Table | None] | None = field(default=None, repr=False)
    extra_rows: tuple[Table, ArrayLike] | None = field(default=None, repr=False)
    seeds: int = 1
    early_stopping: int | None = None
    refit: bool | None = None
    log_target: bool | None = None
    fit_params: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.estimator, type):
            name = self.estimator.__name__
            raise KstackError(f"{name} is a class. Pass an instance: {name}().")
        if not hasattr(self.estimator, "fit"):
            raise KstackError(
                f"A member needs fit and predict methods, and {type(self.estimator).__name__} "
                "has no fit. Pass an estimator, a Model or a combiner."
            )
        for part in iter_estimators(self.estimator):
            if (package_of(part), type(part).__name__) == ("catboost", "CatBoost"):
                raise KstackError(
                    "catboost.CatBoost(params) is neither a classifier nor a regressor. Use "
                    "CatBoostClassifier(**params) or CatBoostRegressor(**params)."
                )
        for option in ("refit", "log_target"):
            if (value := getattr(self, option)) not in (None, True, False):
                raise KstackError(f"{option}={value!r} must be True, False or None.")
        if not _is_count(self.seeds):
            raise KstackError(f"seeds={self.seeds!r} must be how many seeds to average, such as 3.")
        if self.early_stopping is not None and not _is_count(self.early_stopping):
            raise KstackError(
                f"early_stopping={self.early_stopping!r} must be a patience in rounds, such as 100."
            )
        for option, form in (("data", "(X, X_test)"), ("extra_rows", "(X, y)")):
            pair = getattr(self, option)
            if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise KstackError(f"{option}= takes a pair: {form}.")
        if self.features is not None:
            if not isinstance(self.features, Iterable):
                raise KstackError(
                    f"features= takes a list of columns, not {type(self.features).__name__!r}. "
                    "To pick or make columns with a function, start a pipeline with "
                    "FunctionTransformer(function)."
                )
            # A copy, since a notebook goes on to edit the list that it passed.
            features = [self.features] if isinstance(self.features, str) else list(self.features)
            if not features or len(set(features)) < len(features):
                raise KstackError("features= must name at least one column, and each only once.")
            object.__setattr__(self, "features", features)

    def prepare(self, level: LevelData) -> list[PreparedEstimator]:
        """Check the model against a level's data. `Stack` calls this."""
        dataset, folds = level.dataset, level.folds
        spec = EstimatorSpec(clone(self.estimator), dict(self.fit_params or {}), patience_of(self))
        _check_task(spec.estimator, dataset)
        _check_fit_params(self, dataset)
        data, data_test = (None, None) if self.data is None else dataset.member_tables(*self.data)
        log = _learns_log(self, dataset)
        refit = folds.forward if self.refit is None else self.refit

        prepared_class: Callable[..., PreparedEstimator] = PreparedEstimator
        if booster := booster_for(last_step(spec.estimator)):
            prepared_class = partial(PreparedBooster, booster=booster)

        prepared = []
        for number, target in enumerate(dataset.targets):
            X = self.table(level.train, number, data)
            X_test = None if level.test is None else self.table(level.test, number, data_test)
            _check_columns(self, X, level)
            extra, matches = _extra_rows(self, level, like=X, data=data, number=number, log=log)
            # Matches are part of the cache key, so they are left out where they change no fit.
            if not spec.patience and not _leaves_out_rows(matches, level):
                matches = ()
            prepared.append(
                prepared_class(
                    spec=spec,
                    X=X,
                    X_test=X_test,
                    target=target,
                    weights=dataset.weights,
                    log=log,
                    n_seeds=self.seeds,
                    refit=refit and level.predicts,
                    extra=extra,
                    extra_matches=matches,
                    groups=dataset.groups if spec.patience else None,
                    forward=folds.forward,
                    times=folds.times,
                )
            )
        return prepared

    def table(self, inputs: Inputs, target: int, data: Table | None = None) -> Table:
        """The table that the model sees for one target. ``data`` is one of ``data=``."""
        # Under a log metric, the predictions below are on the log1p scale too.
        log = inputs.dataset.metric.log and self.log_target is not False
        return inputs.table(target, log=log, features=self.features, X=data)

    def why_cannot_predict(self) -> str | None:
        return "it has its own data=" if self.data else None


def patience_of(model: Model) -> int | None:
    """The patience in rounds, if the member is stopped early."""
    last = last_step(model.estimator)
    booster = booster_for(last)
    if booster is None:
        if model.early_stopping:
            raise KstackError(
                "early_stopping= is for XGBoost, LightGBM and CatBoost, bare or as a pipeline's "
                f"last step, and this is {type(last).__name__}. Use its own options instead."
            )
        return None
    fit_params = without_step_prefixes(model.fit_params)
    patience = model.early_stopping or booster.patience(last, fit_params)
    if patience and (reason := booster.why_cannot_stop(last)):
        raise KstackError(f"It cannot be stopped early. {reason}")
    return patience


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _check_task(estimator: BaseEstimator, dataset: Dataset) -> None:
    last, target = last_step(estimator), dataset.targets[0]
    classifies = ResponseMethod.of(last, target).classifies
    if classifies and target.classes is None:
        raise KstackError(
            f"{type(last).__name__} is a classifier, and {target.name!r} is read as regression. "
            "Use a regressor, or give the stack task='multiclass' or a classification metric."
        )
    if not classifies and target.task == "multiclass":
        raise KstackError(
            f"{type(last).__name__} is a regressor, and {target.name!r} is read as "
            f"{len(target.labels)} classes. Use a classifier, or give the stack task='regression'."
        )


def _sets_last_steps_weights(model: Model) -> bool:
    """Whether ``fit_params`` has weights for the estimator that predicts, and not another step."""
    prefix, estimator = "", model.estimator
    while is_pipeline(estimator):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    names = [name for name in model.fit_params or {} if name.endswith("sample_weight")]
    return any(name == "sample_weight" or name.startswith(prefix) for name in names)


def _check_fit_params(model: Model, dataset: Dataset) -> None:
    given = without_step_prefixes(model.fit_params)
    last = last_step(model.estimator)
    if eval_sets := [name for name in _EVAL_SETS if name in given]:
        raise KstackError(
            f"fit_params has {some(eval_sets)}. Stopping on rows that are also scored flatters the "
            "score, so kstack picks them itself: use Model(..., early_stopping=100)."
        )
    if offsets := [name for name in _OFFSETS if name in given]:
        raise KstackError(
            f"fit_params has {some(offsets)}, which would be missing from its predictions. Give it "
            "that as a feature, or fit it in your own loop and use add_predictions()."
        )
    # A wrapper passes its weights on as sample_weight=, which a pipeline inside it refuses.
    needs_weights = dataset.weights is not None and not _sets_last_steps_weights(model)
    if needs_weights and (takes_raw_table(last) or not takes_weights(last.fit)):
        raise KstackError(
            f"The stack has sample weights, and {type(last).__name__}.fit does not take them. To "
            "fit it unweighted, use Model(..., fit_params={'sample_weight': None})."
        )
    per_row = [
        name
        for name, value in (model.fit_params or {}).items()
        if is_per_row(value, dataset.n_rows)
    ]
    if model.extra_rows is not None and set(per_row) - {"sample_weight"}:
        raise KstackError(f"fit_params has {some(per_row)} for each row, but not for extra_rows.")


def _check_columns(model: Model, X: Table, level: LevelData) -> None:
    if X.shape[1] == 0:
        raise KstackError("It has no features: the table holds only the target and the id.")
    sees_stacks_features = model.data is None and (level.passthrough or not level.below)
    for name, reason in level.dataset.shift.unusable.items():
        if sees_stacks_features and (model.features is None or name in model.features):
            raise KstackError(
                f"Column {name!r} {reason}, so the score would not hold for the test rows. "
                "Put the column right, drop it from both tables, or leave it out with "
                "Model(..., features=[...])."
            )
    if takes_raw_table(model.estimator) or not isinstance(X, pd.DataFrame):
        return
    raw_columns: Collection[Hashable] = ()
    if booster := booster_for(model.estimator):
        fit_params = without_step_prefixes(model.fit_params)
        raw_columns = booster.input_tags(model.estimator, list(X.columns), fit_params).raw_columns
    refuse_collections(X, raw_columns)


def _learns_log(model: Model, dataset: Dataset) -> bool:
    if model.log_target is None:
        parts = iter_estimators(model.estimator)
        transforms = any(isinstance(part, TransformedTargetRegressor) for part in parts)
        return dataset.metric.log and not transforms
    if model.log_target and (
        dataset.task != "regression" or min(target.y.min() for target in dataset.targets) <= -1
    ):
        raise KstackError("log_target=True needs a regression target that stays above -1.")
    return model.log_target


def _extra_rows(
    model: Model,
    level: LevelData,
    *,
    like: Table,
    data: Table | None,
    number: int,
    log: bool,
) -> tuple[tuple[Table, Array] | None, Sequence[Matches]]:
    """The extra rows in the form of the member's table ``like``, and the rows that they match.

    ``data`` is the training table of ``data=``, and ``number`` is that of the target.
    """
    if model.extra_rows is None:
        return None, ()
    if level.below:
        raise KstackError("extra_rows= is for level 1: the level below has not predicted them.")
    source, y = model.extra_rows
    dataset, where = level.dataset, "extra_rows"
    whole = level.train.table(number, X=data)
    # A member's own tables need not have the stack's types under the same names.
    types = dataset.types if data is None else replace(dataset.types, columns={})
    table = as_table(source, where, parsing_like(whole, types, names_in(dataset.ids.name)))
    X = unselected = without(table, dataset.reserved, dataset.X)
    if dataset.id_parts and data is None and dataset.uses_id_parts(model.features):
        ids = pd.Index(column_for(table, dataset.ids.name, "id", where))
        X = pd.concat([X, dataset.id_parts.table(ids)], axis=1)
    if model.features is not None and not isinstance(X, pd.DataFrame):
        X = select(X, model.features)
    y = _extra_target(y, dataset, number, n_rows=X.shape[0])
    if log and y.min() <= -1:
        raise KstackError("The y of extra_rows goes below -1, so it has no logarithm.")
    X = align(X, like, types, where)
    copies = match_copies(whole, unselected, like, X, types)
    return (X, y), copies + _match_groups_and_times(table, level)


def _extra_target(y: Table, dataset: Dataset, number: int, n_rows: int) -> Array:
    """One target of the extra rows, encoded as the stack's is."""
    target = dataset.targets[number]
    if isinstance(y, pd.DataFrame):
        y = column_named(y, target.name)
        if y is None:
            raise KstackError(f"The y of extra_rows lacks the column {target.name!r}.")
    if np.shape(y)[1:] == (len(dataset.targets),):
        y = np.asarray(y)[:, number]
    if np.shape(y) != (n_rows,):
        raise KstackError(f"extra_rows has {count(n_rows, 'row')} and a y of shape {np.shape(y)}.")
    return target.encode(pd.Series(np.asarray(y)), "The y of extra_rows")


def _match_groups_and_times(table: Table, level: LevelData) -> list[Matches]:
    """Match the extra rows by the columns that split the folds, where they have those."""
    dataset, matches = level.dataset, []
    groups, names = dataset.groups, dataset.group_names
    if groups is not None and names is not None:
        column = _extra_column(table, names.name, dataset)
        if column is not None:
            matches += match_by_group(groups, names, column)
    if dataset.time is not None and level.folds.forward:
        column = _extra_column(table, dataset.time.name, dataset)
        if column is not None:
            like = dataset.time.to_frame()
            times = align(column.to_frame(dataset.time.name), like, dataset.types, "extra_rows")
            matches += match_by_time(dataset.time, times.iloc[:, 0])
    return matches


def _extra_column(table: Table, name: Hashable, dataset: Dataset) -> pd.Series | None:
    """A column of the extra rows, or a part of their ids."""
    if name is None:
        return None
    if dataset.id_parts and name in dataset.id_parts.names:
        ids = column_named(table, dataset.ids.name)
        return None if ids is None else dataset.id_parts.table(pd.Index(ids))[name]
    return column_named(table, name)


def _leaves_out_rows(matches: Sequence[Matches], level: LevelData) -> bool:
    """Whether any split leaves out some of the extra rows."""
    return any(
        not usable_with(train, [match], len(match[1])).all()
        for match in matches
        for train, _ in level.folds.splits
    )
