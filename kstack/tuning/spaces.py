"""The built-in search spaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from numbers import Real
from typing import Any, TypeAlias

from kstack.combiners.base import Combiner
from kstack.exceptions import KstackError
from kstack.members.introspection import booster_for, last_step, parameters
from kstack.members.model import Model, patience_of
from kstack.members.parameters import get_param
from kstack.messages import some

#: From an Optuna trial to a member's parameters.
Space: TypeAlias = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Range:
    """Whole numbers if ``low`` is one."""

    low: float
    high: float
    log: bool = False
    #: What the library uses where the parameter is unset, if its estimator does not say.
    default: float | None = None

    def suggest(self, trial: Any, name: str) -> Any:
        method = trial.suggest_int if isinstance(self.low, int) else trial.suggest_float
        return method(name, self.low, self.high, log=self.log)

    def around(self, value: Any) -> "Range":
        """The range, widened to take in the user's own value."""
        kind = type(self.low)
        usable = isinstance(value, Real) and isfinite(value) and (not self.log or float(value) > 0)
        if not usable or kind(value) != value:
            return self
        if kind is float and isinstance(value, int) and self.high <= 1 < value:
            return self  # A count, where the range is of shares.
        return replace(self, low=min(self.low, kind(value)), high=max(self.high, kind(value)))


@dataclass(frozen=True)
class BuiltIn:
    """A space that is a range or a list of choices for each parameter."""

    dimensions: Mapping[str, Range | list[Any]]
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, trial: Any) -> dict[str, Any]:
        return {
            name: own.suggest(trial, name)
            if isinstance(own, Range)
            else trial.suggest_categorical(name, own)
            for name, own in self.dimensions.items()
        } | dict(self.fixed)


_TREES = {"max_features": Range(0.1, 1.0), "min_samples_leaf": Range(1, 50, log=True)}
_BOOSTED = {"learning_rate": Range(0.01, 0.3, log=True)}
_PENALTY = {"alpha": Range(1e-4, 1e3, log=True)}
_C = {"C": Range(1e-3, 1e3, log=True)}
_KERNEL = {"gamma": Range(1e-4, 10.0, log=True)}

#: By the name of a class, less "Classifier" or "Regressor".
_SPACES: dict[str, Mapping[str, Range | list[Any]]] = {
    "LGBM": {
        **_BOOSTED,
        "num_leaves": Range(4, 128, log=True),
        "min_child_samples": Range(2, 200, log=True),
        "subsample": Range(0.5, 1.0),
        "colsample_bytree": Range(0.2, 1.0),
        "reg_lambda": Range(0.0, 20.0),
    },
    "XGB": {
        "learning_rate": Range(0.01, 0.3, log=True, default=0.3),
        "max_depth": Range(2, 10, default=6),
        "min_child_weight": Range(0.1, 50.0, log=True, default=1.0),
        "subsample": Range(0.5, 1.0, default=1.0),
        "colsample_bytree": Range(0.2, 1.0, default=1.0),
        "reg_lambda": Range(0.1, 50.0, log=True, default=1.0),
    },
    "XGBRF": {
        "max_depth": Range(2, 16, default=6),
        "min_child_weight": Range(0.1, 50.0, log=True, default=1.0),
        "subsample": Range(0.5, 1.0),
        "colsample_bynode": Range(0.2, 1.0),
    },
    "gblinear": {
        "learning_rate": Range(0.01, 1.0, log=True, default=0.5),
        "reg_lambda": Range(1e-5, 10.0, log=True),
        "reg_alpha": Range(1e-6, 1.0, log=True),
    },
    "CatBoost": {
        **_BOOSTED,
        "depth": Range(3, 8, default=6),
        "l2_leaf_reg": Range(0.5, 50.0, log=True, default=3.0),
        "random_strength": Range(0.05, 10.0, log=True, default=1.0),
    },
    "HistGradientBoosting": {
        **_BOOSTED,
        "max_leaf_nodes": Range(4, 128, log=True),
        "min_samples_leaf": Range(2, 200, log=True),
        "max_features": Range(0.2, 1.0),
        "l2_regularization": Range(0.0, 20.0),
    },
    "GradientBoosting": {
        **_BOOSTED,
        **_TREES,
        "max_depth": Range(2, 8),
        "subsample": Range(0.5, 1.0),
    },
    **dict.fromkeys(("RandomForest", "ExtraTrees", "DecisionTree"), _TREES),
    **dict.fromkeys(("Ridge", "Lasso"), _PENALTY),
    "ElasticNet": {**_PENALTY, "l1_ratio": Range(0.05, 1.0)},
    "SGD": {"alpha": Range(1e-7, 1.0, log=True)},
    **dict.fromkeys(("LogisticRegression", "LinearSVC", "LinearSVR"), _C),
    **dict.fromkeys(("SVC", "SVR"), _C | _KERNEL),
    "KernelRidge": {**_PENALTY, **_KERNEL},
    "KNeighbors": {
        "n_neighbors": Range(1, 100, log=True),
        "weights": ["uniform", "distance"],
        "p": [1, 2],
    },
    "MLP": {
        "hidden_layer_sizes": [(32,), (100,), (256,), (64, 32), (128, 64), (128, 128, 64)],
        "alpha": Range(1e-6, 10.0, log=True),
        "learning_rate_init": Range(2e-4, 2e-2, log=True),
    },
    "Shrunk": {"spread": Range(0.01, 1.0, log=True)},
    "Linear": {"penalty": Range(1e-3, 1e4, log=True)},
}
#: Classes that are tuned through the estimator inside them, and the names that it goes by.
_WRAPPERS = ("TransformedTarget", "CalibratedClassifier", "Annealed")
_WRAPPED = ("regressor", "estimator", "network")
_LIBRARIES = ("sklearn.", "xgboost.", "lightgbm.", "catboost.", "kstack.")


def built_in(name: str, member: Model | Combiner) -> BuiltIn:
    """The space for a member's last step, or for the class that it derives from."""
    last: Any = last_step(member.estimator) if isinstance(member, Model) else member
    prefix = ""
    while inner := next((one for one in _WRAPPED if _wraps(last, one)), None):
        last, prefix = getattr(last, inner), f"{prefix}{inner}__"
    # Such a class picks by itself what its parent's space would set.
    classes = () if type(last).__name__.endswith("CV") else type(last).__mro__
    families = (
        cls.__name__.removesuffix("Classifier").removesuffix("Regressor")
        for cls in classes
        if cls.__module__.startswith(_LIBRARIES)
    )
    family = next((one for one in families if one in _SPACES), None)
    if family is None:
        own = list(parameters(last) or ())
        raise KstackError(
            f"There is no built-in space for {name!r}, a {type(last).__name__}. Pass space=, a "
            "function such as lambda trial: {'NAME': trial.suggest_float('NAME', 0, 1)}."
            + (f" Its parameters are {some([prefix + one for one in own], 12)}." if own else "")
        )
    if family == "LogisticRegression" and not isinstance(last.get_params().get("C"), Real):
        family = "Ridge"  # From scikit-learn 1.10, it takes alpha unless it is given C.
    if getattr(last, "booster", None) == "gblinear":
        family = "gblinear"
    dimensions = {
        parameter: own.around(get_param(member, prefix + parameter))
        if isinstance(own, Range)
        else own
        for parameter, own in _SPACES[family].items()
    }
    if isinstance(member, Model) and patience_of(member) and get_param(member, "learning_rate"):
        # With early stopping a lower rate is only slower, so the search would spend time on it.
        dimensions.pop("learning_rate", None)
    if getattr(last, "kernel", None) in ("linear", "precomputed"):
        del dimensions["gamma"]
    booster = booster_for(last)
    if booster:
        ignored = booster.ignored_params(last)
        dimensions = {key: own for key, own in dimensions.items() if key not in ignored}
    fixed = booster.to_sample_rows if booster and "subsample" in dimensions else {}
    return BuiltIn(
        {prefix + one: own for one, own in dimensions.items()},
        {prefix + one: own for one, own in fixed.items()},
    )


def _wraps(estimator: Any, name: str) -> bool:
    return type(estimator).__name__.startswith(_WRAPPERS) and hasattr(
        getattr(estimator, name, None), "fit"
    )
