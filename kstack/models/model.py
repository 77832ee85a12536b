"""`Model`: an estimator with the options that say how the stack fits it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

from kstack.messages import KstackError
from kstack.models.anatomy import package_of, parts


@dataclass(frozen=True, eq=False)
class Model:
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
        Rows that join each training part with weight 1, and are never scored. A fold goes
        without those that repeat its validation rows, or that belong to their groups.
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

    estimator: Any
    _: KW_ONLY
    features: Sequence[Hashable] | None = None
    data: tuple[Any, Any] | None = field(default=None, repr=False)
    extra_rows: tuple[Any, Any] | None = field(default=None, repr=False)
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
        for part in parts(self.estimator):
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


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
