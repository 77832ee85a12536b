"""The built-in search spaces, and the choice of one for a member."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression

from kstack.combiners.base import Combiner
from kstack.exceptions import KstackError
from kstack.members.introspection import (
    booster_for,
    imported_classes,
    is_function,
    keywords,
    last_step,
    parameters,
)
from kstack.members.model import Model, patience_of
from kstack.members.parameters import get_param
from kstack.messages import some

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

#: From an Optuna trial to a member's parameters.
Space: TypeAlias = Callable[[Any], Mapping[str, Any]]
#: A range or a list of choices for each parameter.
Dimensions: TypeAlias = "Mapping[str, Range | list[Any]]"


@dataclass(frozen=True)
class Range:
    """A range of numbers, which are integers if ``low`` is an integer."""

    low: float
    high: float
    log: bool = False
    #: The library's default, for a parameter that its estimator leaves at None.
    default: float | None = None

    def suggest(self, trial: "BaseTrial", name: str) -> float:
        """Draw a value for a trial."""
        if isinstance(self.low, int):
            return trial.suggest_int(name, self.low, int(self.high), log=self.log)
        return trial.suggest_float(name, self.low, self.high, log=self.log)

    def widened_to(self, value: object) -> "Range":
        """The range widened to include the user's value, if that is of the same sort."""
        if not isinstance(value, Real) or not isfinite(value) or (self.log and float(value) <= 0):
            return self
        number_type: Callable[[Any], float] = type(self.low)
        number = number_type(value)
        if number != value:
            return self
        if number_type is float and isinstance(value, int) and self.high <= 1 < number:
            return self  # A count, where the range is of fractions.
        return replace(self, low=min(self.low, number), high=max(self.high, number))


@dataclass(frozen=True)
class BuiltIn:
    """A `Space` that draws each of its ``dimensions``, and also sets the ``fixed`` parameters."""

    dimensions: Dimensions
    fixed: Mapping[str, object] = field(default_factory=dict)

    def __call__(self, trial: "BaseTrial") -> dict[str, object]:
        params: dict[str, object] = {}
        for name, dimension in self.dimensions.items():
            if isinstance(dimension, Range):
                params[name] = dimension.suggest(trial, name)
            else:
                params[name] = trial.suggest_categorical(name, dimension)
        return params | dict(self.fixed)


def _both(prefix: str) -> tuple[str, str]:
    return f"{prefix}Classifier", f"{prefix}Regressor"


_TREES = {"max_features": Range(0.1, 1.0), "min_samples_leaf": Range(1, 50, log=True)}
_BOOSTED = {"learning_rate": Range(0.01, 0.3, log=True)}
_PENALTY = {"alpha": Range(1e-4, 1e3, log=True)}
_C = {"C": Range(1e-3, 1e3, log=True)}
_KERNEL = {"gamma": Range(1e-4, 10.0, log=True)}
_GBLINEAR = {
    "learning_rate": Range(0.01, 1.0, log=True, default=0.5),
    "reg_lambda": Range(1e-5, 10.0, log=True),
    "reg_alpha": Range(1e-6, 1.0, log=True),
}

#: By the public paths of the classes, so that no library is imported for its space.
_SPACES: dict[tuple[str, ...], Dimensions] = {
    (*_both("lightgbm.LGBM"), "lightgbm.LGBMRanker"): {
        **_BOOSTED,
        "num_leaves": Range(4, 128, log=True),
        "min_child_samples": Range(2, 200, log=True),
        "subsample": Range(0.5, 1.0),
        "colsample_bytree": Range(0.2, 1.0),
        "reg_lambda": Range(0.0, 20.0),
    },
    (*_both("xgboost.XGB"), "xgboost.XGBRanker"): {
        "learning_rate": Range(0.01, 0.3, log=True, default=0.3),
        "max_depth": Range(2, 10, default=6),
        "min_child_weight": Range(0.1, 50.0, log=True, default=1.0),
        "subsample": Range(0.5, 1.0, default=1.0),
        "colsample_bytree": Range(0.2, 1.0, default=1.0),
        "reg_lambda": Range(0.1, 50.0, log=True, default=1.0),
    },
    _both("xgboost.XGBRF"): {
        "max_depth": Range(2, 16, default=6),
        "min_child_weight": Range(0.1, 50.0, log=True, default=1.0),
        "subsample": Range(0.5, 1.0),
        "colsample_bynode": Range(0.2, 1.0),
    },
    ("catboost.CatBoost",): {
        **_BOOSTED,
        "depth": Range(3, 8, default=6),
        "l2_leaf_reg": Range(0.5, 50.0, log=True, default=3.0),
        "random_strength": Range(0.05, 10.0, log=True, default=1.0),
    },
    _both("sklearn.ensemble.HistGradientBoosting"): {
        **_BOOSTED,
        "max_leaf_nodes": Range(4, 128, log=True),
        "min_samples_leaf": Range(2, 200, log=True),
        "max_features": Range(0.2, 1.0),
        "l2_regularization": Range(0.0, 20.0),
    },
    _both("sklearn.ensemble.GradientBoosting"): {
        **_BOOSTED,
        **_TREES,
        "max_depth": Range(2, 8),
        "subsample": Range(0.5, 1.0),
    },
    _both("sklearn.ensemble.RandomForest"): _TREES,
    _both("sklearn.ensemble.ExtraTrees"): _TREES,
    _both("sklearn.tree.DecisionTree"): _TREES,
    ("sklearn.linear_model.Ridge", "sklearn.linear_model.RidgeClassifier"): _PENALTY,
    ("sklearn.linear_model.Lasso",): _PENALTY,
    ("sklearn.linear_model.ElasticNet",): {**_PENALTY, "l1_ratio": Range(0.05, 1.0)},
    _both("sklearn.linear_model.SGD"): {"alpha": Range(1e-7, 1.0, log=True)},
    ("sklearn.linear_model.LogisticRegression",): _C,
    ("sklearn.svm.LinearSVC", "sklearn.svm.LinearSVR"): _C,
    ("sklearn.svm.SVC", "sklearn.svm.SVR"): {**_C, **_KERNEL},
    ("sklearn.kernel_ridge.KernelRidge",): {**_PENALTY, **_KERNEL},
    _both("sklearn.neighbors.KNeighbors"): {
        "n_neighbors": Range(1, 100, log=True),
        "weights": ["uniform", "distance"],
        "p": [1, 2],
    },
    _both("sklearn.neural_network.MLP"): {
        "hidden_layer_sizes": [(32,), (100,), (256,), (64, 32), (128, 64), (128, 128, 64)],
        "alpha": Range(1e-6, 10.0, log=True),
        "learning_rate_init": Range(2e-4, 2e-2, log=True),
    },
    ("kstack.Shrunk",): {"spread": Range(0.01, 1.0, log=True)},
    ("kstack.Linear",): {"penalty": Range(1e-3, 1e4, log=True)},
}
#: Classes that are tuned through the estimator inside them, by the parameter that holds it.
_WRAPPERS = {
    "regressor": ["sklearn.compose.TransformedTargetRegressor"],
    "estimator": ["sklearn.calibration.CalibratedClassifierCV"],
    "network": _both("kstack.presets.estimators.Annealed"),
}


def built_in(name: str, member: Model | Combiner) -> BuiltIn:
    """The space for a member's last step, or for the class that it derives from."""
    last, prefix = _unwrap(last_step(member.estimator) if isinstance(member, Model) else member)
    space = _space_for(last)
    if space is None:
        what = "function" if is_function(last) else type(last).__name__
        message = (
            f"There is no built-in space for {name!r}, a {what}. Pass space=, a "
            "function such as lambda trial: {'NAME': trial.suggest_float('NAME', 0, 1)}."
        )
        if params := keywords(last) if is_function(last) else parameters(last):
            message += f" Its parameters are {some([prefix + param for param in params], 12)}."
        raise KstackError(message)

    booster = booster_for(last)
    ignored = set(booster.ignored_params(last)) if booster else set()
    if isinstance(member, Model) and patience_of(member) and get_param(member, "learning_rate"):
        # With early stopping a lower rate is only slower, so the search would waste time on it.
        ignored.add("learning_rate")
    if getattr(last, "kernel", None) in ("linear", "precomputed"):
        ignored.add("gamma")

    dimensions = {}
    for param, dimension in space.items():
        if param in ignored:
            continue
        if isinstance(dimension, Range):
            dimension = dimension.widened_to(get_param(member, prefix + param))
        dimensions[prefix + param] = dimension
    fixed = booster.subsample_params if booster and f"{prefix}subsample" in dimensions else {}
    return BuiltIn(dimensions, {prefix + param: value for param, value in fixed.items()})


def _unwrap(estimator: BaseEstimator) -> tuple[BaseEstimator, str]:
    """The estimator inside any of `_WRAPPERS`, and the prefix of its parameters."""
    for param, paths in _WRAPPERS.items():
        inner = getattr(estimator, param, None)
        if isinstance(estimator, imported_classes(paths)) and hasattr(inner, "fit"):
            inner, prefix = _unwrap(inner)
            return inner, f"{param}__{prefix}"
    return estimator, ""


def _space_for(estimator: BaseEstimator) -> "Dimensions | None":
    """The space of the nearest class that has one: a Lasso is also an ElasticNet."""
    if type(estimator).__name__.endswith("CV"):
        return None  # It tunes by itself what its parent's space would set.
    by_class = {cls: space for paths, space in _SPACES.items() for cls in imported_classes(paths)}
    nearest = next((cls for cls in type(estimator).__mro__ if cls in by_class), None)
    if nearest is None:
        return None
    if getattr(estimator, "booster", None) == "gblinear":
        return _GBLINEAR
    if nearest is LogisticRegression and not isinstance(estimator.get_params().get("C"), Real):
        return _PENALTY  # From scikit-learn 1.10, it takes alpha unless it is given C.
    return by_class[nearest]
