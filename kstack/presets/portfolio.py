"""The models and steps that the recipe is made of, with settings that suit a dataset."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler

from kstack.combiners.weights import ABSOLUTE_ERRORS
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
_SMALL_ROWS = 4000
_LARGE_ROWS = 100_000
#: Under a time limit, members ask for this many seeds and get as many as there is time for.
_MAX_SEEDS = 12
_PATIENCE = 40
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
    """Builds the recipe's `Model`s, and the transformers that are passed to them as ``steps``.

    Parameters
    ----------
    dataset : Dataset
    folds : Folds
    features : list or None
        The columns that the models see. None for all.
    timed : bool
        Whether the run has a time limit.
    """

    def __init__(
        self, dataset: Dataset, folds: Folds, features: Sequence[Hashable] | None, timed: bool
    ) -> None:
        self.dataset = dataset
        self.folds = folds
        self.features = features
        self.classifies = dataset.task != "regression"
        metric, _, quantile = dataset.metric.name.partition("@")
        self.absolute_error = not self.classifies and metric in (*ABSOLUTE_ERRORS, "mape", "smape")
        self.quantile = float(quantile) if metric == "pinball" and quantile else None
        self.dense = not sparse.issparse(dataset.X)
        self.n_rows = dataset.n_rows
        self.n_columns = len(features) if features else dataset.X.shape[1]
        self.n_cells = self.n_rows * self.n_columns if self.dense else dataset.X.nnz
        self.n_outputs = dataset.targets[0].n_outputs
        self.small = self.n_rows <= _SMALL_ROWS
        self.large = self.n_rows > _LARGE_ROWS
        if timed:
            self.n_seeds = _MAX_SEEDS
        else:
            self.n_seeds = 2 if self.small else 1
        #: A round costs more with each class and row, so boosters then take fewer, longer steps.
        self.rate_factor = min(self.n_outputs**0.2 * max(self.n_rows / _LARGE_ROWS, 1) ** 0.3, 3)
        self.n_rounds = round(2000 / self.n_outputs**0.5)
        #: Trees on a wide table look at fewer of its columns.
        self.colsample_factor = float(np.clip(14 / self.n_columns**0.5, 0.15, 1))

    # Models.

    def forest(self) -> Model:
        """Extra trees, on few enough rows and columns to be quick on any table."""
        features, X = self.features, self.dataset.X
        if self.large and isinstance(X, pd.DataFrame):
            head = X.head(10_000)
            quick = [name for name in features or X.columns if _is_quick_to_encode(head[name])]
            features = quick or features
        forest = (ExtraTreesClassifier if self.classifies else ExtraTreesRegressor)(
            n_estimators=int(np.clip(1e7 / (self.n_rows * self.n_outputs), 4, 40)),
            max_features=min(0.4, 3 / self.n_columns**0.5),
            min_samples_leaf=2 + self.n_outputs // 10,
        )
        if not self.small:
            forest.set_params(
                min_samples_leaf=4 + self.n_outputs // 5,
                bootstrap=True,
                max_samples=min(10_000, *(len(train) // 3 + 1 for train, _ in self.folds.splits)),
            )
        return replace(self._model((), forest), features=features, seeds=1, refit=None)

    def lightgbm(self, rate: float, leaves: int, *steps: BaseEstimator, **params: object) -> Model:
        if self.absolute_error:
            params = {"objective": "l1", **params}
        elif self.quantile:
            params = {"objective": "quantile", "alpha": self.quantile, **params}
        booster = self._booster(
            "lightgbm",
            n_estimators=self.n_rounds,
            learning_rate=round(rate * self.rate_factor, 3),
            num_leaves=leaves,
            min_child_samples=int(np.clip(self.n_rows // 20, 2, 8)) if self.small else 20,
            subsample=0.8,
            subsample_freq=1,
            colsample_bytree=round(0.5 * self.colsample_factor, 3),
            reg_lambda=1.0,
            **params,
        )
        return self._model(steps, booster, early_stopping=_PATIENCE)

    def quick_lightgbm(self) -> Model:
        """Few rounds at a high rate, so that a booster finishes where the others cannot."""
        n_rounds = int(np.clip(3e8 / (self.n_cells * self.n_outputs), 15, 100))
        member = self.lightgbm(0.1, 31, max_bin=63)
        rate = round(min(15 / n_rounds, 0.5 if self.n_outputs == 1 else 0.25), 3)
        member.estimator[-1].set_params(n_estimators=n_rounds, learning_rate=rate)
        return replace(member, seeds=1, early_stopping=None)

    def xgboost(self, rate: float, depth: int, *steps: BaseEstimator) -> Model:
        loss = {"objective": "reg:quantileerror", "quantile_alpha": self.quantile}
        booster = self._booster(
            "xgboost",
            n_estimators=self.n_rounds,
            learning_rate=round(rate * self.rate_factor, 3),
            max_depth=depth,
            subsample=0.8,
            colsample_bytree=round(0.4 * self.colsample_factor, 3),
            **(loss if self.quantile else {}),
        )
        return self._model(steps, booster, early_stopping=_PATIENCE)

    def catboost(self, rate: float, depth: int, *steps: BaseEstimator) -> Model:
        multiclass = self.n_outputs > 1
        loss = {"loss_function": "MAE"} if self.absolute_error else {}
        if self.quantile:
            loss = {"loss_function": f"Quantile:alpha={self.quantile}"}
        booster = self._booster(
            "catboost",
            n_estimators=self.n_rounds,
            learning_rate=round(rate * self.rate_factor, 3),
            depth=depth - 1 if multiclass else depth,
            rsm=round(0.3 * self.colsample_factor, 3) if self.n_columns > 3 else 1,
            border_count=64 if self.small or multiclass else 128,
            **loss,
        )
        return self._model(steps, booster, early_stopping=_PATIENCE)

    def kernel(self, *steps: BaseEstimator) -> Model:
        return self._model(steps, KernelClassifier() if self.classifies else KernelRegressor())

    def network(self, *steps: BaseEstimator | None, log_if_skewed: bool = False) -> Model:
        if self.large:
            batch_size, n_epochs = 512, 4
        else:
            batch_size = 64 if self.small else 256
            n_epochs = int(np.clip(1e5 / self.n_rows, 12, 120))
        mlp = (MLPClassifier if self.classifies else MLPRegressor)(
            hidden_layer_sizes=(128, 64),
            alpha=0.1 if self.small else 0.2,
            batch_size=batch_size,
            learning_rate_init=0.004,
            max_iter=n_epochs,
        )
        network = AnnealedClassifier(mlp) if self.classifies else AnnealedRegressor(mlp)
        if log_if_skewed:
            network = self._log_if_skewed(network)
        # Networks gain more from averaging the folds' fits than from a refit's extra rows.
        return replace(self._model(steps, network), refit=None)

    def linear(self, *steps: BaseEstimator) -> Model:
        if self.classifies:
            estimator = LogisticRegression(tol=1e-3, max_iter=500)
        else:
            estimator = RidgeCV(np.logspace(-1, 4, 11)) if self.small else Ridge(10.0)
        return replace(self._model(steps, self._log_if_skewed(estimator)), seeds=1)

    # Steps.

    def ratios(self) -> RatioFeatures:
        return RatioFeatures(self._probe())

    def encoder(self, **params: object) -> TargetMeanEncoder:
        encoder = TargetMeanEncoder(self._probe())
        encoder.set_params(**params)
        # Rows of one group or time agree in ways that the validation rows will not.
        if self.dataset.groups is not None or self.folds.forward:
            encoder.set_params(search=0)
        return encoder

    def scaler(self, splines: int) -> FeatureScaler:
        """With splines, unless the table has too many columns or cells for them."""
        return FeatureScaler(splines if self.n_columns <= 200 and self.n_cells <= 1e7 else 0)

    def importance_scaler(self, power: float) -> ImportanceScaler | None:
        """Only on a small table. With more rows, a network finds out for itself what matters."""
        return ImportanceScaler(self._probe(), power) if self.small else None

    def _probe(self) -> BaseEstimator:
        return self._booster(
            "lightgbm",
            n_estimators=30,
            learning_rate=0.25,
            num_leaves=12,
            min_child_samples=10,
            max_bin=63,
            colsample_bytree=0.5,
            reg_lambda=1.0,
            importance_type="gain",
        )

    def _booster(self, library: str, **params: object) -> BaseEstimator:
        """The library's classifier or regressor. Each is slow to import, so that waits till now."""
        prefix = {"lightgbm": "LGBM", "xgboost": "XGB", "catboost": "CatBoost"}[library]
        role = "Classifier" if self.classifies else "Regressor"
        return getattr(import_module(library), prefix + role)(**params)

    def _log_if_skewed(self, estimator: BaseEstimator) -> BaseEstimator:
        if self.classifies or self.dataset.metric.log:
            return estimator
        # Decided in each fold, since a row's own target must have no say in its prediction.
        return TransformedTargetRegressor(estimator, transformer=LogIfSkewed(), check_inverse=False)

    def _model(
        self,
        steps: Sequence[BaseEstimator | None],
        estimator: BaseEstimator,
        early_stopping: int | None = None,
    ) -> Model:
        """A sparse matrix skips ``steps``, which would make it dense."""
        steps = [TableCleaner(), *steps] if self.dense else [OneHotImputer(), MaxAbsScaler()]
        named = [(_STEP_NAMES[type(step)], step) for step in steps if step is not None]
        return Model(
            Pipeline([*named, (type(estimator).__name__.lower(), estimator)]),
            features=self.features,
            seeds=self.n_seeds,
            early_stopping=early_stopping,
            refit=True if self.small else None,
        )


def _is_quick_to_encode(column: pd.Series) -> bool:
    return column.dtype.kind in "biufmM" or (is_text(column) and column.nunique() <= 100)
