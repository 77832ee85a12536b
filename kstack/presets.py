"""The default recipe: what ``kstack run`` fits. Its members are ordinary `Model`s."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from kstack.combiners.average import Average
from kstack.combiners.base import Combiner
from kstack.combiners.linear import Linear
from kstack.combiners.weights import BestWeights
from kstack.messages import notice, some
from kstack.models.model import Model
from kstack.models.prepare import Numeric, is_text
from kstack.stack import Stack

_ROUNDS = 2000
_PATIENCE = 50
#: Scaled features are cut off here, so that one extreme test row cannot throw a linear model.
_MOST_DEVIATIONS = 5


def base_level(stack: Stack) -> dict[str, Model]:
    """The three boosters, a forest and a linear model, for the stack's task and table."""
    import catboost
    import lightgbm
    import xgboost

    regression = stack.task == "regression"
    role = "Regressor" if regression else "Classifier"
    features = _useful_columns(stack.problem.X)

    def boosted(cls: Any, **params: Any) -> Model:
        return Model(
            cls(n_estimators=_ROUNDS, **params), features=features, early_stopping=_PATIENCE
        )

    sampling = {"learning_rate": 0.05, "subsample": 0.8, "colsample_bytree": 0.6}
    forest = (ExtraTreesRegressor if regression else ExtraTreesClassifier)(
        200, min_samples_leaf=3, max_features=0.4
    )
    linear = make_pipeline(
        Numeric(),
        StandardScaler(with_mean=isinstance(stack.problem.X, pd.DataFrame | np.ndarray)),
        FunctionTransformer(_clip),
        RidgeCV(np.logspace(-1, 4, 11)) if regression else LogisticRegression(C=0.1, max_iter=500),
    )
    return {
        "lightgbm": boosted(getattr(lightgbm, f"LGBM{role}"), subsample_freq=1, **sampling),
        "xgboost": boosted(getattr(xgboost, f"XGB{role}"), max_depth=5, **sampling),
        "catboost": boosted(
            getattr(catboost, f"CatBoost{role}"), learning_rate=0.08, max_ctr_complexity=1
        ),
        "forest": Model(forest, features=features),
        "linear": Model(linear, features=features),
    }


def top_level(stack: Stack, imported: Sequence[str] = ()) -> dict[str, Combiner]:
    """The plain mean of level 1, its best weights, and a linear model on it.

    A mean cannot take the margins or ranks that some of the ``imported`` members may hold.
    """
    level: dict[str, Combiner] = {"weights": BestWeights(), "stacker": Linear()}
    if not any(stack[name].kind in ("margin", "rank") for name in imported):
        return {"mean": Average(), **level}
    return (
        level if stack.problem.metric.needs != "order" else {"ranks": Average(how="rank"), **level}
    )


def _useful_columns(X: Any) -> list[Hashable] | None:
    """All but the text that seldom repeats, such as names: trees would only memorise it."""
    if not isinstance(X, pd.DataFrame):
        return None
    unique = [name for name, one in X.items() if is_text(one) and one.nunique() > len(X) / 2]
    if not 0 < len(unique) < X.shape[1]:
        return None
    notice(f"Leaving out {some(unique, 10)}: text that is different in most rows.")
    return [name for name in X.columns if name not in unique]


def _clip(X: Any) -> Any:
    return X if hasattr(X, "nnz") else np.clip(X, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
