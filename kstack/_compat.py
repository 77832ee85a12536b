"""Every use of another library's private names, each with the reason for it.

If a new release of a library breaks kstack, look here first. Libraries are imported inside the
functions, so importing this module costs nothing. The private modules of Python itself, which
`engine.tracing` recognises on the call stack, are listed there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kstack._typing import Array, Rows, Table

if TYPE_CHECKING:
    from lightgbm import LGBMModel
    from numpy.typing import ArrayLike
    from sklearn.base import BaseEstimator
    from xgboost.callback import EarlyStopping

#: Where ``set_output`` and ``set_fit_request`` store their settings, which a clone must keep. Only
#: ``sklearn.clone`` copies them, and it cannot clone every estimator.
SKLEARN_SETTINGS = ("_sklearn_output_config", "_metadata_request")
#: How an estimator from before scikit-learn 1.6 says what it is. It has no tags to ask.
ESTIMATOR_TYPE = "_estimator_type"
#: The class of the ``set_fit_request`` methods that scikit-learn generates. It is not exported.
REQUEST_METHOD = "RequestMethod"
#: Where XGBoost and LightGBM keep the parameters that their signatures do not list. Fingerprints
#: read an estimator's pickled state, since ``get_params`` leaves out the rest of that.
MORE_PARAMETERS = ("kwargs", "_other_params")
#: The attribute that holds the code, by the class name of each wrapper around a method. Neither
#: pandas nor functools exports its class, and pandas has no public way to list accessors.
METHOD_WRAPPERS = {
    "property": "fget",
    "staticmethod": "__func__",
    "classmethod": "__func__",
    "partial": "func",
    "partialmethod": "func",
    "cached_property": "func",
    "_lru_cache_wrapper": "__wrapped__",
    "Accessor": "_accessor",  # pandas 3
    "CachedAccessor": "_accessor",  # pandas 2
}


# scikit-learn's scorers. A scorer calls an estimator, and cannot score given predictions.


def scorer_parts(scorer: Any) -> tuple[Callable[..., float], dict[str, object], str]:
    """A scorer's metric function, that function's options, and the method that it scores."""
    return scorer._score_func, scorer._kwargs, scorer._response_method


def scorer_sign(scorer: Any) -> int:
    """-1 if the scorer negates its metric, and else 1. It has no ``greater_is_better``."""
    return int(scorer._sign)


def is_regression_metric(func: Callable[..., float]) -> bool:
    """Whether a scikit-learn metric is for regression. Only its private module tells."""
    return func.__module__.endswith("_regression")


# scikit-learn's stacking. Its ``fit`` has no hook for running the folds elsewhere, so
# `kstack.estimators` replaces that method and calls its steps, to get the same numbers and errors.


def stacking_base() -> type:
    """The class that defines that ``fit``. The public classes encode the labels and call it."""
    from sklearn.ensemble._stacking import _BaseStacking

    base: type = _BaseStacking
    return base


def validate_stacking(stacking: "BaseEstimator") -> tuple[Sequence[str], Sequence["BaseEstimator"]]:
    """Run the checks of ``fit``, set ``final_estimator_``, and return the names and estimators."""
    stacking._validate_params()
    names, estimators = stacking._validate_estimators()
    stacking._validate_final_estimator()
    return names, estimators


def find_stack_method(stacking: "BaseEstimator", name: str, estimator: "BaseEstimator") -> str:
    """The method whose output is stacked. The public ``stack_method_`` exists only after a fit."""
    return str(stacking._method_name(name, estimator, stacking.stack_method))


def concatenate_predictions(
    stacking: "BaseEstimator", X: Table, predictions: Sequence[Array | list[Array]]
) -> Table:
    """The final estimator's features. The public ``transform`` takes no out-of-fold predictions."""
    return stacking._concatenate_predictions(X, predictions)


def fit_single_estimator(
    estimator: "BaseEstimator", X: Table, y: Array, fit_params: Mapping[str, object]
) -> "BaseEstimator":
    """Fit on all rows. A plain ``fit`` would lack scikit-learn's error for unsupported weights."""
    from sklearn.ensemble._base import _fit_single_estimator

    return _fit_single_estimator(estimator, X, y, fit_params)


def fit_and_predict(
    estimator: "BaseEstimator",
    X: Table,
    y: Array,
    *,
    train: Rows,
    valid: Rows,
    fit_params: Mapping[str, object],
    method: str,
) -> "ArrayLike | list[Array]":
    """One fold of ``cross_val_predict``, which itself runs only whole partitions."""
    from sklearn.model_selection._validation import _fit_and_predict

    y_pred: ArrayLike | list[Array]
    y_pred = _fit_and_predict(estimator, X, y, train, valid, fit_params, method)
    return y_pred


def take_rows(X: Table, rows: Rows) -> Table:
    """Rows of any container that scikit-learn accepts. No public function covers them all."""
    from sklearn.utils import _safe_indexing

    return _safe_indexing(X, rows)


# The boosters.


def lightgbm_aliases() -> dict[str, list[str]]:
    """Each parameter's names in order of precedence. Only LightGBM's manual lists them publicly."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases._get_all_param_aliases()


def remove_lightgbm_kwargs(estimator: "LGBMModel", names: Iterable[str]) -> None:
    """Remove keyword arguments of the constructor. ``set_params`` can only set them to None."""
    for name in names:
        estimator._other_params.pop(name, None)


def xgboost_min_delta(callback: "EarlyStopping") -> float:
    """The callback's ``min_delta``, its only argument without a public attribute."""
    return callback._min_delta
