"""The default recipe: what ``kstack run`` fits. Its members are ordinary `Model`s."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from kstack.combiners.average import Average
from kstack.combiners.base import Combiner
from kstack.combiners.linear import Linear
from kstack.combiners.weights import BestWeights
from kstack.messages import notice, some
from kstack.models.model import Model
from kstack.models.prepare import Numeric
from kstack.models.recipe.encoding import TargetMeans
from kstack.models.recipe.kernel import KernelClassifier, KernelRegressor
from kstack.models.recipe.network import AnnealedClassifier, AnnealedRegressor
from kstack.models.recipe.ratios import Ratios
from kstack.models.recipe.scaling import Emphasised, Scaled, skew
from kstack.models.recipe.tidy import Tidy, is_id
from kstack.stack import Stack

_ROUNDS = 3000
_PATIENCE = 40
#: Up to this many rows, a table is small enough for a kernel, and for whole trees.
_SMALL = 4000
#: Under a time limit, members ask for this many seeds and get as many as there is time for.
_MOST_SEEDS = 12
#: A table with more cells is too large for dense, scaled copies.
_MOST_CELLS = 5e7


def base_level(stack: Stack, time_limit: float | None = None) -> dict[str, Model]:
    """Members for the stack's task and table, in order of value for time.

    ``time_limit`` is that of the run. It changes only how many seeds they ask for, so a run with
    more time carries on from the cache.
    """
    kit = _Kit(stack, time_limit)
    small, roomy, dense = kit.rows <= _SMALL, kit.cells <= _MOST_CELLS, kit.dense
    members = {
        "trees": kit.trees(),
        "lightgbm": kit.boosted(kit.lightgbm(0.05, num_leaves=12 if small else 31)),
        "kernel": small and dense and kit.columns <= 300 and kit.kernel(),
        "network": roomy and kit.network(),
        "catboost": kit.boosted(kit.catboost(), few_levels=0),
        "lightgbm_extra": kit.boosted(
            kit.lightgbm(0.07, num_leaves=12 if small else 31, extra_trees=True)
        ),
        "network_focused": small and dense and kit.network(focused=True),
        "linear": roomy and kit.linear(),
        "xgboost": kit.boosted(kit.xgboost(), ratios=False),
        "lightgbm_shallow": kit.boosted(
            kit.lightgbm(0.08, num_leaves=5 if small else 8), encoded=False
        ),
    }
    return {name: member for name, member in members.items() if member}


class _Kit:
    def __init__(self, stack: Stack, time_limit: float | None) -> None:
        problem = stack.problem
        self.classifies = stack.task != "regression"
        self.features = _useful_columns(problem.X)
        self.dense = not sparse.issparse(problem.X)
        self.rows, self.columns = problem.n_rows, len(self.features or range(problem.X.shape[1]))
        self.cells = self.rows * self.columns if self.dense else problem.X.nnz
        self.small = self.rows <= _SMALL
        self.outputs = len(problem.targets[0].labels) if stack.task == "multiclass" else 1
        self.seeds = 1
        self.search = 36 if problem.groups is None and not stack.folds.forward else 0
        self.log = None
        if not self.classifies and all(t.y.min() > 0 and skew(np.log1p(t.y)) < 0.5 < 1 < skew(t.y) for t in problem.targets):
            self.log = True
        self.pace = 1.0
        self.share = 0.5
        self.scout = self.booster("lightgbm", "LGBM")(n_estimators=30,learning_rate=.25,num_leaves=12,max_bin=63,colsample_bytree=.5,reg_lambda=1,min_child_samples=10,importance_type='gain')

    def booster(self, library, prefix):
        return getattr(__import__(library), prefix + ("Classifier" if self.classifies else "Regressor"))

    def model(self, steps, last, **options):
        return Model(make_pipeline(Tidy(), *steps, last), features=self.features, **options)

    def means(self, **k):
        return TargetMeans(self.scout, self.search, **k)

    def trees(self):
        cls = ExtraTreesClassifier if self.classifies else ExtraTreesRegressor
        if self.small:
            return self.model([], cls(60, max_features=0.4, min_samples_leaf=2))
        return self.model([], cls(40, max_features=0.4, min_samples_leaf=4, bootstrap=True, max_samples=min(self.rows // 3, 10000)))

    def boosted(self, booster, ratios=True, encoded=True, few_levels=10):
        steps = [Ratios(self.scout)] * ratios + [self.means(few_levels=few_levels)] * encoded
        return self.model(steps, booster, early_stopping=_PATIENCE)

    def lightgbm(self, rate, **params):
        return self.booster("lightgbm", "LGBM")(n_estimators=_ROUNDS, learning_rate=rate * (1.4 if self.outputs > 1 else 1), subsample=.8, subsample_freq=1, colsample_bytree=.5, min_child_samples=8 if self.small else 20, reg_lambda=1, **params)

    def catboost(self):
        return self.booster("catboost", "CatBoost")(n_estimators=_ROUNDS, learning_rate=(.08 if self.small else .1) * (1.4 if self.outputs > 1 else 1), rsm=.3, depth=5 if self.small else 6, border_count=64 if self.small or self.outputs > 1 else 128)

    def xgboost(self):
        return self.booster("xgboost", "XGB")(n_estimators=_ROUNDS, learning_rate=.07* (1.4 if self.outputs > 1 else 1), max_depth=4, subsample=.8, colsample_bytree=.4)

    def kernel(self):
        return self.model([Ratios(self.scout), self.means(), Scaled()], (KernelClassifier if self.classifies else KernelRegressor)())

    def network(self, focused=False):
        a, m = (AnnealedClassifier, MLPClassifier) if self.classifies else (AnnealedRegressor, MLPRegressor)
        net = a(m(hidden_layer_sizes=(128, 64), alpha=.1 if self.small else .2, batch_size=64 if self.small else 256, learning_rate_init=.004, max_iter=int(np.clip(2500 / self.rows**.55 , 4, 80))))
        if focused:
            return self.model([self.means(), Scaled(), Emphasised(self.scout)], net, log_target=self.log)
        return self.model([Ratios(self.scout), self.means(), Scaled(6), *[Emphasised(self.scout, .25)] * self.small], net)

    def linear(self):
        return self.model([self.means(), Scaled(4)], LogisticRegression(C=.5, max_iter=300, tol=1e-3) if self.classifies else RidgeCV(np.logspace(-1, 4, 11)), log_target=self.log)


def _useful_columns(X: Any) -> list[Hashable] | None:
    return [n for n, c in X.items() if not is_id(c)]
