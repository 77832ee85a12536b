"""Which classes get the treatment of trees, of threads and of their family's search space."""

import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostRegressor, RandomForestRegressor
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from kstack import Model
from kstack.members.introspection import configure, has_trees, suits_threads
from kstack.tuning.spaces import built_in


class MyForest(RandomForestRegressor):
    pass


@pytest.mark.parametrize(
    ("estimator", "trees", "thread_safe"),
    [
        (RandomForestRegressor(), True, True),
        (MyForest(), False, False),
        (CalibratedClassifierCV(DecisionTreeClassifier()), True, False),
        (AdaBoostRegressor(), False, False),
        (make_pipeline(SimpleImputer(), RidgeCV(cv=KFold())), False, True),
        (make_pipeline(KNNImputer(), Ridge()), False, False),
        (LogisticRegression(solver="liblinear"), False, False),
        (SVC(), False, False),
    ],
)
def test_only_scikit_learns_own_classes_are_trees_or_thread_safe(estimator, trees, thread_safe):
    assert (has_trees(estimator), suits_threads(estimator)) == (trees, thread_safe)


def test_a_forest_gets_threads_and_a_subclass_keeps_its_default():
    forests = [RandomForestRegressor(), MyForest()]
    configure(forests, seed=0, repeat=0, threads=3)
    assert [forest.n_jobs for forest in forests] == [3, None]


def test_a_subclass_gets_the_space_of_its_nearest_base():
    def tuned(estimator):
        return list(built_in("m", Model(estimator)).dimensions)

    assert tuned(MyForest()) == ["max_features", "min_samples_leaf"]
    assert (tuned(Lasso()), tuned(ElasticNet())) == (["alpha"], ["alpha", "l1_ratio"])
