import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRanker
from lightgbm import LGBMRanker
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics import ndcg_score
from xgboost import XGBRanker

from kstack import Average, BestWeights, KstackError, Model
from tests.helpers import BOOSTERS, fit_one, numeric, quiet_stack


def ranker(library, rounds=15):
    options = {"n_estimators": rounds, "random_state": 0, "max_depth": 3, "learning_rate": 0.2}
    return {
        "xgboost": lambda: XGBRanker(**options),
        "lightgbm": lambda: LGBMRanker(min_child_samples=5, verbose=-1, **options),
        "catboost": lambda: CatBoostRanker(verbose=False, allow_writing_files=False, **options),
    }[library]()


def queries():
    """Relevances from 0 to 2, and queries whose rows are scattered."""
    X, y, X_test = numeric("multiclass", 300)
    return X, y, X_test, np.random.RandomState(0).permutation(300) // 10


def own_fit(library, X, y, query, weights):
    order = query.argsort(kind="stable")
    X, y, query = X.iloc[order], y[order], query[order]
    by_row = None if weights is None else weights[order]
    options = {
        "xgboost": {"qid": query, "sample_weight": None if weights is None else by_row[::10]},
        "lightgbm": {"group": np.unique(query, return_counts=True)[1], "sample_weight": by_row},
        "catboost": {"group_id": query, "group_weight": by_row},
    }
    return ranker(library).fit(X, y, **options[library])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("library", BOOSTERS)
def test_a_ranker_equals_its_own_fit_on_sorted_queries(library, weighted):
    X, y, X_test, query = queries()
    weights = query % 3 + 1.0 if weighted else None
    got = fit_one(
        ranker(library), X, y, X_test, groups=query, metric="ndcg@5", sample_weight=weights
    )
    tests = []
    for train, valid in got.folds:
        model = own_fit(
            library, X.iloc[train], y[train], query[train], weights[train] if weighted else None
        )
        assert_allclose(got.oof[valid], model.predict(X.iloc[valid]), atol=1e-5)
        tests.append(model.predict(X_test))
    assert_allclose(got.test, np.mean(tests, axis=0), atol=1e-5)
    by_query = [ndcg_score([y[query == k]], [got.oof[query == k]], k=5) for k in range(30)]
    expected = np.average(by_query, weights=np.arange(30) % 3 + 1 if weighted else None)
    assert (got.kind, got.score) == ("margin", pytest.approx(expected))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("library", BOOSTERS)
def test_a_ranker_is_stopped_early_tuned_blended_and_submitted(library, binary):
    X, y, X_test, query = queries()
    stack = quiet_stack(
        X, X_test, target=y // 2 if binary else y, groups=query, metric="ndcg@5", cv=3
    )
    stack.add_level(
        {"m": Model(ranker(library, 10**4), early_stopping=5, refit=True), "r": Ridge()}
    )
    stack.add_level({"ranks": Average(how="rank"), "weights": BestWeights()})
    stack.tune("m", n_trials=2)
    stack.run(keep_models=True)
    assert stack.leaderboard()["score"].min() > 0.75
    [[refit]] = (ensemble.models for ensemble in stack.results.models["m"])
    assert refit.wrapper.booster.rounds(refit.wrapper.last) < 100
    assert_allclose(stack.write_submission(model="m").iloc[:, -1], stack["m"].test)


def test_extra_rows_bring_their_own_queries():
    X, y, X_test, query = queries()
    X_extra, y_extra, _ = numeric("multiclass", 50, seed=1)
    extra_query = 100 + np.arange(50) % 5
    table, options = X.assign(q=query), {"groups": "q", "metric": "ndcg@5"}
    model = Model(ranker("lightgbm"), extra_rows=(X_extra.assign(q=extra_query), y_extra))
    got = fit_one(model, table, y, X_test, **options)
    train, valid = got.folds[0]
    both = pd.concat([X.iloc[train], X_extra])
    own = own_fit(
        "lightgbm", both, np.r_[y[train], y_extra], np.r_[query[train], extra_query], None
    )
    assert_allclose(got.oof[valid], own.predict(X.iloc[valid]))
    with pytest.raises(KstackError, match="Give them the column 'q'"):
        fit_one(Model(ranker("lightgbm"), extra_rows=(X_extra, y_extra)), table, y, **options)


def test_a_ranker_without_queries_or_on_classes_is_refused():
    X, y, _, query = queries()
    with pytest.raises(KstackError, match="groups="):
        fit_one(ranker("xgboost"), X, y, metric="spearman")
    with pytest.raises(KstackError, match="ndcg@10"):
        fit_one(ranker("xgboost"), X, y, groups=query)
