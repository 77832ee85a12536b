"""The kinds of member that the recipe is made of, with settings that suit a problem."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler

from kstack.data.dataset import Dataset
from kstack.data.folds import Folds
from kstack.members.model import Model
from kstack.members.preprocessing import is_text
from kstack.presets.estimators import (
    AnnealedClassifier,
    AnnealedRegressor,
    KernelClassifier,
    KernelRegressor,
)
from kstack.presets.transformers import (
    FeatureScaler,
    ImportanceScaler,
    LogIfSkewed,
    OneHotImputer,
    RatioFeatures,
    TableCleaner,
    TargetMeanEncoder,
)

#: Up to this many rows, a table is small enough for a kernel, and gains from a refit.
_SMALL = 4000
_LARGE = 100_000
#: Under a time limit, members ask for this many seeds and get as many as there is time for.
_MOST_SEEDS = 12
_PATIENCE = 40
_ABSOLUTE = ("mae", "neg_mean_absolute_error")
#: Cache keys and users' search spaces hold these names, so they do not follow the classes' names.
_STEP_NAMES = {
    TableCleaner: "tidy",
    RatioFeatures: "ratios",
    TargetMeanEncoder: "targetmeans",
    FeatureScaler: "scaled",
    ImportanceScaler: "emphasised",
    OneHotImputer: "numeric",
    MaxAbsScaler: "maxabsscaler",
}


class Portfolio:
    """Builds `Model`s on some ``features`` of a problem, or on all."""

    def __init__(
        self, dataset: Dataset, folds: Folds, features: Sequence[Hashable] | None, timed: bool
    ) -> None:
        self.dataset, self.folds, self.features = dataset, folds, features
        self.classifies = dataset.task != "regression"
        self.dense = not sparse.issparse(dataset.X)
        self.rows, self.columns = dataset.n_rows, len(features or range(dataset.X.shape[1]))
        self.cells = self.rows * self.columns if self.dense else dataset.X.nnz
        self.small = self.rows <= _SMALL
        self.seeds = _MOST_SEEDS if timed else 2 if self.small else 1
        self.outputs = dataset.targets[0].n_outputs
        self.absolute = not self.classifies and dataset.metric.name in _ABSOLUTE
        #: A round costs more with each class and row, so boosters then take fewer, longer steps.
        self.pace = min(self.outputs**0.2 * max(self.rows / _LARGE, 1) ** 0.3, 3)
        self.rounds = round(2000 / self.outputs**0.5)
        #: Trees on a wide table look at fewer of its columns.
        self.breadth = float(np.clip(14 / self.columns**0.5, 0.15, 1))

    def forest(self) -> Model:
        """Extra trees, on few enough rows and columns to be quick on any table."""
        features, X = self.features, self.dataset.X
        if self.rows > _LARGE and isinstance(X, pd.DataFrame):
            head = X.head(10_000)
            plain = [name for name in features or X.columns if _is_quick_to_read(head[name])]
            features = plain or features
        options: dict[str, Any] = {"min_samples_leaf": 2 + self.outputs // 10}
        if not self.small:
            drawn = min(10_000, *(len(train) // 3 + 1 for train, _ in self.folds.splits))
            leaf = 4 + self.outputs // 5
            options = {"min_samples_leaf": leaf, "bootstrap": True, "max_samples": drawn}
        forest = (ExtraTreesClassifier if self.classifies else ExtraTreesRegressor)(
            n_estimators=int(np.clip(1e7 / (self.rows * self.outputs), 4, 40)),
            max_features=min(0.4, 3 / self.columns**0.5),
            **options,
        )
        return self._model((), forest, features=features, seeds=1, refit=None)

    def lightgbm(self, rate: float, leaves: int, *steps: Any, **params: Any) -> Model:
        booster = self._class("lightgbm", "LGBM")(
            n_estimators=self.rounds,
            learning_rate=round(rate * self.pace, 3),
            num_leaves=leaves,
            min_child_samples=int(np.clip(self.rows // 20, 2, 8)) if self.small else 20,
            subsample=0.8,
            subsample_freq=1,
            colsample_bytree=round(0.5 * self.breadth, 3),
            reg_lambda=1.0,
            **({"objective": "l1"} if self.absolute else {}) | params,
        )
        return self._model(steps, booster, early_stopping=_PATIENCE)

    def quick_lightgbm(self) -> Model:
        """Few, long steps, so that a booster finishes where the others have no time to."""
        rounds = int(np.clip(3e8 / (self.cells * self.outputs), 15, 100))
        member = self.lightgbm(0.1, 31, max_bin=63)
        rate = round(min(15 / rounds, 0.5 if self.outputs == 1 else 0.25), 3)
        member.estimator[-1].set_params(n_estimators=rounds, learning_rate=rate)
        return replace(member, seeds=1, early_stopping=None)

    def xgboost(self, rate: float, depth: int, *steps: Any) -> Model:
        booster = self._class("xgboost", "XGB")(
            n_estimators=self.rounds,
            learning_rate=round(rate * self.pace, 3),
            max_depth=depth,
            subsample=0.8,
            colsample_bytree=round(0.4 * self.breadth, 3),
        )
        return self._model(steps, booster, early_stopping=_PATIENCE)

    def catboost(self, rate: float, depth: int, *steps: Any) -> Model:
        booster = self._class("catboost", "CatBoost")(
            n_estimators=self.rounds,
            learning_rate=round(rate * self.pace, 3),
            depth=depth - (self.outputs > 1),
            rsm=round(0.3 * self.breadth, 3) if self.columns > 3 else 1,
            border_count=64 if self.small or self.outputs > 1 else 128,
            **({"loss_function": "MAE"} if self.absolute else {}),
        )
        return self._model(steps, booster, early_stopping=_PATIENCE)

    def kernel(self, *steps: Any) -> Model:
        return self._model(steps, KernelClassifier() if self.classifies else KernelRegressor())

    def network(self, *steps: Any, unskew: bool = False) -> Model:
        perceptron = (MLPClassifier if self.classifies else MLPRegressor)(
            hidden_layer_sizes=(128, 64),
            alpha=0.1 if self.small else 0.2,
            batch_size=64 if self.small else 256 if self.rows <= _LARGE else 512,
            learning_rate_init=0.004,
            max_iter=int(np.clip(1e5 / self.rows, 12, 120)) if self.rows <= _LARGE else 4,
        )
        network = (AnnealedClassifier if self.classifies else AnnealedRegressor)(perceptron)
        # Networks gain more from averaging the folds' fits than from a refit's extra rows.
        return self._model(steps, self._unskewed(network) if unskew else network, refit=None)

    def linear(self, *steps: Any) -> Model:
        if self.classifies:
            model = LogisticRegression(tol=1e-3, max_iter=500)
        else:
            model = RidgeCV(np.logspace(-1, 4, 11)) if self.small else Ridge(10.0)
        return self._model(steps, self._unskewed(model), seeds=1)

    def ratios(self) -> RatioFeatures:
        return RatioFeatures(self._scout())

    def means(self, **options: Any) -> TargetMeanEncoder:
        # Rows of one group or time agree in ways that the validation rows will not.
        if self.dataset.groups is not None or self.folds.forward:
            options["search"] = 0
        return TargetMeanEncoder(self._scout(), **options)

    def scaled(self, splines: int) -> FeatureScaler:
        """With splines, unless the table has too many columns or cells for them."""
        return FeatureScaler(splines if self.columns <= 200 and self.cells <= 1e7 else 0)

    def emphasised(self, power: float) -> ImportanceScaler | None:
        """Only on a small table. With more rows, a network finds out for itself what matters."""
        return ImportanceScaler(self._scout(), power) if self.small else None

    def _scout(self) -> Any:
        return self._class("lightgbm", "LGBM")(
            n_estimators=30,
            learning_rate=0.25,
            num_leaves=12,
            min_child_samples=10,
            max_bin=63,
            colsample_bytree=0.5,
            reg_lambda=1.0,
            importance_type="gain",
        )

    def _class(self, library: str, prefix: str) -> Any:
        role = "Classifier" if self.classifies else "Regressor"
        return getattr(import_module(library), prefix + role)

    def _unskewed(self, last: Any) -> Any:
        if self.classifies or self.dataset.metric.log:
            return last
        # Decided in each fold, since a row's own target must have no say in its prediction.
        return TransformedTargetRegressor(last, transformer=LogIfSkewed(), check_inverse=False)

    def _model(self, steps: Sequence[Any], last: Any, **options: Any) -> Model:
        """A sparse matrix skips ``steps``, which would make it dense."""
        head = [TableCleaner(), *steps] if self.dense else [OneHotImputer(), MaxAbsScaler()]
        named = [(_STEP_NAMES[type(step)], step) for step in head if step is not None]
        pipeline = Pipeline([*named, (type(last).__name__.lower(), last)])
        usual = {"features": self.features, "seeds": self.seeds, "refit": self.small or None}
        options = usual | options
        return Model(pipeline, **options)


def _is_quick_to_read(column: pd.Series) -> bool:
    return column.dtype.kind in "biufmM" or (is_text(column) and column.nunique() <= 100)
