"""Members on a real GPU, against each library's own loop there. Without one, all are skipped."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import kstack
from kstack import Average, Model
from kstack.engine.pool import visible_gpus
from tests.helpers import (
    ROOT,
    booster,
    fit_one,
    numeric,
    plain_loop,
    quiet_stack,
    raw,
    run_recipe,
    sources,
)

pytestmark = pytest.mark.skipif(not visible_gpus(), reason="there is no GPU")

ON_GPU = {"xgboost": {"device": "cuda"}, "catboost": {"task_type": "GPU", "gpu_ram_part": 0.1}}


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("library", ON_GPU)
def test_a_booster_equals_its_own_loop(library, task, n_jobs, capsys):
    X, y, X_test = numeric(task, 600)
    model = booster(library, task, random_state=1, **ON_GPU[library])
    got = fit_one(model, X, y, X_test, cv=2, n_jobs=n_jobs)
    assert "No GPU" not in capsys.readouterr().err
    oof, test = plain_loop(model, X, y, X_test, got.folds)
    assert_allclose(got.oof, oof, rtol=1e-3, atol=1e-4)
    assert_allclose(got.test, test, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("metric", [None, "AUC"])
@pytest.mark.parametrize("library", ON_GPU)
def test_early_stopping_on_a_raw_table_never_sees_the_rows_own_label(library, metric):
    X, y, X_test = raw(n=600)
    options = {"eval_metric": metric.lower() if library == "xgboost" else metric} if metric else {}
    estimator = booster(library, rounds=400, learning_rate=0.3, **ON_GPU[library], **options)
    model, rows = Model(estimator, early_stopping=10, refit=True), np.arange(600)
    splits = [(rows[200:], rows[:200])]
    got = fit_one(model, X, y, X_test, cv=splits)
    assert got.score > 0.75
    flipped = fit_one(model, X, np.where(rows == 0, 1 - y, y), X_test, cv=splits)
    assert_allclose(flipped.oof[0], got.oof[0], rtol=1e-4)


@pytest.mark.parametrize("library", ON_GPU)
def test_a_mixed_level_is_cached_tuned_kept_and_saved(library):
    X, y, X_test = numeric("regression", 600)
    members = {"gpu": booster(library, "regression", **ON_GPU[library]), "cpu": Ridge()}
    stack = quiet_stack(X, X_test, target=y, cv=2, n_jobs=2, cache="cache")
    stack.add_level(members).add_level([Average()]).run(time_limit=200)
    assert set(sources(stack.run()).values()) == {"cached"}
    stack.tune("gpu", n_trials=3)
    stack.run(keep_models=True).save("stack.kstack")
    assert stack["gpu"].notes in ((), ("tuned: selected on these folds",))
    assert_allclose(kstack.load("stack.kstack").predict(X_test), stack.final.test, rtol=1e-4)


def test_the_pytorch_recipe_trains_on_the_gpu_and_predicts_at_its_best_epoch():
    pytest.importorskip("torch")
    stack = run_recipe("pytorch_loop")["stack"]
    assert stack["network"].score > 0.87
    stack.run(keep_models=True).save("stack.kstack")
    predicted = kstack.load("stack.kstack").predict_proba(
        ROOT / "data/adult/test.csv", model="network"
    )
    assert_allclose(predicted[:, 1], stack["network"].test, atol=1e-4)


@pytest.mark.parametrize("library", ON_GPU)
def test_a_booster_starts_from_an_offset_on_a_nested_level(library):
    X, y, X_test = numeric("regression", 600)
    estimator = booster(library, "regression", 200, learning_rate=0.1, **ON_GPU[library])
    stack = quiet_stack(X, X_test, target=y, cv=3).add_level({"base": Ridge()})
    stack.add_level({"m": Model(estimator, offset="base", early_stopping=10)}, passthrough=True)
    assert stack.run().final.score < 1.03 * stack["base"].score
